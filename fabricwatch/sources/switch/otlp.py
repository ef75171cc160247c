"""Receives the OpenTelemetry metrics that switches push over gRPC.

A message has 30 s to arrive, and 32 are read at once. A histogram has at most 256 bins, and a name 255
characters. The last message of 4,096 senders is remembered.
"""

import socket
import ssl
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import unquote

from fabricwatch.config import Otlp, Tls, split_address
from fabricwatch.errors import FabricwatchError, missing_extra, reason
from fabricwatch.events import Event
from fabricwatch.parsing.node.promtext import host_of
from fabricwatch.parsing.switch.otlp import Export, OtlpReader
from fabricwatch.parsing.tables import Tables

MAX_MESSAGE_BYTES = 8 << 20
MAX_BUFFERED = 200_000  # events
MAX_SENDERS = 4096
MESSAGE_DEADLINE = 30
SILENT_AFTER = 120
WORKERS = 32

SERVICE = "opentelemetry.proto.collector.metrics.v1.MetricsService"


def _tls_files(tls: Tls) -> tuple[bytes, bytes, bytes | None] | None:
    """The key, the certificate and the clients' CA. gRPC would report a wrong one as a failure to bind."""
    if tls == Tls():
        return None
    if not (tls.cert_file and tls.key_file):
        raise FabricwatchError("run.otlp.tls needs both cert_file and key_file")
    try:
        authority = tls.ca_file.read_bytes() if tls.ca_file else None
        files = tls.key_file.read_bytes(), tls.cert_file.read_bytes(), authority
    except OSError as error:
        raise FabricwatchError(f"cannot read {error.filename}: {reason(error)}") from None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(tls.cert_file, tls.key_file, password="")
    except OSError:
        raise FabricwatchError(
            f"{tls.cert_file} and {tls.key_file} should be a PEM certificate and its unencrypted key"
        ) from None
    try:
        if tls.ca_file:
            context.load_verify_locations(tls.ca_file)
    except OSError:
        raise FabricwatchError(f"{tls.ca_file} holds no PEM certificate") from None
    return files


def _try_binding(host: str, port: int) -> None:
    """gRPC does not say why it could not, except on stderr."""
    family, _, _, _, address = socket.getaddrinfo(host or None, port, flags=socket.AI_PASSIVE)[0]
    with socket.socket(family) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind(address)


class OtlpReceiver:
    def __init__(self, settings: Otlp, tables: Tables, problem: Callable[[str], None]) -> None:
        try:
            import grpc
            from google.protobuf.message import DecodeError
            from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2
        except ImportError:
            raise missing_extra("the OTLP receiver", "otlp") from None
        self._grpc, self._messages, self._undecodable = grpc, metrics_service_pb2, DecodeError
        self._problem = problem
        self._lock = threading.Lock()  # for the fields below
        self._events: list[Event] = []
        self._problems: Counter[str] = Counter()
        self._heard: dict[str, float] = {}
        self._last_heard = time.time()
        self._arriving: dict[Any, float] = {}
        self._decoding = threading.Lock()  # one message is in memory as objects at a time

        files = _tls_files(settings.tls)
        host, port = split_address(settings.listen)
        shown = f"[{host}]" if ":" in host else host
        self._pool = ThreadPoolExecutor(WORKERS, "otlp")
        # Taken as a stream, an oversized message reaches the handler as a failed read, and can be counted.
        export: Any = grpc.stream_unary_rpc_method_handler(self._export)
        self._server = grpc.server(
            self._pool,
            [grpc.method_handlers_generic_handler(SERVICE, {"Export": export})],
            options=[
                ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
                ("grpc.so_reuseport", 0),  # or a second daemon would silently take half of the switches
                ("grpc.keepalive_time_ms", 60_000),
            ],
            maximum_concurrent_rpcs=1024,
        )
        try:
            _try_binding(host, port)
            address = f"{shown or '[::]'}:{port}"
            if files:
                credentials = grpc.ssl_server_credentials([files[:2]], files[2], files[2] is not None)
                port = self._server.add_secure_port(address, credentials)
            else:
                port = self._server.add_insecure_port(address)
        except (OSError, RuntimeError, UnicodeError) as error:
            raise FabricwatchError(f"cannot listen for OTLP on {settings.listen}: {reason(error)}") from None
        self.target = f"{shown}:{port}"
        try:
            self._reader = OtlpReader(tables, f"otlp://{self.target}")
        except FabricwatchError:
            self.close()
            raise
        self._server.start()

    def poll(self, now: float) -> list[Event]:
        """What has arrived since the last call. Raises FabricwatchError while no switch sends."""
        with self._lock:
            events, self._events = self._events, []
            problems, self._problems = self._problems, Counter()
            stalled = [call for call, since in self._arriving.items() if now - since > MESSAGE_DEADLINE]
        for call in stalled:
            call.cancel()
        for name in problems.elements():
            self._problem(name)
        if not events and now - self._last_heard > SILENT_AFTER:
            raise FabricwatchError(
                f"otlp {self.target}: no switch has sent a known metric for {SILENT_AFTER} s"
            )
        return events

    def last_heard(self) -> dict[str, float]:
        with self._lock:
            return dict(self._heard)

    def close(self) -> None:
        self._server.stop(0).wait(5)
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _export(self, messages: Iterator[bytes], call: Any) -> bytes:
        codes = self._grpc.StatusCode
        with self._lock:
            self._arriving[call] = time.time()
        try:
            data = next(messages, None)
        except self._grpc.RpcError:
            data = None
        finally:
            with self._lock:
                del self._arriving[call]
        try:
            if data is None:
                raise ValueError("the message is too large or was cut short")
            with self._decoding:
                export = self._decode(data, host_of(unquote(call.peer().partition(":")[2])))
        except (ValueError, self._undecodable) as error:
            self._count("bad_message")
            call.abort(codes.INVALID_ARGUMENT, str(error))
        if export is None:
            self._count("buffer_full")
            call.abort(codes.UNAVAILABLE, "the receiver is behind")  # senders retry on this code
        assert export is not None
        response = self._messages.ExportMetricsServiceResponse()
        if export.rejected:
            self._count("bad_message")
            response.partial_success.rejected_data_points = export.rejected
            response.partial_success.error_message = export.cause
        return response.SerializeToString()

    def _decode(self, data: bytes, sender: str) -> Export | None:
        # Checked first, so that a refused message leaves no trace and can be sent again.
        if len(self._events) >= MAX_BUFFERED:
            return None
        export = self._reader.read(self._messages.ExportMetricsServiceRequest.FromString(data), sender)
        with self._lock:
            self._events += export.events
            for switch in export.switches:
                self._heard.pop(switch, None)
                self._heard[switch] = self._last_heard = time.time()
                if len(self._heard) > MAX_SENDERS:
                    del self._heard[next(iter(self._heard))]
        return export

    def _count(self, name: str) -> None:
        with self._lock:
            self._problems[name] += 1
