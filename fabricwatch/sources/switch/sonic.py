"""A SONiC switch's Redis databases. Only named keys are read: nothing is scanned, written or cleared."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from fabricwatch.config import Switch, Tls
from fabricwatch.errors import FabricwatchError, missing_extra, plain, reason
from fabricwatch.events import Event, short_host
from fabricwatch.parsing.switch.sonic_db import NAME_MAPS, At, facts, sonic_fields
from fabricwatch.parsing.switch.sonic_pace import DEFAULT_PERIODS, Pacer
from fabricwatch.parsing.tables import Tables
from fabricwatch.sources.switch.address import host_and_port, name_of

APPL_DB, COUNTERS_DB, CONFIG_DB = 0, 2, 4
MAX_OBJECTS = 65_536  # in one name map
BATCH = 256  # commands sent at once; the switch's own programs get their turn in between

_FACTS = {"PORT_TABLE": ("oper_status",), "LLDP_ENTRY_TABLE": ("lldp_rem_sys_name", "lldp_rem_port_id")}

_Ask = tuple[str, Sequence[str]]  # a key and its fields


class SonicChannel:
    def __init__(self, switch: Switch, tables: Tables, problem: Callable[[str], None]) -> None:
        try:
            import redis
        except ImportError:
            raise missing_extra("SONiC's counters database", "sonic") from None
        self._redis: Any = redis
        self._where: dict[str, object]
        if switch.address.startswith("/"):
            self.target = switch.name or short_host(socket.gethostname())
            self._where = {"path": switch.address}
        else:
            self.target = name_of(switch)
            self._where = dict(zip(("host", "port"), host_and_port(switch), strict=True))
        if switch.tls != Tls():
            raise FabricwatchError(f"switch {self.target}: SONiC's database has no TLS; use gnmi or a tunnel")
        if switch.username and not switch.password:
            raise FabricwatchError(f"switch {self.target}: a username needs a password")
        self._password = switch.password.read() if switch.password else None
        self._switch, self._problem = switch, problem
        self._fields, self._pacer = sonic_fields(tables.user_folders, problem), Pacer()
        self._connection: Any = None
        self._give_up_at = 0.0

    def poll(self, now: float) -> list[Event]:
        """Connects if need be. Backing off after an error is the caller's job."""
        self._give_up_at = time.monotonic() + self._switch.deadline
        # A socket's timeout starts again with every byte, so it cannot bound the whole read.
        alarm = threading.Timer(self._switch.deadline, self.close)
        alarm.daemon = True
        alarm.start()
        try:
            events = self._read(At(now, f"sonic:{self.target}", 0, self.target))
        # The last three are what redis raises for a peer that is no Redis, or a socket closed under it.
        except (
            FabricwatchError,
            self._redis.RedisError,
            OSError,
            ValueError,
            TypeError,
            AttributeError,
        ) as error:
            self.close()
            raise FabricwatchError(f"switch {self.target}: {self._cause(error)}") from None
        finally:
            alarm.cancel()
        return self._pacer.fresh(events, now)

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.disconnect()

    def _cause(self, error: Exception) -> str:
        if time.monotonic() >= self._give_up_at:
            return f"no answer within {self._switch.deadline:g} s"
        if isinstance(error, self._redis.AuthenticationError):
            return "the database refused the credentials"
        if isinstance(error, self._redis.InvalidResponse | ValueError | TypeError | AttributeError):
            self._problem("bad_message")
            return "the answer is not that of a Redis database"
        text = reason(error)
        return plain(text.replace(self._password, "***") if self._password else text)[:200]

    def _read(self, at: At) -> list[Event]:
        if self._connection is None:
            self._connect()
        ports, queues, groups, pools = self._name_maps()
        if not ports:
            raise FabricwatchError("its counters database names no ports")
        sizes = self._settings(list(pools))
        asks = [(name, oid, self._fields.of_ports) for name, oid in ports.items()]
        asks += [
            (n, oid, self._fields.of_others) for names in (queues, groups, pools) for n, oid in names.items()
        ]
        hashes = self._hashes(COUNTERS_DB, [(f"COUNTERS:{oid}", fields) for _, oid, fields in asks])
        events: list[Event] = []
        for (name, _, _), fields in zip(asks, hashes, strict=True):
            try:
                events += self._fields.counters(name, fields, at, size=sizes.get(name))
            except ValueError:
                self._problem("bad_message")
        for table, wanted in _FACTS.items():
            rows = self._hashes(APPL_DB, [(f"{table}:{port}", wanted) for port in ports])
            events += [event for port, row in zip(ports, rows, strict=True) for event in facts(port, row, at)]
        return events

    def _connect(self) -> None:
        switch = self._switch
        self._password = switch.password.read() if switch.password else None
        kind = self._redis.UnixDomainSocketConnection if "path" in self._where else self._redis.Connection
        self._connection = kind(
            **self._where,
            username=switch.username,
            password=self._password,
            protocol=2,
            socket_timeout=switch.deadline,
            socket_connect_timeout=switch.deadline,
            decode_responses=True,
            encoding_errors="replace",
        )

    def _name_maps(self) -> list[dict[str, str]]:
        """Read every time, since objects get new ids when the switch's software restarts."""
        maps = []
        for name, size in zip(
            NAME_MAPS, self._run(COUNTERS_DB, [("HLEN", n) for n in NAME_MAPS]), strict=True
        ):
            if size and size > MAX_OBJECTS:
                self._problem("bad_message")
                size = 0
            flat = (size and self._run(COUNTERS_DB, [("HGETALL", name)])[0]) or []
            maps.append(dict(zip(flat[::2], flat[1::2], strict=True)))
        return maps

    def _settings(self, pools: list[str]) -> dict[str, str | None]:
        """Follows the switch's polling periods, and returns its pools' sizes."""
        asks: list[_Ask] = [(f"FLEX_COUNTER_TABLE|{group}", ["POLL_INTERVAL"]) for group in DEFAULT_PERIODS]
        rows = iter(self._hashes(CONFIG_DB, asks + [(f"BUFFER_POOL|{pool}", ["size"]) for pool in pools]))
        for group, default in DEFAULT_PERIODS.items():
            self._pacer.periods[group] = default
            with contextlib.suppress(KeyError, ValueError):
                if 0 < (milliseconds := int(next(rows)["POLL_INTERVAL"])) <= 3_600_000:
                    self._pacer.periods[group] = milliseconds / 1000
        return {pool: row.get("size") for pool, row in zip(pools, rows, strict=True)}

    def _hashes(self, database: int, asks: Sequence[_Ask]) -> list[dict[str, str]]:
        replies = self._run(database, [("HMGET", key, *fields) for key, fields in asks])
        return [
            {field: value for field, value in zip(fields, values or (), strict=False) if value is not None}
            for (_, fields), values in zip(asks, replies, strict=True)
        ]

    def _run(self, database: int, commands: Sequence[tuple[str, ...]]) -> list[Any]:
        """None stands for the reply of a key that is not a hash."""
        replies: list[Any] = []
        for start in range(0, len(commands), BATCH):
            batch = [("SELECT", str(database)), *commands[start : start + BATCH]]
            if (connection := self._connection) is None:
                raise FabricwatchError("the channel is closed")
            connection.send_packed_command(connection.pack_commands(batch))
            connection.read_response()
            for _ in batch[1:]:
                try:
                    replies.append(connection.read_response())
                except self._redis.ResponseError as error:
                    if "WRONGTYPE" not in str(error):
                        raise
                    self._problem("bad_message")
                    replies.append(None)
        return replies
