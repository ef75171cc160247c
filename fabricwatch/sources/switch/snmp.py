"""Polls one switch over SNMP v2c or v3. It sends GETBULK and nothing else.

LLDP, and the columns that a switch lacks, are asked for once a minute. A poll that misses its deadline gives
nothing.
"""

import asyncio
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from fabricwatch.config import Switch, split_address
from fabricwatch.errors import FabricwatchError, reason
from fabricwatch.events import Event, short_host
from fabricwatch.parsing.switch.rows import MAX_NAME, Origin
from fabricwatch.parsing.switch.snmp import LLDP, Mibs, Value, Walk
from fabricwatch.parsing.tables import Tables
from fabricwatch.sources.switch.snmp_sessions import RETRIES, SILENT, Failed, session
from fabricwatch.sources.switch.snmp_wire import Binding, Oid

# Between surveys, LLDP and the columns that the switch lacks are not asked for.
SURVEY_EVERY = 60
REPETITIONS = 50

_TOO_BIG, _NO_SUCH_NAME = 1, 2
_STATUSES = {_TOO_BIG: "tooBig", 5: "genErr", 6: "noAccess", 16: "authorizationError"}


class SnmpChannel:
    def __init__(self, switch: Switch, tables: Tables, problem: Callable[[str], None]) -> None:
        self.target = switch.address
        try:
            self._host, self._port = split_address(switch.address)
            if not self._host or not self._port:
                raise ValueError("should be HOST:PORT")
        except ValueError:
            raise FabricwatchError(
                f"snmp {self.target}: the address should be HOST:PORT, as leaf1:161"
            ) from None
        try:
            self._session = session(switch, problem)
        except ValueError as error:
            raise FabricwatchError(f"snmp {self.target}: {error}") from None
        self._name, self._deadline = switch.name or short_host(self._host), switch.deadline
        self._mibs, self._problem = Mibs(tables), problem
        self._polling = threading.Lock()
        self._loop = asyncio.new_event_loop()
        # pysnmp lets some errors in decoding a datagram escape to the loop.
        self._loop.set_exception_handler(lambda _loop, _context: problem("bad_message"))
        self._task: asyncio.Task[Walk] | None = None
        self._closed = self._answered = self._connected = False
        self._repetitions = REPETITIONS
        self._present: list[str] = []
        self._surveyed: float | None = None

    def poll(self, now: float) -> list[Event]:
        """One sample of every counter. Raises FabricwatchError, at the deadline or sooner, without one."""
        with self._polling:
            if self._closed:
                raise FabricwatchError(f"snmp {self.target}: closed")
            self._answered = False
            self._task = self._loop.create_task(asyncio.wait_for(self._walk(now), self._deadline))
            try:
                walk = self._loop.run_until_complete(self._task)
            except TimeoutError:
                slow = f"the walk did not finish within the deadline of {self._deadline:g} s"
                cause = slow if self._answered else SILENT
            except asyncio.CancelledError:
                cause = "closed"
            except (Failed, OSError, UnicodeError) as error:
                cause = reason(error)
            except Exception as error:  # the library's messages can quote a packet, and so the community
                cause = f"the request failed ({type(error).__name__})"
            else:
                return walk.events(Origin(self._name, f"snmp://{self.target}", 0, now), walk.ports())
            # A switch that comes back may have another address, engine id or set of MIBs.
            self._disconnect()
            raise FabricwatchError(f"snmp {self.target}: {cause}")

    def close(self) -> None:
        """Ends a poll that another thread is in."""
        self._closed = True
        if self._task:
            with suppress(RuntimeError):  # closed already
                self._loop.call_soon_threadsafe(self._task.cancel)
        with self._polling:
            if not self._loop.is_closed():
                self._disconnect()
                self._loop.close()

    def _disconnect(self) -> None:
        self._session.close()
        self._connected, self._surveyed = False, None
        # pysnmp's socket is closed by a callback.
        self._loop.run_until_complete(asyncio.sleep(0.001))

    async def _connect(self) -> None:
        found = await self._loop.getaddrinfo(self._host, self._port, type=socket.SOCK_DGRAM)
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        await self._session.open(family, address, min(max(self._deadline / (RETRIES + 1), 0.1), 60))
        self._connected = True

    async def _walk(self, now: float) -> Walk:
        if not self._connected:
            await self._connect()
        walk = Walk(self._mibs)
        if self._surveyed is not None and 0 <= now - self._surveyed < SURVEY_EVERY:
            for column in self._present:
                await self._column(column, walk)
        else:
            await self._survey(walk)
            self._surveyed = now
        if not walk.ports():
            raise Failed("the agent shows no interfaces: its view should include IF-MIB")
        return walk

    async def _survey(self, walk: Walk) -> None:
        self._present = []
        known: set[tuple[object, ...]] = set()
        for column, rows in self._mibs.columns.items():
            system = walk.text("system_description")
            meanings = {row.meaning for row in rows if not system or row.system in system}
            if meanings <= known:
                continue
            await self._column(column, walk)
            if column in walk.columns:
                known |= meanings
                if rows[0].name not in LLDP:
                    self._present.append(column)

    async def _column(self, column: str, walk: Walk) -> None:
        last = start = tuple(map(int, column.split(".")))
        # Most columns of a survey are absent, and what follows them is not wanted.
        first = column not in self._present or self._mibs.columns[column][0].index == "0"
        while True:
            if not (values := await self._bulk(last, 2 if first else self._repetitions)):
                return
            for oid, data, wraps in values:
                if oid[: len(start)] != start:
                    return
                if oid <= last:
                    raise self._bad(f"the agent's OIDs do not increase in {column}")
                last = oid
                if data is not None and self._mibs.fits(column, data):
                    index = ".".join(map(str, oid[len(start) :]))
                    try:
                        walk.add(
                            column, index, Value(data[:MAX_NAME] if isinstance(data, bytes) else data, wraps)
                        )
                    except ValueError as error:
                        raise self._bad(str(error)) from None
            first = False

    async def _bulk(self, after: Oid, repetitions: int) -> list[Binding]:
        while True:
            status, values = await self._session.bulk(after, repetitions)
            self._answered = True
            if status == _TOO_BIG and repetitions > 1:
                repetitions = self._repetitions = repetitions // 2
            elif status == _NO_SUCH_NAME:
                return []
            elif status:
                raise Failed(f"the agent answered {_STATUSES.get(status, f'error {status}')}")
            else:
                return values

    def _bad(self, cause: str) -> Failed:
        self._problem("bad_message")
        return Failed(cause)
