"""One GETBULK at a time: v2c over a plain socket, and v3 through pysnmp.

gufo-snmp would read v3 for a thirtieth of the CPU time. But as of 0.13 it does not check the digest of a
response, so it accepts one that was changed on the way. The tests hold any replacement to that check.
"""

import asyncio
import contextlib
import importlib
import secrets
import socket
from collections.abc import Callable
from typing import Any

from fabricwatch.config import Switch
from fabricwatch.errors import missing_extra
from fabricwatch.sources.switch.snmp_wire import Answer, Binding, Oid, answer, request

RETRIES = 2
SILENT = "no answer: the agent is down, or ignores these credentials"

_AUTHENTICATION = {
    "md5": "USM_AUTH_HMAC96_MD5",
    "sha": "USM_AUTH_HMAC96_SHA",
    "sha256": "USM_AUTH_HMAC192_SHA256",
    "sha512": "USM_AUTH_HMAC384_SHA512",
}
# Blumenthal's longer key is Net-SNMP's AES-256.
_PRIVACY = {"aes": "USM_PRIV_CFB128_AES", "aes256": "USM_PRIV_CFB256_AES_BLUMENTHAL"}
_CAUSES = {
    "RequestTimedOut": SILENT,
    "UnknownUserName": "the agent does not know the username",
    "WrongDigest": "the agent refused the password or auth_protocol",
    "DecryptionError": "the agent refused the privacy_password or privacy_protocol",
    "UnsupportedSecurityLevel": "the user's security level is another: check password and privacy_password",
}


class Failed(Exception):
    pass


class V2c:
    def __init__(self, switch: Switch, problem: Callable[[str], None]) -> None:
        if switch.password or switch.privacy_password:
            raise ValueError("password and privacy_password go with a username, not a community")
        if not (community := switch.community and switch.community.read()):
            raise ValueError("the community is empty")
        self._community, self._problem = community.encode(errors="surrogateescape"), problem
        self._socket: socket.socket | None = None

    async def open(self, family: int, address: Any, timeout: float) -> None:
        # Not connected, since a switch may answer from another of its addresses.
        self._socket, self._address, self._timeout = (
            socket.socket(family, socket.SOCK_DGRAM),
            address,
            timeout,
        )
        self._socket.setblocking(False)

    def close(self) -> None:
        if self._socket:
            self._socket.close()

    async def bulk(self, after: Oid, repetitions: int) -> Answer:
        assert self._socket
        loop, number = asyncio.get_running_loop(), secrets.randbits(31)
        asked = request(self._community, number, after, repetitions)
        for _ in range(RETRIES + 1):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._timeout):
                    await loop.sock_sendto(self._socket, asked, self._address)
                    while not (found := self._read(await loop.sock_recv(self._socket, 65535), number)):
                        await asyncio.sleep(0)  # a socket that is never empty would starve the timers
                await asyncio.sleep(0)
                return found
        raise Failed(SILENT)

    def _read(self, datagram: bytes, number: int) -> Answer | None:
        try:
            return answer(datagram, self._community, number)
        except ValueError:
            self._problem("bad_message")
            return None


class V3:
    def __init__(self, switch: Switch, problem: Callable[[str], None]) -> None:
        try:
            self._snmp: Any = importlib.import_module("pysnmp.hlapi.v3arch.asyncio")
            if switch.privacy_password:
                importlib.import_module("cryptography")
        except ImportError:
            raise missing_extra("SNMP v3", "snmp") from None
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
                keys |= {f"{kind}Key": key, f"{kind}Protocol": getattr(self._snmp, protocol)}
        self._user, self._problem = self._snmp.UsmUserData(username, **keys), problem
        kinds = "Integer", "Counter32", "Counter64", "Gauge32"
        self._numbers = {getattr(self._snmp, kind).tagSet for kind in kinds}
        self._engine: Any = None

    async def open(self, family: int, address: Any, timeout: float) -> None:
        target = self._snmp.UdpTransportTarget if family == socket.AF_INET else self._snmp.Udp6TransportTarget
        self._transport = await target.create(address[:2], timeout=timeout, retries=RETRIES)
        self._engine = self._snmp.SnmpEngine()

    def close(self) -> None:
        if self._engine:
            self._count_undecodable()
            self._engine.close_dispatcher()
        self._engine = None

    async def bulk(self, after: Oid, repetitions: int) -> Answer:
        snmp = self._snmp
        failure, status, _, values = await snmp.bulk_cmd(
            self._engine, self._user, self._transport, snmp.ContextData(), 0, repetitions,
            snmp.ObjectType(snmp.ObjectIdentity(after)), lookupMib=False,
        )  # fmt: skip
        self._count_undecodable()
        if failure:
            raise Failed(_CAUSES.get(type(failure).__name__) or str(failure))
        return Answer(int(status), [self._binding(name.asTuple(), value) for name, value in values])

    def _binding(self, oid: Oid, value: Any) -> Binding:
        snmp = self._snmp
        if isinstance(value, snmp.EndOfMibView):
            return Binding((), None, False)
        if value.tagSet in self._numbers:
            return Binding(oid, int(value), value.tagSet == snmp.Counter32.tagSet)
        return Binding(oid, bytes(value) if value.tagSet == snmp.OctetString.tagSet else None, False)

    def _count_undecodable(self) -> None:
        (errors,) = self._engine.get_mib_builder().import_symbols("__SNMPv2-MIB", "snmpInASNParseErrs")
        for _ in range(int(errors.syntax)):
            self._problem("bad_message")
        errors.syntax = errors.syntax.clone(0)


def session(switch: Switch, problem: Callable[[str], None]) -> V2c | V3:
    """Raises ValueError for credentials that cannot work."""
    if bool(switch.community) == bool(switch.username):
        raise ValueError("needs either community (v2c) or username (v3)")
    return (V2c if switch.community else V3)(switch, problem)
