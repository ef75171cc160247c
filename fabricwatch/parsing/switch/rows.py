"""What the ``[[otlp]]``, ``[[nvue]]`` and ``[[snmp]]`` rows have in common."""

from typing import Annotated, Any, NamedTuple, cast, get_args, get_type_hints

from msgspec import Meta, Struct

from fabricwatch.events import Buffer, Counter
from fabricwatch.parsing.counter_names import PAUSE_NAMES, Direction, Priority

MAX_NAME = 255
BUFFERS = frozenset(get_args(get_type_hints(Buffer)["name"]))

_PRIORITIES = frozenset(get_args(Priority))


class Origin(NamedTuple):
    switch: str
    source: str
    line: int
    time: float | None


class SwitchRow(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    # The canonical name. The shipped files show those for links, LLDP and port names.
    name: Annotated[str, Meta(pattern=r"^[a-z][a-z0-9_]*\Z")]
    scale: Annotated[float, Meta(ge=1e-12, le=1e12)] = 1
    direction: Direction | None = None
    priority: Priority | None = None

    def check(self, brings_priority: bool) -> None:
        if self.name in PAUSE_NAMES and not (self.direction and (self.priority or brings_priority)):
            raise ValueError(f"{self.name} needs a direction and a priority")

    def scaled(self, raw: int | float) -> int | float:
        if self.scale % 1 == 0:
            return raw * int(self.scale)
        return raw / round(1 / self.scale, 3) if self.scale < 1e-2 else raw * self.scale

    def sample(
        self, raw: int | float, origin: Origin, port: str, queue: str | None, priority: str | None,
        wraps: bool = False,
    ) -> Counter | Buffer:  # fmt: skip
        """The value in base units. ``wraps`` marks a 32-bit counter."""
        switch, source, line, time = origin
        value = self.scaled(raw)
        if self.name in BUFFERS:
            return Buffer(time, None, source, line, cast(Any, self.name), value, switch, port, queue)
        if (priority := self.priority or priority) is not None and priority not in _PRIORITIES:
            raise ValueError(f"{self.name}: the priority should be 0 to 7")
        return Counter(
            time, None, source, line, self.name, value,
            switch=switch, port=port, queue=queue, direction=self.direction, priority=priority,
            wraps_at=round(self.scaled(2**32)) if wraps else None,
        )  # fmt: skip
