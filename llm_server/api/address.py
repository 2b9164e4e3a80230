"""A caller's address, as far as it can be trusted."""

import ipaddress
from collections.abc import Mapping, Sequence
from typing import Any

Address = ipaddress.IPv4Address | ipaddress.IPv6Address


def client_address(environ: Mapping[str, Any], trusted_proxies: Sequence[str]) -> str:
    """Follow X-Forwarded-For from its end for as long as the operator's own proxies wrote it.

    One IPv6 subscriber has a whole /64, so that counts as one address.
    """
    networks = [ipaddress.ip_network(proxy, strict=False) for proxy in trusted_proxies]
    address = _parse(environ.get("REMOTE_ADDR", ""))
    if address is None:
        return "unknown"
    for hop in reversed(environ.get("HTTP_X_FORWARDED_FOR", "").split(",")):
        forwarded = _parse(hop) if any(address in network for network in networks) else None
        if forwarded is None:
            break
        address = forwarded
    return str(address if address.version == 4 else ipaddress.IPv6Network((int(address), 64), strict=False))


def _parse(text: str) -> Address | None:
    text = text.strip()
    # Some proxies add the port: 192.0.2.1:80, [2001:db8::1]:80.
    host = text[1:].partition("]")[0] if text.startswith("[") else text
    try:
        address = ipaddress.ip_address(host.partition(":")[0] if host.count(":") == 1 else host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
