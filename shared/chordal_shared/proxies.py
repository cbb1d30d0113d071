"""Which proxy a request goes through, by `HTTP_PROXY`, `HTTPS_PROXY`, `ALL_PROXY` and `NO_PROXY`.

httpx reads these too, but matches no address range, and cannot make a client if one is IPv6.
"""

import ipaddress
import os
import urllib.request
from contextlib import suppress
from functools import lru_cache
from urllib.parse import SplitResult, urlsplit

_VARIABLES = [
    case(f"{kind}_proxy") for kind in ("http", "https", "all", "no") for case in (str.lower, str.upper)
]


def proxy_for(url: str) -> str | None:
    """The proxy's URL, or None to connect directly."""
    proxies, target = _proxies(*map(os.environ.get, _VARIABLES)), urlsplit(url)
    proxy = proxies.get(target.scheme) or proxies.get("all")
    if not proxy or any(_covers(entry, target) for entry in proxies.get("no", "").replace(",", " ").split()):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


@lru_cache(1)
def _proxies(*settings: str | None) -> dict[str, str]:
    """The library goes through the whole environment, so it is asked only when these have changed."""
    return urllib.request.getproxies()


def _covers(entry: str, target: SplitResult) -> bool:
    """An entry is `*`, an address range, or a host with its subdomains and perhaps a scheme and a port."""
    host = target.hostname or ""
    with suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False)
    with suppress(ValueError):
        exempt = urlsplit(entry if "://" in entry else f"//{entry}")
        domain = (exempt.hostname or "").lstrip("*.")
        port = target.port or (443 if target.scheme == "https" else 80)
        if domain and exempt.scheme in ("", "all", target.scheme) and exempt.port in (None, port):
            return f".{host}".endswith(f".{domain}")
    return entry == "*"
