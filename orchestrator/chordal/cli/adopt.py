"""The command that hands a store to a new ledger."""

import click

from chordal.cli.effects import reason_option
from chordal.cli.options import fleet_options, json_option, open_client
from chordal.cli.output import counted, print_json, say
from chordal.engine.arguments import require_reason
from chordal.evidence.reinstate import reinstate_runs
from chordal.history import audit
from chordal.rules.effects.reconciliation import restored_slot


@click.command()
@reason_option
@json_option
@fleet_options
def adopt(reason: str, as_json: bool) -> None:
    """Hand CHORDAL_STORE, for this namespace, to this ledger from one that is gone for good.

    The old ledger's workers and clients are refused from then on. Its finished runs become this ledger's.
    """
    require_reason(reason)
    client = open_client()
    engine, ledger = client.engine, client.engine.ledger
    displaced = engine.store.adopt()
    if displaced:
        audit.record(write := ledger.write(), "adopt", client.by, subject=", ".join(displaced), reason=reason)
        ledger.apply_anyway(write)
    count = reinstate_runs(engine)
    is_wary = bool(ledger.epoch) and engine.new_snapshot("").gone_at(restored_slot(ledger.epoch)) is None
    if as_json:
        print_json(
            {"ledger": ledger.fleet_id, "displaced": displaced, "runs": count, "awaits_attestation": is_wary}
        )
        return
    instead = f", and no longer to {', '.join(displaced)}" if displaced else ""
    say(f"In namespace {ledger.settings.namespace!r} the store belongs to ledger {ledger.fleet_id}{instead}.")
    say(f"{counted(count, 'finished run')} taken over from the store's bundles.")
    if is_wary:
        say(
            "This ledger does not know which effects the old one sent, so a run with a chosen id probes or "
            "holds each effect. Submit the unfinished runs again, and then run "
            "`chordal attest --restore --reason TEXT`."
        )
