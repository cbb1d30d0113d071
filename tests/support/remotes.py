"""Real remote systems on loopback for the adapters' tests, and a link that loses their replies."""

import datetime
import ipaddress
import json
import os
import pwd
import re
import secrets
import shutil
import signal
import socket
import socketserver
import ssl
import subprocess
import tempfile
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace

from support.servers import HttpServer, TcpServer, free_port, require, wait_until

HOST = "127.0.0.1"


@contextmanager
def postgres_server():
    """Yields `port`, `password`, `uri` (which has no password), `connect()` and its `folder`."""
    import psycopg

    off_path = max(Path("/usr/lib/postgresql").glob("*/bin/postgres"), default="postgres")  # As on Debian.
    programs = Path(shutil.which("postgres") or require(str(off_path))).resolve().parent
    # PostgreSQL will not run as root.
    nobody = pwd.getpwnam("nobody")
    user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []} if os.geteuid() == 0 else {}
    port, password = free_port(), secrets.token_hex(12)
    uri = f"postgresql://app@{HOST}:{port}/postgres"

    def connect():
        return psycopg.connect(uri, password=password, autocommit=True)

    def answers():
        with suppress(psycopg.OperationalError), connect():
            return True

    with tempfile.TemporaryDirectory(prefix="chordal-postgres-") as folder:
        Path(folder, "password").write_text(password)
        if user:
            for path in (folder, Path(folder, "password")):
                shutil.chown(path, nobody.pw_uid, nobody.pw_gid)
        flags = "-D data -U app -A scram-sha-256 --pwfile=password -E UTF8 --no-locale --no-sync"
        subprocess.run(
            [programs / "initdb", *flags.split()], cwd=folder, check=True, capture_output=True, **user
        )
        command = [programs / "postgres", "-D", "data", "-F", "-h", HOST, "-p", str(port), "-k", ""]
        with _process(command, folder, answers, signal.SIGQUIT, **user):
            yield SimpleNamespace(port=port, password=password, uri=uri, connect=connect, folder=folder)


@contextmanager
def s3_server():
    """SeaweedFS. Yields `port`, `endpoint`, `bucket`, `credential` and a botocore `client`."""
    import botocore.config
    import botocore.exceptions
    import botocore.session

    access, secret = secrets.token_hex(8), secrets.token_hex(16)
    ports = set()
    while len(ports) < 8:
        ports.add(free_port())
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    port_of = dict(zip(names, ports, strict=True))
    endpoint = f"http://{HOST}:{port_of['s3.port']}"
    client = botocore.session.get_session().create_client(
        "s3",
        region_name="us-east-1",
        endpoint_url=endpoint,
        aws_access_key_id=access,
        aws_secret_access_key=secret,
        config=botocore.config.Config(retries={"total_max_attempts": 1}, defaults_mode="legacy"),
    )

    def takes_writes():
        with suppress(botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            if not client.list_buckets()["Buckets"]:
                client.create_bucket(Bucket="reports")
            return client.put_object(Bucket="reports", Key="ready", Body=b"ready")

    with tempfile.TemporaryDirectory(prefix="chordal-s3-") as folder:
        credentials = [{"accessKey": access, "secretKey": secret}]
        identity = {
            "name": "tests",
            "credentials": credentials,
            "actions": ["Admin", "Read", "Write", "List"],
        }
        Path(folder, "s3.json").write_text(json.dumps({"identities": [identity]}))
        command = [
            require("weed"),
            *f"server -s3 -dir={folder} -ip={HOST} -ip.bind={HOST} -s3.config=s3.json".split(),
            *"-master.peers=none -master.telemetry=false -master.volumeSizeLimitMB=64".split(),  # noqa: SIM905
            *(f"-{part}.localSocket={folder}/{part}.sock" for part in ("s3", "filer")),
            "-s3.port.iceberg=0",
            "-volume.minFreeSpace=0",
            "-volume.max=400",
            *(f"-{name}={port}" for name, port in port_of.items()),
        ]
        try:
            with _process(command, folder, takes_writes, signal.SIGKILL):
                yield SimpleNamespace(
                    port=port_of["s3.port"],
                    endpoint=endpoint,
                    bucket="reports",
                    credential=f"{access}:{secret}",
                    client=client,
                )
        finally:
            for port in ports:
                for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    leftover.unlink()


@contextmanager
def bucket(monkeypatch):
    """An S3 server that fsspec reaches, in this process and in those that it starts."""
    import fsspec

    with s3_server() as server:
        access, secret = server.credential.split(":")
        for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", access)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret)
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        kind = fsspec.get_filesystem_class("s3")
        kind.clear_instance_cache()
        yield server
        kind.clear_instance_cache()


@contextmanager
def _process(command, folder, ready, stop_signal, **options):
    log = Path(folder, "server.log")
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, cwd=folder, stdin=subprocess.DEVNULL, stdout=output, stderr=output, **options
        )

    def started():
        assert process.poll() is None, log.read_text()
        return ready()

    try:
        wait_until(started, f"{command[0]} to answer", timeout=120)
        yield
    finally:
        process.send_signal(stop_signal)
        process.wait()


