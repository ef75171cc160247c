"""Polls one switch over SNMP v2c or v3. It sends GETBULK and nothing else."""

import asyncio
import importlib
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fabricwatch.config import Switch, split_address
from fabricwatch.errors import FabricwatchError, missing_extra, reason
from fabricwatch.events import Event, short_host
from fabricwatch.parsing.snmp import LLDP, Mibs, Value, Walk
from fabricwatch.parsing.switch_rows import MAX_NAME, Origin
from fabricwatch.parsing.tables import Tables

# Between surveys, LLDP and the columns that the switch lacks are not asked for.
SURVEY_EVERY = 60
REPETITIONS = 50
RETRIES = 2

_AUTHENTICATION = {
    "md5": "USM_AUTH_HMAC96_MD5",
    "sha": "USM_AUTH_HMAC96_SHA",
    "sha256": "USM_AUTH_HMAC192_SHA256",
    "sha512": "USM_AUTH_HMAC384_SHA512",
}
# Blumenthal's longer key is Net-SNMP's AES-256.
_PRIVACY = {"aes": "USM_PRIV_CFB128_AES", "aes256": "USM_PRIV_CFB256_AES_BLUMENTHAL"}
_TOO_BIG, _NO_SUCH_NAME = 1, 2
_SILENT = "no answer: the agent is down, or ignores these credentials"
_CAUSES = {
    "RequestTimedOut": _SILENT,
    "UnknownUserName": "the agent does not know the username",
    "WrongDigest": "the agent refused the password or auth_protocol",
    "DecryptionError": "the agent refused the privacy_password or privacy_protocol",
    "UnsupportedSecurityLevel": "the user's security level is another: check password and privacy_password",
}


class _Failed(Exception):
    pass


def _credentials(switch: Switch, snmp: Any) -> Any:
    if bool(switch.community) == bool(switch.username):
        raise ValueError("needs either community (v2c) or username (v3)")
    if switch.community:
        if switch.password or switch.privacy_password:
            raise ValueError("password and privacy_password go with a username, not a community")
        if not (community := switch.community.read()):
            raise ValueError("the community is empty")
        return snmp.CommunityData("fabricwatch", community.encode(errors="surrogateescape"))
    if switch.privacy_password and not switch.password:
        raise ValueError("privacy_password needs a password too")
    if len(username := (switch.username or "").encode(errors="replace")) > 32:
        raise ValueError("an SNMP v3 username has at most 32 bytes")
    keys: dict[str, object] = {}
    for kind, secret, protocol in (
        ("auth", switch.password, _AUTHENTICATION[switch.auth_protocol]),
        ("priv", switch.privacy_password, _PRIVACY[switch.privacy_protocol]),
    ):
        if secret:
            if len(key := secret.read().encode(errors="surrogateescape")) < 8:
                raise ValueError("SNMP v3 passwords have at least 8 characters")
            keys |= {f"{kind}Key": key, f"{kind}Protocol": getattr(snmp, protocol)}
    return snmp.UsmUserData(username, **keys)


