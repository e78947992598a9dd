"""Forming a ring of the ranks of a `torch.distributed` group.

PyTorch's store holds `MASTER_PORT`, so the group's first rank takes a free port, and sends that and a
fresh secret through the group.
"""

import contextlib
import ipaddress
import os
import secrets
import socket
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist

from ring_attention import _native


@dataclass(frozen=True)
class Settings:
    backend: str
    timeout: float
    deadline: float
    f32_products: bool
    deterministic: bool


def join(group: dist.ProcessGroup, settings: Settings) -> _native.Rank:
    rank, ranks = group.rank(), group.size()
    if ranks == 1:
        return _native.Rank.alone(settings)
    networks: list[object] = [None] * ranks
    dist.all_gather_object(networks, _network(), group=group)

    listener = None
    offer: list[tuple[str, bytes] | str] = [""]
    if rank == 0:
        try:
            listener, host = _listen(one_host=len(set(networks)) == 1)
            root = f"[{host}]:{listener.port}" if ":" in host else f"{host}:{listener.port}"
            offer = [(root, secrets.token_bytes(32))]
        except OSError as error:
            offer = [f"rank 0 cannot listen for the others: {error}"]
    dist.broadcast_object_list(offer, group_src=0, group=group)
    if isinstance(offer[0], str):
        raise _native.CommError(offer[0])
    root, secret = offer[0]
    if listener is None:
        return _native.Rank.join(settings, secret, root, rank, ranks)
    return _native.Rank.host(settings, secret, listener, ranks)


def _network() -> str:
    """A text that is the same for processes which share a loopback interface."""
    parts = [socket.gethostname()]
    # Containers may all have one host name.
    with contextlib.suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/net")]
    return " ".join(parts)


def _listen(one_host: bool) -> tuple[_native.Listener, str]:
    """A listener, and the name or address by which the other ranks reach it."""
    if name := os.environ.get("COMM_INTERFACE"):
        return _listen_on(name, "COMM_INTERFACE")
    if one_host:
        return _native.Listener("127.0.0.1"), "127.0.0.1"
    if names := os.environ.get("GLOO_SOCKET_IFNAME"):
        return _listen_on(names.split(",")[0], "GLOO_SOCKET_IFNAME")

    master = os.environ.get("MASTER_ADDR") or socket.gethostname()
    family, kind, _, _, address = socket.getaddrinfo(master, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        # This sends nothing. It only has the system choose the route.
        probe.connect(address)
        own = probe.getsockname()[0]
    if ipaddress.ip_address(own).is_loopback:
        # This host's own name may be loopback here, and still be how others reach it.
        return _native.Listener("::" if family == socket.AF_INET6 else "0.0.0.0"), master
    return _native.Listener(own), own


def _listen_on(interface: str, variable: str) -> tuple[_native.Listener, str]:
    address = _native.interface_address(interface)
    if address is None:
        raise OSError(f"{variable} is {interface!r}, which is no interface with an address")
    return _native.Listener(address), address
