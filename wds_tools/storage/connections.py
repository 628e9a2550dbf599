"""Connection pools that go through the user's proxy and trust the user's certificates. Stores share them."""

import os
import urllib.request
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import urllib3

from wds_tools.processes import PerProcess
from wds_tools.storage.responses import POOLS_BY_SCHEME

_pools: PerProcess[dict["Route", urllib3.PoolManager]] = PerProcess(dict)


class Route(NamedTuple):
    proxy: str | None
    ca_bundle: str | None

    @classmethod
    def to(cls, url: str, ca_bundle: str | None) -> "Route":
        parts = urlsplit(url)
        proxy = urllib.request.getproxies().get(parts.scheme)
        if not proxy or urllib.request.proxy_bypass(parts.netloc):
            return cls(None, ca_bundle)
        return cls(proxy if "://" in proxy else f"http://{proxy}", ca_bundle)

    def pool(self) -> urllib3.PoolManager:
        pools = _pools.get()
        if self not in pools:
            settings: dict[str, Any] = {"num_pools": 64, "maxsize": 64}
            if self.ca_bundle:
                settings["ca_cert_dir" if os.path.isdir(self.ca_bundle) else "ca_certs"] = self.ca_bundle
            if self.proxy:
                headers = urllib3.make_headers(proxy_basic_auth=login_in(self.proxy))
                manager: Any = urllib3.ProxyManager(self.proxy, proxy_headers=headers, **settings)
            else:
                manager = urllib3.PoolManager(**settings)
            manager.pool_classes_by_scheme = POOLS_BY_SCHEME
            pools[self] = manager
        return pools[self]


def login_in(url: str) -> str | None:
    """The `user:password` of a URL."""
    login = urllib3.util.parse_url(url).auth
    return unquote(login) if login else None
