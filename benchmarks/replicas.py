"""A primary, two replicas and three Sentinels, all on this machine."""

import redis
from peers import common

DURABLE = ("--save", "", "--appendonly", "yes", "--appendfsync", "always")


def start(scratch):
    """Returns their processes and the URL."""
    program, ports = common.binary("valkey-server"), [scratch.port() for _ in range(6)]

    def start_one(port, configuration, *options):
        (folder := scratch.dir / str(port)).mkdir()
        (file := folder / "server.conf").write_text(f"bind {common.HOST}\nport {port}\n{configuration}\n")
        return scratch.start(program, file, "--dir", folder, *options, port=port)

    primary = f"{common.HOST} {ports[0]}"
    processes = [start_one(ports[0], "repl-diskless-sync-delay 0", *DURABLE)]
    processes += [start_one(port, f"replicaof {primary}", *DURABLE) for port in ports[1:3]]
    with redis.Redis(common.HOST, ports[0]) as server:
        common.wait_until(lambda: server.info("replication")["connected_slaves"] == 2, "the replicas")
        processes += [
            start_one(port, f"sentinel monitor main {primary} 2", "--sentinel") for port in ports[3:]
        ]
        common.wait_until(lambda: server.pubsub_numsub("__sentinel__:hello")[0][1] == 3, "the Sentinels")
    return processes, f"sentinel://{','.join(f'{common.HOST}:{port}' for port in ports[3:])}/main"
