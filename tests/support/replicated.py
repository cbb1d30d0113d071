"""Real Valkey servers that can fail over: a primary and replicas under Sentinels, or a cluster.

Either can be a `Fleet`'s `redis`.
"""

import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import redis
from redis.crc import key_slot

from support.proxy import SENTINELS, Proxy
from support.servers import RedisServer, free_port, wait_until

HOST = "127.0.0.1"
MASTER = "main"
_HASH_SLOTS = 16_384
_PROMPT = {"repl_diskless_sync_delay": 0, "repl_ping_replica_period": 1, "repl_backlog_size": "32mb"}


class Server(RedisServer):
    """It has a configuration file, in which it notes a change of role for its next start."""

    def __init__(self, folder, program="valkey-server", **config):
        super().__init__(folder, **config)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.file = self.folder / "server.conf"
        self.file.touch()
        self.program = program, str(self.file)
        self.public_port, self.proxy = self.config.get("tls_port", self.port), None

    @property
    def is_up(self):
        return self.process.poll() is None

    def call(self, *command):
        """Returns the reply as the server gave it."""
        with self.client(decode_responses=True, protocol=2, socket_timeout=10) as client:
            client.response_callbacks.clear()
            return client.execute_command(*command)

    def info(self, section="replication"):
        with self.client(socket_timeout=10) as client:
            return client.info(section)

    def kill(self):
        super().kill()
        if self.proxy:  # What was on its way is lost too.
            self.proxy.reset(everyone=True)
            self.proxy.held.clear()


class Sentinel(Server):
    def __init__(self, folder, program, lines, hasty, **config):
        super().__init__(folder, program, **config)
        self.file.write_text("".join(f"sentinel {line}\n" for line in lines))
        self.program += ("--sentinel",)
        self._hasty = hasty
        for name in ("appendonly", "appendfsync", "maxmemory_policy", "save"):
            del self.config[name]

    def start(self):
        super().start()
        if self._hasty:
            periods = {"INFO": 300, "PUBLISH": 150, "ASK": 200, "TILT": 500}
            self.call(
                "SENTINEL", "DEBUG", *(w for name, ms in periods.items() for w in (f"{name}-PERIOD", ms))
            )
        return self

    def view(self):
        flat = self.call("SENTINEL", "MASTER", MASTER)
        return dict(zip(flat[::2], flat[1::2], strict=True))


