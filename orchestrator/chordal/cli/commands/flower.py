"""The command that serves Flower, with the run pages, the JSON API and the metrics."""

import click

from chordal.cli.options import current_settings, fleet_options, open_client


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), default=5555, show_default=True, help="0 picks one.")
@click.option("--address", default="127.0.0.1", show_default=True, help="Any but loopback needs a login.")
@click.option(
    "--allow-host", "hosts", metavar="NAME", multiple=True, help="A name that a proxy serves it under."
)
@fleet_options
def flower(port: int, address: str, hosts: tuple[str, ...]) -> None:
    """Serve Flower, with pages for runs, a JSON API and Prometheus metrics.

    The login is CHORDAL_FLOWER_AUTH=USER:PASSWORD, several separated by commas. With none, only this
    machine is served, and the pages and the API need the token in the link that is printed.
    """
    from chordal.engine.logs import set_up_logging
    from chordal.web.access import Access
    from chordal.web.server import serve

    settings = current_settings()
    access = Access(settings.flower_auth, address, hosts)
    client = open_client(settings)
    set_up_logging(client.engine.ledger.settings)
    serve(client, access, address, port, lambda link: print(f"Flower is at {link}", flush=True))