class Mailbox:
    """An aiosmtpd handler. `replies` overrides the answer to a recipient, or to the message under "DATA"."""

    def __init__(self):
        self.messages = []
        self.replies = {}
        self.greetings = 0
        self.hang_up_after_storing = False

    async def handle_EHLO(self, server, session, envelope, name, responses):
        """As Postfix with `reject_non_fqdn_helo_hostname`."""
        self.greeted_as, self.greetings = name, self.greetings + 1
        if not re.fullmatch(r"[\w-]+(\.[\w-]+)+|\[([0-9.]+|IPv6:[0-9a-f:.]+)\]", name):
            return ["504 5.5.2 Helo command rejected: need fully-qualified hostname"]
        session.host_name = name
        return responses

    async def handle_HELO(self, server, session, envelope, name):
        return "502 5.5.1 Use EHLO"

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address not in self.replies:
            envelope.rcpt_tos.append(address)
        return self.replies.get(address, "250 OK")

    async def handle_DATA(self, server, session, envelope):
        if "DATA" not in self.replies:
            self.messages.append(envelope)
        if self.hang_up_after_storing:
            server.transport.abort()
        return self.replies.get("DATA", "250 Queued as 42")


@contextmanager
def smtp_server(**options):
    """Yields a `Mailbox` with a `port`. Keywords are those of aiosmtpd's Controller."""
    from aiosmtpd.controller import Controller

    mailbox = Mailbox()
    mailbox.port = free_port()
    controller = Controller(
        mailbox, hostname=HOST, port=mailbox.port, server_hostname="localhost", ready_timeout=30, **options
    )
    controller.start()
    try:
        yield mailbox
    finally:
        controller.stop()


@contextmanager
def http_server(answer, tls=None):
    """`answer(request)` gives a status, or (status, body[, headers]), or None to hang up.

    Yields `url`, `port` and the `requests` so far, each with `method`, `path`, `headers` and `body`.
    """
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            request = SimpleNamespace(method=self.command, path=self.path, headers=self.headers, body=body)
            requests.append(request)
            if (reply := answer(request)) is not None:
                self.reply(*(reply if isinstance(reply, tuple) else (reply,)))

        def reply(self, status, body=b"", headers=None):
            kind = {} if isinstance(body, bytes) else {"content-type": "application/json"}
            data = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            for name, value in {"content-length": len(data), **kind, **(headers or {})}.items():
                self.send_header(name, str(value))
            with suppress(ConnectionError):
                self.end_headers()
                self.wfile.write(data)

        def log_message(self, *_):
            pass

        do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = respond

    server = HttpServer((HOST, 0), Handler)
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    with server:
        port = server.server_port
        yield SimpleNamespace(
            url=f"{'https' if tls else 'http'}://{HOST}:{port}", port=port, requests=requests
        )


@contextmanager
def faulty_link(port, trigger, fault):
    """A relay to `port` that goes wrong once, when a client sends the bytes `trigger`.

    "lose-reply" passes them on and hangs up when the server answers; "cut" hangs up instead of passing
    them on; "stall" keeps them back until `link.release.set()`. `link.fired` is set at the trigger.
    """
    link = SimpleNamespace(fired=threading.Event(), release=threading.Event())

    class Relay(socketserver.BaseRequestHandler):
        deaf = False

        def handle(self):
            with socket.create_connection((HOST, port)) as upstream:
                replies = threading.Thread(target=self.pump, args=(upstream, self.request, self.passes_reply))
                replies.start()
                self.pump(self.request, upstream, self.passes_request)
                replies.join()

        def pump(self, source, sink, passes):
            with suppress(OSError):
                while (data := source.recv(65536)) and passes(data):
                    sink.sendall(data)
            for end in (source, sink):
                with suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)

        def passes_request(self, data):
            if trigger not in data or link.fired.is_set():
                return True
            link.fired.set()
            self.deaf = fault == "lose-reply"
            return link.release.wait() if fault == "stall" else fault != "cut"

        def passes_reply(self, data):
            return not self.deaf or data.startswith(b"HTTP/1.1 100")

    with TcpServer((HOST, 0), Relay) as server:
        link.port = server.server_address[1]
        try:
            yield link
        finally:
            link.release.set()


@contextmanager
def closed_port():
    """A port that is ours, and refuses every connection."""
    with socket.socket() as holder:
        holder.bind((HOST, 0))
        yield holder.getsockname()[1]


def certificate(folder, address=HOST):
    """A self-signed certificate for an address or a name: the server's `context`, and the `ca_file`."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=Chordal tests")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    subject = x509.IPAddress(ipaddress.ip_address(address)) if address[0].isdigit() else x509.DNSName(address)
    signed = (
        x509.CertificateBuilder(
            name, name, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        .add_extension(x509.SubjectAlternativeName([subject]), False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    ca_file, key_file = Path(folder, "certificate.pem"), Path(folder, "key.pem")
    ca_file.write_bytes(signed.public_bytes(pem))
    key_file.write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(ca_file, key_file)
    return SimpleNamespace(context=context, ca_file=str(ca_file))


@contextmanager
def keeping_alive(answers=lambda request: True, body=b""):
    """A server that keeps connections open, and hangs up on a request that it is not to answer."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version, served = "HTTP/1.1", 0

        def respond(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            self.served += 1
            request = SimpleNamespace(port=self.client_address[1], served=self.served, headers=self.headers)
            requests.append(request)
            self.close_connection = not answers(request)
            if not self.close_connection:
                head = b"HTTP/1.1 200 OK\r\nset-cookie: who=me\r\ncontent-length: %d\r\n\r\n"
                self.wfile.write(head % len(body) + body)

        def log_message(self, *_):
            pass

        do_GET = do_PUT = do_POST = respond

    with TcpServer(("127.0.0.1", 0), Handler) as server:
        yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_address[1]}", requests=requests)
