"""A real proxy with TLS in front of Flower."""

import ssl
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

import httpx

from support.remotes import certificate
from support.servers import free_port, require, wait_until

_CONFIG = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    upstream flowers {{ {servers} }}
    server {{
        listen 127.0.0.1:{port} ssl;
        ssl_certificate certificate.pem;
        ssl_certificate_key key.pem;
        location /ops/chordal {{
            proxy_pass http://flowers;
            proxy_set_header Host $http_host;
            proxy_set_header X-Forwarded-Proto $scheme;
            {more}
        }}
    }}
}}
"""


@contextmanager
def nginx(folder, ports, more="", port=None):
    """Serves the Flowers on these ports in turn, at `url`. `client()` gives an HTTP client for it."""
    port, trusted = port or free_port(), ssl.create_default_context(cafile=certificate(folder).ca_file)
    servers = " ".join(f"server 127.0.0.1:{each} max_fails=0;" for each in ports)
    (folder / "nginx.conf").write_text(_CONFIG.format(servers=servers, port=port, more=more))
    url = f"https://127.0.0.1:{port}/ops/chordal"

    def client(**options):
        return httpx.Client(base_url=url, verify=trusted, trust_env=False, timeout=60, **options)

    def answers():
        assert process.poll() is None
        try:
            with client() as http:
                return http.get("/healthcheck").status_code
        except httpx.ConnectError:
            return False

    with subprocess.Popen([require("nginx"), "-e", "stderr", "-p", folder, "-c", "nginx.conf"]) as process:
        try:
            wait_until(answers, "nginx to answer")
            yield SimpleNamespace(url=url, client=client)
        finally:
            process.kill()
