"""The interface that the ranks of several machines talk on.

Left alone, gloo offers the address of its host name, which on Debian is a loopback one.
"""

import os
import socket
from collections.abc import Callable, Iterable
from ipaddress import ip_address
from pathlib import Path

import psutil

from launcher.diagnostics import LauncherError

_GLOO, _NCCL = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"


def address_towards(host: str) -> str:
    """Ours, on the route to it. No packet is sent."""
    family, kind, _, _, target = min(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM))
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return probe.getsockname()[0]


def choose_interface(address: str, others: Callable[[], Iterable[str]]) -> None:
    """`address` is ours towards machine 0, and `others` gives every machine's."""
    interfaces = psutil.net_if_addrs()
    if chosen := os.environ.get(_GLOO):
        for name in (name for name in chosen.split(",") if name not in interfaces):
            message = f"{_GLOO} names {name}, and {socket.gethostname()} has no such interface"
            hint = f"unset it, or choose from {', '.join(interfaces)}"
            raise LauncherError.of("no-interface", message, hint=hint)
        return
    if ip_address(address).is_loopback:  # as machine 0 finds itself by its name
        afar = (each for each in others() if not ip_address(each).is_loopback)
        address = address_towards(next(afar, address))
    for name, entries in interfaces.items():
        if address in (entry.address for entry in entries):
            os.environ[_GLOO] = name
            if not _nccl_has_one() and not ip_address(address).is_loopback:
                os.environ[_NCCL] = f"={name}"  # else it is a prefix
            return


def _nccl_has_one() -> bool:
    """A variable of ours would beat the site's file."""
    own = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    files = [Path(name) for name in (own, "/etc/nccl.conf") if os.access(name, os.R_OK)]
    lines = [line for file in files for line in file.read_bytes().splitlines()]
    return _NCCL in os.environ or any(line.startswith(_NCCL.encode()) for line in lines)
