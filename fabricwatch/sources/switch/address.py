"""A configured switch's address and name."""

from fabricwatch.config import Switch, split_address
from fabricwatch.errors import FabricwatchError
from fabricwatch.events import short_host


def host_and_port(switch: Switch) -> tuple[str, int]:
    try:
        host, port = split_address(switch.address)
    except ValueError:
        host, port = "", 0
    if not host or not port or not host.isprintable() or any(c in host for c in "/@ "):
        # The address is not quoted, since it may be a URL with a password.
        raise FabricwatchError(f"run.switches: the address of a {switch.channel} switch should be HOST:PORT")
    return host, port


def name_of(switch: Switch) -> str:
    return switch.name or short_host(host_and_port(switch)[0])
