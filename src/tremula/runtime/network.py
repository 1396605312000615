"""Which of this host's addresses and interfaces a job uses. Sends nothing, imports no torch."""

import contextlib
import fcntl
import ipaddress
import socket
import struct
import sys

from tremula.errors import DeviceError

LOOPBACK = "127.0.0.1"
_GET_INTERFACE_ADDRESS = 0x8915 if sys.platform == "linux" else 0xC0206921  # SIOCGIFADDR


def interfaces() -> dict[str, str]:
    """The IPv4 address of each interface that has one."""
    found = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                request = struct.pack("256s", name.encode())
                reply = fcntl.ioctl(probe, _GET_INTERFACE_ADDRESS, request)
                found[name] = socket.inet_ntoa(reply[20:24])
    return found


def interface_of(address: str | None) -> str | None:
    return next((name for name, own in interfaces().items() if own == address), None)


def address_towards(host: str) -> str | None:
    """The address by which ``host`` would see this one; None if that is loopback or unknown."""
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((host, 9))  # For a datagram socket, this only looks the route up.
            address: str = probe.getsockname()[0]
    except (OSError, UnicodeError):
        return None
    return None if ipaddress.ip_address(address).is_loopback else address


def address_in(choices: str) -> str:
    """This host's address in the first that fits of some interfaces or subnets (``a,b``)."""
    own = interfaces()
    for choice in choices.split(","):
        if choice in own:
            return own[choice]
        with contextlib.suppress(ValueError):
            subnet = ipaddress.ip_network(choice, strict=False)
            for address in own.values():
                if ipaddress.ip_address(address) in subnet:
                    return address
    listing = ", ".join(f"{name} ({address})" for name, address in own.items())
    raise DeviceError(f"This host has no interface in {choices!r}. Choose from {listing}.")


def socket_environment(address: str | None) -> dict[str, str]:
    """Variables that keep gloo and NCCL on the interface that has ``address``."""
    name = interface_of(address)
    return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}"} if name else {}
