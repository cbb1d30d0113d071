import os

import pytest

from chordal_shared.proxies import proxy_for
from chordal_workers.adapters import http
from support.operations import Operation, refusal
from support.remotes import closed_port, http_server


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


def post(uri):
    return Operation(http.http_step, uri, {"method": "POST", "path": "/pay"}).attempt()


@pytest.mark.parametrize(
    ("exempt", "url", "direct"),
    [
        ("fd00::/8", "https://[fd00::7]:8443", True),
        ("fd00::/8, 10.0.0.0/8", "https://10.1.2.3", True),
        ("fd00::/8,10.0.0.0/8", "https://bank.example", False),
        ("::1", "https://[::1]", True),
        ("[::1]:443", "https://[::1]", True),
        ("bank.example", "https://API.bank.example", True),
        ("bank.example", "https://mybank.example", False),
        (".bank.example", "https://api.bank.example", True),
        ("*.bank.example", "https://api.bank.example", True),
        ("bank.example:8443", "https://bank.example", False),
        ("http://bank.example", "https://bank.example", False),
        ("[,:x,*", "https://bank.example", True),
        ("", "https://bank.example", False),
    ],
)
def test_no_proxy_takes_hosts_and_address_ranges(monkeypatch, exempt, url, direct):
    monkeypatch.setenv("HTTPS_PROXY", "proxy.example:3128")
    monkeypatch.setenv("NO_PROXY", exempt)
    assert proxy_for(url) == (None if direct else "http://proxy.example:3128")


@pytest.mark.parametrize(("exempt", "direct"), [("fd00::/8", False), ("fd00::/8,127.0.0.0/8", True)])
def test_a_post_is_sent_though_no_proxy_has_an_ipv6_range(monkeypatch, exempt, direct):
    with http_server(lambda request: 201) as proxy, http_server(lambda request: 201) as bank:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        monkeypatch.setenv("NO_PROXY", exempt)
        assert post(bank.url).ending == "returned"
    assert (len(bank.requests), len(proxy.requests)) == ((1, 0) if direct else (0, 1))


@pytest.mark.parametrize("proxy", ["ftp://ann:sesame@127.0.0.1", "http://ann:sesame@127.0.0.1:port"])
def test_a_proxy_that_cannot_be_used_means_that_nothing_was_sent(monkeypatch, proxy):
    monkeypatch.setenv("ALL_PROXY", proxy)
    with http_server(lambda request: 201) as bank:
        message = refusal(post(bank.url))
    assert ("ALL_PROXY" in message, "sesame" in message, bank.requests) == (True, False, [])


def test_a_tunnel_that_is_refused_means_that_nothing_was_sent(monkeypatch):
    with http_server(lambda request: 201) as proxy, closed_port() as port:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        assert "was not sent: 501" in refusal(post(f"https://127.0.0.1:{port}"))


def test_a_host_name_that_cannot_be_looked_up_means_that_nothing_was_sent():
    assert "was not sent" in refusal(post("http://bank..example"))