class SnmpChannel:
    def __init__(self, switch: Switch, tables: Tables, problem: Callable[[str], None]) -> None:
        try:
            self._snmp: Any = importlib.import_module("pysnmp.hlapi.v3arch.asyncio")
            if switch.privacy_password:
                importlib.import_module("cryptography")
        except ImportError:
            raise missing_extra("SNMP", "snmp") from None
        kinds = "Integer", "Counter32", "Counter64", "Gauge32"
        self._numbers = {getattr(self._snmp, kind).tagSet for kind in kinds}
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
            self._credentials = _credentials(switch, self._snmp)
        except ValueError as error:
            raise FabricwatchError(f"snmp {self.target}: {error}") from None
        self._name, self._deadline = switch.name or short_host(self._host), switch.deadline
        self._mibs, self._problem = Mibs(tables), problem
        self._polling = threading.Lock()
        self._loop = asyncio.new_event_loop()
        # pysnmp lets some errors in decoding a datagram escape to the loop.
        self._loop.set_exception_handler(lambda _loop, _context: problem("bad_message"))
        self._task: asyncio.Task[Walk] | None = None
        self._closed = self._answered = False
        self._engine: Any = None
        self._transport: Any = None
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
                cause = slow if self._answered else _SILENT
            except asyncio.CancelledError:
                cause = "closed"
            except (_Failed, OSError, UnicodeError) as error:
                cause = reason(error)
            except Exception as error:  # the library's messages can quote a packet, and so the community
                cause = f"the request failed ({type(error).__name__})"
            else:
                self._count_undecodable()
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

    def _count_undecodable(self) -> None:
        (errors,) = self._engine.get_mib_builder().import_symbols("__SNMPv2-MIB", "snmpInASNParseErrs")
        for _ in range(int(errors.syntax)):
            self._problem("bad_message")
        errors.syntax = errors.syntax.clone(0)

    def _disconnect(self) -> None:
        if self._engine:
            self._count_undecodable()
            self._engine.close_dispatcher()
        self._engine = self._surveyed = None
        # The socket is closed by a callback.
        self._loop.run_until_complete(asyncio.sleep(0.001))

    async def _connect(self) -> None:
        found = await self._loop.getaddrinfo(self._host, self._port, type=socket.SOCK_DGRAM)
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        target = self._snmp.UdpTransportTarget if family == socket.AF_INET else self._snmp.Udp6TransportTarget
        timeout = min(max(self._deadline / (RETRIES + 1), 0.1), 60)
        self._transport = await target.create(address[:2], timeout=timeout, retries=RETRIES)
        self._engine = self._snmp.SnmpEngine()

    async def _walk(self, now: float) -> Walk:
        if self._engine is None:
            await self._connect()
        walk = Walk(self._mibs)
        if self._surveyed is not None and 0 <= now - self._surveyed < SURVEY_EVERY:
            for column in self._present:
                await self._column(column, walk)
        else:
            await self._survey(walk)
            self._surveyed = now
        if not walk.ports():
            raise _Failed("the agent shows no interfaces: its view should include IF-MIB")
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
        snmp = self._snmp
        last = start = tuple(map(int, column.split(".")))
        # Most columns of a survey are absent, and what follows them is not wanted.
        first = column not in self._present or self._mibs.columns[column][0].index == "0"
        while True:
            if not (values := await self._bulk(last, 2 if first else self._repetitions)):
                return
            for name, value in values:
                oid = name.asTuple()
                if oid[: len(start)] != start or isinstance(value, snmp.EndOfMibView):
                    return
                if oid <= last:
                    raise self._bad(f"the agent's OIDs do not increase in {column}")
                last = oid
                if (data := self._data(value)) is not None and self._mibs.fits(column, data):
                    index = ".".join(map(str, oid[len(start) :]))
                    try:
                        walk.add(column, index, Value(data, value.tagSet == snmp.Counter32.tagSet))
                    except ValueError as error:
                        raise self._bad(str(error)) from None
            first = False

    def _data(self, value: Any) -> int | bytes | None:
        if value.tagSet == self._snmp.OctetString.tagSet:
            return bytes(value)[:MAX_NAME]
        return int(value) if value.tagSet in self._numbers else None

    async def _bulk(self, after: tuple[int, ...], repetitions: int) -> Any:
        snmp = self._snmp
        while True:
            failure, status, _, values = await snmp.bulk_cmd(
                self._engine, self._credentials, self._transport, snmp.ContextData(), 0, repetitions,
                snmp.ObjectType(snmp.ObjectIdentity(after)), lookupMib=False,
            )  # fmt: skip
            if failure:
                raise _Failed(_CAUSES.get(type(failure).__name__) or str(failure))
            self._answered = True
            if status == _TOO_BIG and repetitions > 1:
                repetitions = self._repetitions = repetitions // 2
            elif status == _NO_SUCH_NAME:
                return []
            elif status:
                raise _Failed(f"the agent answered {status.prettyPrint()}")
            else:
                return values

    def _bad(self, cause: str) -> _Failed:
        self._problem("bad_message")
        return _Failed(cause)
