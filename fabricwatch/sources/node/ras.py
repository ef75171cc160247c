"""Asks a job's NCCL RAS port for its status report."""

import re
import socket
import time

import msgspec

from fabricwatch.config import split_address
from fabricwatch.errors import FabricwatchError, reason
from fabricwatch.events import GroupStatus
from fabricwatch.parsing.job.ras import RasText, parse_ras_json

DEADLINE = 20.0  # RAS may wait 10 s for lost processes before it ends a report
MAX_REPLY_BYTES = 256 * 2**20  # JSON takes about 600 bytes for each rank of each communicator

# All local ranks share the port. One that is frozen accepts and stays mute; the next try may reach another.
_TRIES = 3
_SHARE_PER_TRY = 0.1  # of the deadline
_MAX_ANSWER_BYTES = 1024


class RasClient:
    """Polls one address. A query touches every process of the job, so one client for each job is enough."""

    def __init__(self, address: str, *, deadline: float = DEADLINE, max_bytes: int = MAX_REPLY_BYTES) -> None:
        try:
            host, port = split_address(address)
        except ValueError as error:
            raise FabricwatchError(f"RAS address {address!r} {error}") from None
        host = host or "localhost"
        self.target = f"ras://[{host}]:{port}" if ":" in host else f"ras://{host}:{port}"
        self._address = (host, port)
        self._deadline = deadline
        self._max_bytes = max_bytes
        self._reports = 0

    def poll(self, now: float) -> list[GroupStatus] | None:
        """One report's events, or None if nothing listens. Blocks for up to the deadline.

        Their ``line`` is the number of the report. NCCL before 2.28.7 answers in text, which has counts
        only where they differ, so an empty list still means that the job is there.
        """
        try:
            is_json, reply = self._ask(time.monotonic() + self._deadline)
            events = self._from_json(reply) if is_json else self._from_text(reply)
        except ConnectionRefusedError:
            return None
        except TimeoutError:
            raise FabricwatchError(f"{self.target}: timed out waiting for a report") from None
        except (OSError, ValueError) as error:
            raise FabricwatchError(f"{self.target}: {reason(error)}") from None
        self._reports += 1
        for event in events:
            event.time, event.line = now, self._reports
        return events

    def _ask(self, end: float) -> tuple[bool, bytearray]:
        for _ in range(_TRIES):
            answer_by = min(end, time.monotonic() + self._deadline * _SHARE_PER_TRY)
            with self._connect(answer_by) as connection:
                try:
                    is_json = _choose_format(connection, answer_by)
                except TimeoutError:
                    continue
                # No half-close after this: the server drops a client at the end of its input.
                connection.sendall(b"STATUS\n" if is_json else b"VERBOSE STATUS\n")
                return is_json, self._read_report(connection, end)
        raise TimeoutError

    def _connect(self, end: float) -> socket.socket:
        try:
            return socket.create_connection(self._address, _left(end), all_errors=True)
        except ExceptionGroup as group:
            # Where IPv6 is off, "localhost" fails in two ways, and the refusal is the one that tells.
            timeouts = [e for e in group.exceptions if isinstance(e, TimeoutError)]
            refusals = [e for e in group.exceptions if isinstance(e, ConnectionRefusedError)]
            raise (timeouts or refusals or group.exceptions)[0] from None

    def _read_report(self, connection: socket.socket, end: float) -> bytearray:
        reply = bytearray()
        while chunk := _receive(connection, end):
            reply += chunk
            if len(reply) > self._max_bytes:
                raise ValueError(f"the report is longer than {self._max_bytes} bytes")
        return reply

    def _from_json(self, reply: bytearray) -> list[GroupStatus]:
        try:
            document = msgspec.json.decode(reply)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise ValueError("the report is cut short or is not JSON") from None
        events = parse_ras_json(document, self.target, 0, None)
        if events is None:
            raise ValueError("the reply is not a RAS report")
        return events

    def _from_text(self, reply: bytearray) -> list[GroupStatus]:
        text = reply.decode(errors="replace")
        if not text.startswith("NCCL version ") or "\nWarnings\n" not in text:
            raise ValueError("the report is cut short or is not a RAS report")
        parser = RasText(self.target)
        lines = enumerate(re.finditer(".+", text), 1)
        events = (event for number, line in lines for event in parser.parse(line[0], number) or ())
        return [event for event in events if isinstance(event, GroupStatus)]


def _choose_format(connection: socket.socket, end: float) -> bool:
    """Whether the server agreed to JSON. Its protocol number does not tell."""
    connection.sendall(b"SET FORMAT json\n")
    answer = b""
    while b"\n" not in answer and len(answer) <= _MAX_ANSWER_BYTES:
        if not (chunk := _receive(connection, end)):
            raise ValueError("the connection closed without an answer")
        answer += chunk
    if answer.strip() == b"OK":
        return True
    if answer.startswith(b"ERROR:"):
        return False
    raise ValueError(f"not a RAS server: it answered {answer[:40]!r}")


def _receive(connection: socket.socket, end: float) -> bytes:
    connection.settimeout(_left(end))
    return connection.recv(65536)


def _left(end: float) -> float:
    if (left := end - time.monotonic()) <= 0:
        raise TimeoutError
    return left