class WatchedRedis(ExitStack):
    """A primary, its replicas and their Sentinels. Further keywords configure every one but the Sentinels.

    With `proxied`, each server is known only by a proxy's address, so that it can be cut off or made to lag.
    `hasty` Sentinels look round more often than they do by default. `tls` is a certificate and its key.
    """

    def __init__(
        self,
        folder,
        *,
        replicas=2,
        sentinels=3,
        quorum=2,
        down_after=1.0,
        proxied=False,
        hasty=True,
        tls=None,
        sentinel_password=None,
        program="valkey-server",
        **config,
    ):
        super().__init__()
        folder, password = Path(folder), config.get("requirepass")
        config = {**_PROMPT, **({"masterauth": password} if password else {}), **config}
        self.servers = [
            Server(folder / f"server-{n}", program, **_encrypted(tls), **config) for n in range(replicas + 1)
        ]
        for server in self.servers if proxied else ():
            server.proxy = Proxy(server.port)
            server.public_port = server.config["replica_announce_port"] = server.proxy.server_address[1]
        self.port = first = self.servers[0].public_port
        for server in self.servers[1:]:
            server.file.write_text(f"replicaof {HOST} {first}\n")
        lines = [f"monitor {MASTER} {HOST} {first} {quorum}", f"failover-timeout {MASTER} 3000"]
        lines += [f"down-after-milliseconds {MASTER} {int(down_after * 1000)}"]
        lines += [f'auth-pass {MASTER} "{password}"'] if password else []
        login = {"requirepass": sentinel_password} if sentinel_password else {}
        self.sentinels = [
            Sentinel(folder / f"sentinel-{n}", program, lines, hasty, **_encrypted(tls), **login)
            for n in range(sentinels)
        ]
        self.url = sentinel_url(sentinel.public_port for sentinel in self.sentinels)

    def __enter__(self):
        with ExitStack() as starting:
            for server in self.servers:
                if server.proxy:
                    starting.enter_context(server.proxy)
                starting.enter_context(server)
            wait_until(lambda: self._is_followed(self.servers[0]), "the replicas to copy the primary")
            for sentinel in self.sentinels:
                starting.enter_context(sentinel)
            self.mend()
            self.push(starting.pop_all())
        return self

    def primary(self):
        """As the Sentinel that has heard of the latest failover has it."""
        latest = max((s for s in self.sentinels if s.is_up), key=lambda s: int(s.view()["config-epoch"]))
        port = int(latest.call("SENTINEL", "GET-MASTER-ADDR-BY-NAME", MASTER)[1])
        return next(server for server in self.servers if server.public_port == port)

    def replicas(self):
        primary = self.primary()
        return [server for server in self.servers if server is not primary]

    def promotion(self, old):
        """Waits until the Sentinels name another primary than `old`, and returns it."""
        return wait_until(
            lambda: time.sleep(0.1) or ((new := self.primary()) is not old and new), "a promotion"
        )

    def force_failover(self, sentinel, meanwhile):
        """Has the Sentinel replace a primary that is well, and calls `meanwhile` until it has."""
        old = self.primary()

        def is_replaced():
            meanwhile()
            # Another Sentinel may undo the promotion before it hears why, and this one then gives up.
            if "failover_in_progress" not in sentinel.view()["flags"] and self.primary() is old:
                with suppress(redis.ResponseError):
                    sentinel.call("SENTINEL", "FAILOVER", MASTER)
            return self.primary() is not old

        wait_until(is_replaced, "a forced failover", timeout=90)

    def hold_up(self, *replicas):
        """Keeps from them what the primary writes, until `mend`. Returns the primary."""
        primary = self.primary()
        primary.proxy.held.update(replica.public_port for replica in replicas)
        return primary

    def cut_off(self):
        """Leaves the primary to its clients, until `mend`. Returns it."""
        primary = self.hold_up(*self.replicas())
        primary.proxy.held.add(SENTINELS)
        return primary

    def mend(self):
        """Starts whatever is down, and waits until all follow one primary and every Sentinel knows it."""
        for server in self.servers:
            if server.proxy and SENTINELS in server.proxy.held:
                server.proxy.reset(everyone=True)
            if server.proxy:
                server.proxy.held.clear()
        for server in (*self.servers, *self.sentinels):
            if not server.is_up:
                server.start()
        wait_until(lambda: time.sleep(0.1) or self._is_whole(), "the servers to be in order", timeout=60)

    def _is_whole(self):
        primary = self.primary()
        wanted = {
            "port": primary.public_port,
            "flags": "master",
            "num-slaves": len(self.servers) - 1,
            "num-other-sentinels": len(self.sentinels) - 1,
        }
        for sentinel in self.sentinels:
            view, replicas = sentinel.view(), sentinel.call("SENTINEL", "REPLICAS", MASTER)
            if any(view[name] != str(value) for name, value in wanted.items()):
                return False
            if any(
                replica[replica.index("flags") + 1] != "slave" or "ok" not in replica for replica in replicas
            ):
                return False
        return self._is_followed(primary)

    def _is_followed(self, primary):
        with suppress(redis.ConnectionError):
            return all(_follows(server, primary) for server in self.servers if server is not primary)


