"""One Subscribe call, kept alive by a thread.

A switch that lacks one path refuses the whole subscription. Each path is then tried alone, and the
subscription is made again with those that it accepts.

gRPC's Python library reads a call at half the cost if the client has finished sending, which nearly all
servers allow. For one that takes it as goodbye, the next attempt keeps the sending side open.

The encodings PROTO, JSON_IETF and JSON are tried in turn. A lost connection is retried after a wait that
doubles from 0.5 to 30 s, and a switch that keeps refusing every path is asked every 5 minutes. Samples take the
time of their arrival, since Arista stamps a value with its last change.
"""

import contextlib
import random
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import grpc

from fabricwatch.config import Switch, Tls
from fabricwatch.errors import FabricwatchError, plain, reason
from fabricwatch.sources.switch.address import host_and_port
from fabricwatch.sources.switch.gnmi_wire import MAX_MESSAGE, Ask, request
from fabricwatch.text import as_utf8

FIRST_WAIT = 0.5
LONGEST_WAIT = 30
ASK_AGAIN_AFTER = 300  # when every path was rejected

_SUBSCRIBE = "/gnmi.gNMI/Subscribe"
_CODE = grpc.StatusCode
# SONiC answers UNKNOWN, and some switches authorise each path by itself.
_REJECTIONS = frozenset(
    {_CODE.INVALID_ARGUMENT, _CODE.NOT_FOUND, _CODE.UNIMPLEMENTED, _CODE.UNKNOWN, _CODE.FAILED_PRECONDITION,
     _CODE.PERMISSION_DENIED}
)  # fmt: skip
_OPTIONS = (
    # Past gRPC's limit the stream is lost, not only the message.
    ("grpc.max_receive_message_length", 2 * MAX_MESSAGE),
    ("SingleThreadedUnaryStream", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.service_config_disable_resolution", 1),
    ("grpc.use_local_subchannel_pool", 1),  # or gRPC's own back-off would add to ours
    # Finds a dead peer behind an idle stream. Servers hang up on clients that ping more often.
    ("grpc.keepalive_time_ms", 360_000),
)

_Metadata = tuple[tuple[str, str], ...]


def _wait_after(failures: int) -> float:
    """Jitter keeps collectors from returning to a rebooted switch all at once."""
    return min(FIRST_WAIT * 2.0 ** min(failures, 16), LONGEST_WAIT) * random.uniform(0.5, 1)


def _read(path: Path | None) -> bytes | None:
    try:
        return as_utf8(path.read_bytes()) if path else None
    except OSError as error:
        raise FabricwatchError(f"cannot read {path}: {reason(error)}") from None


def credentials(switch: Switch) -> tuple[grpc.ChannelCredentials | None, _Metadata]:
    """Read for each connection, so that they can be renewed without a restart."""
    host_and_port(switch)
    if bool(switch.username) != bool(switch.password):
        raise FabricwatchError("give both username and password, or neither")
    metadata: _Metadata = ()
    if switch.username and switch.password:
        metadata = ("username", switch.username), ("password", switch.password.read())
    for name, value in metadata:
        if not (value.isascii() and value.isprintable()):
            raise FabricwatchError(f"gNMI needs the {name} in printable ASCII, on one line")
    tls = switch.tls
    if switch.plaintext:
        if tls != Tls():
            raise FabricwatchError("give tls or plaintext, not both")
        return None, metadata
    if bool(tls.cert_file) != bool(tls.key_file):
        raise FabricwatchError("give both tls.cert_file and tls.key_file, or neither")
    authority, key, chain = map(_read, (tls.ca_file, tls.key_file, tls.cert_file))
    # gRPC would take any bytes, and fail later without saying why.
    check = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if authority is not None:
            check.load_verify_locations(cadata=authority.decode("ascii", "ignore"))
    except (ssl.SSLError, ValueError):
        raise FabricwatchError(f"{tls.ca_file} holds no PEM certificate") from None
    try:
        if tls.cert_file:
            check.load_cert_chain(tls.cert_file, tls.key_file, password="")
    except OSError:
        raise FabricwatchError(f"{tls.cert_file} and {tls.key_file} are no unencrypted PEM pair") from None
    return grpc.ssl_channel_credentials(authority, key, chain), metadata


class Stream(threading.Thread):
    def __init__(
        self, switch: Switch, ask: Ask, take: Callable[[bytes, float], bool], problem: Callable[[str], None]
    ) -> None:
        """``take`` gets each message and its time of arrival, and says whether it held values."""
        super().__init__(name=f"gnmi {switch.address}", daemon=True)
        self.ask = ask
        self.error: str | None = None
        self.rejected: tuple[str, ...] = ()
        self._switch, self._take, self._problem = switch, take, problem
        self._encodings = ("JSON_IETF",) if switch.platform == "sonic" else ("PROTO", "JSON_IETF", "JSON")
        self._halt = threading.Event()
        self._call: Any = None
        self._metadata: _Metadata = ()
        self._silent_at: float | None = None  # when the open call will have been silent for too long
        self._heard = self._keep_sending = False

    def watch(self) -> None:
        call, silent_at = self._call, self._silent_at
        if call and silent_at and time.monotonic() > silent_at:
            self.error = self._silence
            call.cancel()

    def close(self) -> None:
        self._halt.set()
        if call := self._call:
            call.cancel()

    def run(self) -> None:
        failures = 0
        while not self._halt.is_set():
            began, self._heard, wait = time.monotonic(), False, 0.0
            reached = True
            try:
                with self._connect() as channel:
                    self._follow(channel)
                self.error = "the switch ended the subscription"
            except FabricwatchError as error:
                self.error = str(error)
            except grpc.RpcError as error:
                self.error = self._cause(error)
                reached = error.code() not in (_CODE.UNAVAILABLE, _CODE.UNAUTHENTICATED)
                if error.code() in _REJECTIONS and failures >= 5:
                    wait = ASK_AGAIN_AFTER
            except Exception as error:
                self._problem("internal_error")
                self.error = f"internal error ({type(error).__name__}); please report it"
            lasted = time.monotonic() - began
            if self._heard and lasted > self._switch.interval:
                failures = 0
            if reached and lasted < 3 * (self._switch.interval + self._switch.deadline):
                self._keep_sending = not self._keep_sending
            self._halt.wait(wait + _wait_after(failures))
            failures += 1

    @property
    def _silence(self) -> str:
        return f"no values within the deadline of {self._switch.deadline:g} s"

    def _connect(self) -> grpc.Channel:
        secure, self._metadata = credentials(self._switch)
        host, port = host_and_port(self._switch)
        # With a scheme, a host called "unix" is still a host.
        address = f"dns:///[{host}]:{port}" if ":" in host else f"dns:///{host}:{port}"
        if secure is None:
            return grpc.insecure_channel(address, _OPTIONS)
        name = self._switch.tls.server_name
        return grpc.secure_channel(
            address, secure, (*_OPTIONS, ("grpc.ssl_target_name_override", name)) if name else _OPTIONS
        )

    def _follow(self, channel: grpc.Channel) -> None:
        self.rejected = ()
        try:
            self._receive(channel, self.ask, self._encodings[0])
        except grpc.RpcError as error:
            if error.code() not in _REJECTIONS:
                raise
            for encoding in self._encodings:
                if paths := tuple(p for p in self.ask.paths if self._accepts(channel, p, encoding)):
                    self.rejected = tuple(path for path in self.ask.paths if path not in paths)
                    self._receive(channel, self.ask._replace(paths=paths), encoding)
                    return
            raise

    def _receive(self, channel: grpc.Channel, ask: Ask, encoding: str) -> None:
        allowed = self._switch.interval + self._switch.deadline
        with self._subscribed(channel, ask, encoding) as messages:
            # Changes may be rare, so that kind of stream cannot be late.
            self._silent_at = None if ask.on_change else time.monotonic() + allowed
            for message in messages:
                if self._take(message, time.time()) or ask.on_change:
                    self.error, self._heard = None, True
                    self._silent_at = None if ask.on_change else time.monotonic() + allowed

    def _accepts(self, channel: grpc.Channel, path: str, encoding: str) -> bool:
        ask = self.ask._replace(paths=(path,))
        try:
            with self._subscribed(channel, ask, encoding, self._switch.deadline) as messages:
                return next(messages, None) is not None
        except grpc.RpcError as error:
            if error.code() in _REJECTIONS:
                return False
            if error.code() == _CODE.DEADLINE_EXCEEDED:
                return True  # no objection, and no values yet
            raise

    @contextlib.contextmanager
    def _subscribed(
        self, channel: grpc.Channel, ask: Ask, encoding: str, timeout: float | None = None
    ) -> Iterator[Iterator[bytes]]:
        over, asked = threading.Event(), request(ask, encoding, self._switch.interval)

        def requests() -> Iterator[bytes]:
            yield asked
            over.wait()

        untyped: Any = channel  # its stubs do not allow for messages as plain bytes
        if self._keep_sending:
            call = untyped.stream_stream(_SUBSCRIBE)(requests(), timeout, self._metadata)
        else:
            call = untyped.unary_stream(_SUBSCRIBE)(asked, timeout, self._metadata)
        self._call = call
        try:
            if self._halt.is_set():
                call.cancel()
            yield call
        finally:
            self._silent_at = self._call = None
            call.cancel()
            over.set()

    def _cause(self, error: Any) -> str:
        code, details = error.code(), error.details() or ""
        if code == _CODE.CANCELLED and self.error == self._silence:
            return self._silence
        if code == _CODE.UNAUTHENTICATED:
            return "the switch refused the credentials"
        if code == _CODE.RESOURCE_EXHAUSTED and "larger than max" in details:
            self._problem("bad_message")
        for name, value in self._metadata:
            if name == "password" and value:
                details = details.replace(value, "***")
        details = details.rpartition("last error: ")[2].removeprefix("UNKNOWN: ")
        return f"{code.name.lower().replace('_', ' ')}: {plain(details)[:200]}"
