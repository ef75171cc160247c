"""What the gNMI and SONiC channels share: a switch's name, and how long to wait before trying again."""

import random

from fabricwatch.config import Switch, split_address
from fabricwatch.errors import FabricwatchError
from fabricwatch.events import short_host

FIRST_WAIT = 0.5
LONGEST_WAIT = 30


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


def wait_after(failures: int) -> float:
    """Jitter keeps collectors from returning to a rebooted switch all at once."""
    return min(FIRST_WAIT * 2.0 ** min(failures, 16), LONGEST_WAIT) * random.uniform(0.5, 1)