class RedisCluster(ExitStack):
    """Shards that each have a primary and that many replicas. `url` names one node."""

    def __init__(self, folder, shards=3, replicas=0, **config):
        super().__init__()
        config = {"cluster_enabled": "yes", "cluster_node_timeout": 1500, **_PROMPT, **config}
        self.servers = [
            Server(Path(folder) / f"node-{n}", cluster_port=free_port(), **config)
            for n in range(shards * (replicas + 1))
        ]
        self._shards = shards
        self.url, self.port = self.servers[0].url, self.servers[0].port

    def __enter__(self):
        with ExitStack() as starting:
            first, *others = map(starting.enter_context, self.servers)
            primaries = self.servers[: self._shards]
            for n, server in enumerate(primaries):
                low, high = (_HASH_SLOTS * m // self._shards for m in (n, n + 1))
                server.call("CLUSTER", "ADDSLOTSRANGE", low, high - 1)
                server.call("CLUSTER", "SET-CONFIG-EPOCH", n + 1)
            for server in others:
                first.call("CLUSTER", "MEET", HOST, server.port, server.config["cluster_port"])
            for n, server in enumerate(self.servers[self._shards :]):
                primary = primaries[n % self._shards]
                name = primary.call("CLUSTER", "MYID")
                wait_until(lambda: name in server.call("CLUSTER", "NODES"), "nodes to meet")  # noqa: B023
                server.call("CLUSTER", "REPLICATE", name)
            wait_until(lambda: time.sleep(0.05) or all(map(self._knows_all, self.servers)), "a cluster")
            self.push(starting.pop_all())
        return self

    def shard_of(self, namespace="default"):
        """The primary that has the namespace, and then its replicas, as the first node has it."""
        slot, informant = key_slot(namespace.encode()), self.servers[0]
        ranges = informant.call("CLUSTER", "SLOTS")
        nodes = next(nodes for low, high, *nodes in ranges if low <= slot <= high)
        return [server for node in nodes for server in self.servers if server.port == node[1]]

    def other_primary(self, namespace="default"):
        own = self.shard_of(namespace)
        return next(s for s in self.servers if s.is_up and s not in own and s.info()["role"] == "master")

    @contextmanager
    def moving(self, namespace="default"):
        """Moves the namespace key by key, as `redis-cli --cluster reshard` does. The block runs half-way."""
        slot, source = key_slot(namespace.encode()), self.shard_of(namespace)[0]
        target = self.other_primary(namespace)
        target.call("CLUSTER", "SETSLOT", slot, "IMPORTING", source.call("CLUSTER", "MYID"))
        source.call("CLUSTER", "SETSLOT", slot, "MIGRATING", name := target.call("CLUSTER", "MYID"))

        def move(count):
            if keys := source.call("CLUSTER", "GETKEYSINSLOT", slot, count):
                source.call("MIGRATE", HOST, target.port, "", 0, 10_000, "KEYS", *keys)
            return keys

        move(source.call("CLUSTER", "COUNTKEYSINSLOT", slot) // 2)
        try:
            yield
        finally:
            while move(10):
                pass
            for server in (target, source):
                server.call("CLUSTER", "SETSLOT", slot, "NODE", name)
            wait_until(lambda: self.shard_of(namespace)[0] is target, "the slot to move")

    def move_at_once(self, namespace="default"):
        """Moves it by Valkey's atomic migration."""
        slot, target = key_slot(namespace.encode()), self.other_primary(namespace)
        to = "NODE", target.call("CLUSTER", "MYID")
        self.shard_of(namespace)[0].call("CLUSTER", "MIGRATESLOTS", "SLOTSRANGE", slot, slot, *to)
        wait_until(lambda: self.shard_of(namespace)[0] is target, "the slot to move")

    def _knows_all(self, server):
        listed = {node[1] for _, _, *nodes in server.call("CLUSTER", "SLOTS") for node in nodes}
        return len(listed) == len(self.servers) and "cluster_state:ok" in server.call("CLUSTER", "INFO")


def sentinel_url(ports):
    return f"sentinel://{','.join(f'{HOST}:{port}' for port in ports)}/{MASTER}"


def _follows(replica, primary):
    told = replica.info() | replica.info("persistence")
    is_rewriting = told["aof_rewrite_in_progress"] or told["aof_rewrite_scheduled"]
    link = told.get("master_port"), told.get("master_link_status")
    return link == (primary.public_port, "up") and not is_rewriting


def _encrypted(tls):
    if tls is None:
        return {}
    files = {"tls_cert_file": tls[0], "tls_ca_cert_file": tls[0], "tls_key_file": tls[1]}
    return {"tls_port": free_port(), "tls_replication": "yes", "tls_auth_clients": "no", **files}
