"""The adapters that need a server, at a usual size and at ten times that. Needs the tests' servers."""

import os
import sys
from pathlib import Path

from fleet import Fleet
from wide import INDEX, ends, times

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.remotes import HOST, postgres_server, s3_server, smtp_server

SIZE = 100


def measure(name, config, inputs, environment=None, **resource):
    def body(flow):
        remote = flow.resource("remote", "service", **resource)
        return flow.task(
            "body", f"chordal.{name}", inputs=inputs, config=config(n), resources={"remote": remote}
        )

    seconds = []
    with Fleet(CHORDAL_ALLOW=f"chordal.{name}", **(environment or {})) as fleet:
        for n in (2, SIZE, 10 * SIZE):
            seconds.append(ends(fleet, times(n, body)))
    print(f"| {name} | {SIZE} | {seconds[1]:.2f} | {seconds[2]:.2f} |", flush=True)


def main():
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with postgres_server() as database:
        with database.connect() as connection:
            connection.execute("CREATE TABLE rows (n integer)")
        login = {
            "uri": database.uri,
            "credential": "PASSWORD",
            "environment": {"PASSWORD": database.password},
        }
        measure("postgres", lambda _: {"sql": "INSERT INTO rows VALUES (:index)"}, INDEX, **login)
    with s3_server() as s3:
        login = {"credential": "KEY", "environment": {"KEY": s3.credential}}
        place = {"uri": f"s3://{s3.bucket}/bench", "properties": {"endpoint": f"http://{HOST}:{s3.port}"}}
        measure("s3", lambda n: {"path": f"{n}-{{index}}"}, {**INDEX, "content": "x"}, **login, **place)
    with smtp_server() as mailbox:
        relay = {"uri": f"smtp://{HOST}:{mailbox.port}", "properties": {"tls": "none"}}
        measure("smtp", lambda _: {"from": "a@example.com", "to": "b@example.com"}, {"text": "x"}, **relay)


if __name__ == "__main__":
    main()
