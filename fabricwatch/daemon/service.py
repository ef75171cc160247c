"""``fabricwatch run``: the engine on the wall clock."""

import contextlib
import logging
import os
import queue
import socket
import threading
import time
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from prometheus_client import PROCESS_COLLECTOR
from prometheus_client.exposition import choose_encoder

from fabricwatch import __version__
from fabricwatch.config import Config
from fabricwatch.daemon import liveness
from fabricwatch.daemon.logs import Logs
from fabricwatch.daemon.server import Response, Server, text
from fabricwatch.daemon.snapshot import VERSION, Snapshot, Store
from fabricwatch.daemon.workers import STUCK_AFTER, Batch, Inbox, Lines, LogWorker, Poller, RasWorker, Worker
from fabricwatch.engine import Engine
from fabricwatch.errors import FabricwatchError, plain
from fabricwatch.events import Alert, Event, short_host
from fabricwatch.parsing.parser import Tally
from fabricwatch.parsing.tables import Tables
from fabricwatch.sinks.alertmanager import AlertmanagerSender
from fabricwatch.sinks.jsonl import EventFile
from fabricwatch.sinks.metrics import Exposition, add_engine
from fabricwatch.sources.scrape import Scraper
from fabricwatch.sources.sysfs import NicReader
from fabricwatch.sources.tail import Tailer
from fabricwatch.sources.waker import Waker

TICK = 0.5
SAVE_EVERY = 10
CLOCK_JUMP = 2

log = logging.getLogger("fabricwatch")


def _default_store(config: Config, host: str) -> Path:
    """One for each set of inputs, since home folders are often shared between nodes."""
    run = config.run
    inputs = repr(
        ([os.path.abspath(glob) for glob in run.logs], run.sysfs_root, run.scrape, run.ras, run.listen)
    )
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(home, "fabricwatch", f"{host}-{zlib.crc32(inputs.encode(errors='replace')):08x}")


class Service:
    def __init__(self, config: Config) -> None:
        run, tables = config.run, Tables(config.parser_dirs)
        if run.sysfs_root != Path("/sys") and not run.sysfs_root.is_dir():
            raise FabricwatchError(f"--sysfs-root: {run.sysfs_root} is not a folder")
        self.stop = threading.Event()
        self._host = short_host(run.host or socket.gethostname())
        self._tally, self._lock = Tally(), threading.Lock()
        self._inbox: Inbox = queue.Queue(4)
        self._notes: list[str] = []
        routes = {"/metrics": self._metrics, "/healthz": self._health, "/api/v1/status": self._status}
        self._server = Server(run.listen, routes)
        self._store = self._open_store(config)
        snapshot = self._store.load() if self._store else Snapshot(VERSION)
        self._positions = snapshot.positions
        self._engine = Engine(config, tables, snapshot.state)
        self._logs = Logs(config, tables, self._tally)
        self._events = EventFile(run.events, self._tally.problem) if run.events else None
        self._sender = AlertmanagerSender(run.alertmanager, problem=self._tally.problem)
        self._nics = NicReader(run.sysfs_root, self._host, tables.counters, run.exclude_devices)
        self._globs = run.logs
        own = [path for path in (run.events, self._store and self._store.folder) if path]
        tailer = Tailer(run.logs, self._positions, exclude=own, problem=self._tally.problem)
        self._reader = LogWorker(tailer, self._inbox, self.stop) if run.logs else None
        self._scrapers = [Scraper(url, tables.counters, self._host) for url in run.scrape]
        polls = [("sysfs", "", self._nics.poll), *(("scrape", s.target, s.poll) for s in self._scrapers)]
        self._workers: list[Worker] = [
            Poller(*poll, run.counter_interval, self._inbox, self.stop) for poll in polls
        ]
        self._workers += [RasWorker(run.ras, self._inbox, self.stop)] if run.ras else []
        self._workers += [self._reader] if self._reader else []
        self._ticked, self._ticked_at = time.monotonic(), time.time()
        self._saved, self._unsaved = self._ticked, False
        self._told: set[str] = set()

    def _open_store(self, config: Config) -> Store | None:
        try:
            return Store(config.run.state_dir or _default_store(config, self._host))
        except FabricwatchError as error:
            if config.run.state_dir:
                raise
            self._notes.append(f"nothing is kept across restarts: {error}")
            return None

    def run(self) -> None:
        self._engine.watching_since = self._engine.blind_until = time.time()
        waker = Waker(self._globs, self._reader.tailer.rescan) if self._reader else None
        for worker in self._workers:
            worker.start()
        self._server.start()
        log.info("serving /metrics, /healthz and /api/v1/status on http://%s", self._server.address)
        try:
            while not self.stop.is_set():
                with contextlib.suppress(queue.Empty):
                    batch = self._inbox.get(timeout=max(0.01, self._ticked + TICK - time.monotonic()))
                    with self._guarded():
                        self._take(batch)
                if time.monotonic() >= self._ticked + TICK:
                    with self._guarded():
                        self._tick()
                    if time.monotonic() >= self._saved + SAVE_EVERY:
                        self._save()
        finally:
            self.stop.set()
            self._save()
            if waker:
                waker.close()
            if self._events:
                self._events.close(1)
            self._sender.close(2)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """One batch that trips a bug must not end the watch."""
        with self._lock:
            try:
                yield
            except Exception:
                self._tally.problem("internal_error")
                if self._tally.problems["internal_error"] <= 10:
                    log.exception("internal error; please report it")

    def _follow_clock(self) -> float:
        now, since_tick = time.time(), time.monotonic() - self._ticked
        if abs(jump := now - self._ticked_at - since_tick) > CLOCK_JUMP:
            self._engine.shift(jump)
            self._ticked_at += jump
        return now

    def _take(self, batch: Batch) -> None:
        self._follow_clock()
        old: dict[str, float] = {}
        if isinstance(batch, Lines):
            self._positions = batch.positions
            events, old = self._logs.events(batch)
        else:
            events = batch
        self._engine.feed(events)
        for source, written in old.items():
            self._engine.date(source, written)
        self._emit(events)

    def _tick(self) -> None:
        engine, now = self._engine, self._follow_clock()
        if now < engine.state.now - CLOCK_JUMP:
            engine.shift(now - engine.state.now)  # set back while the daemon was down
        suspended = time.monotonic() - self._ticked > 3
        self._ticked, self._ticked_at = time.monotonic(), now
        reader = self._reader
        stuck = reader and (reader.polled is None or self._ticked - reader.polled > 3 or reader.tailer.behind)
        if suspended or stuck:
            engine.blind_until = now
        processes = list(liveness.changes(engine.state.jobs.values(), self._host, now))
        engine.feed(processes)
        changes = engine.tick(now)
        self._emit([*processes, *changes])
        for alert in changes:
            if isinstance(alert, Alert):
                state = alert.severity if alert.state == "firing" else alert.state
                log.warning("%s %s: %s", state, alert.name, plain(alert.summary))
                self._saved = min(self._saved, self._ticked - SAVE_EVERY + 1)
        self._sender.publish([a for a in engine.state.alerts.listed() if (a.resolved_at or now) > now - 900])
        troubles = set(self._troubles())
        for trouble in sorted(troubles - self._told):
            log.warning("%s", plain(trouble))
        self._told = troubles

    def _emit(self, events: Sequence[Event]) -> None:
        self._unsaved |= bool(events)
        if self._events:
            self._events.write(events)

    def _save(self) -> None:
        self._saved, data = time.monotonic(), b""
        with self._guarded():
            self._engine.tidy()
            if self._store and self._unsaved:
                data = msgspec.json.encode(Snapshot(VERSION, self._positions, self._engine.state))
        if self._store and data:
            self._unsaved = not self._store.save(data)
            if self._unsaved:
                self._tally.problem("state_not_saved")

    def _troubles(self) -> Iterator[str]:
        yield from self._notes
        for worker in self._workers:
            if not worker.is_alive() or worker.trouble:
                yield (
                    f"{worker.name} has stopped"
                    if not worker.is_alive()
                    else worker.error or f"{worker.name} hangs"
                )
        if self._reader and self._reader.polled:
            tailer = self._reader.tailer
            yield from (f"cannot read {path}: {why}" for path, why in list(tailer.unreadable.items())[:10])
            if not tailer.files:
                yield f"no file matches {', '.join(self._globs)} yet"
        elif not self._reader:
            yield "no job logs are followed: give --logs"
        yield from self._nics.blind_spots
        yield from (f"Alertmanager {peer}: {why}" for peer, why in self._sender.failing().items())
        yield from filter(None, (part.trouble for part in (self._store, self._events) if part))

    @contextlib.contextmanager
    def _engine_if_free(self) -> Iterator[Engine | None]:
        free = self._lock.acquire(timeout=5)
        try:
            yield self._engine if free else None
        finally:
            if free:
                self._lock.release()

    def _health(self, _: str) -> Response:
        if time.monotonic() - self._ticked > STUCK_AFTER:
            return text(503, "the main loop is stuck")
        dead = [worker.name for worker in self._workers if not worker.is_alive()]
        return text(503, f"stopped: {', '.join(dead)}") if dead else text(200, "ok")

    def _status(self, _: str) -> Response:
        with self._engine_if_free() as engine:
            if not engine:
                return text(503, "the main loop is busy")
            nothing = (
                [] if engine.state.seen else ["nothing recognised yet, so nothing is known about any job"]
            )
            body = msgspec.json.encode(engine.report([*nothing, *self._troubles()]))
        return Response(200, "application/json", body)

    def _metrics(self, accept: str) -> Response:
        out = Exposition()
        with self._engine_if_free() as engine:
            if engine and not add_engine(out, engine):
                self._tally.problem("series_dropped")
        out.add("build_info", 1, {"version": __version__, "host": self._host})
        out.add("last_evaluation_timestamp_seconds", self._ticked_at)
        out.add("lines", self._tally.lines)
        problems = {"bad_line": 0, **self._tally.problems}
        problems["bad_line"] += sum(scraper.bad_lines for scraper in self._scrapers)
        for reason, count in problems.items():
            out.add("problems", count, {"reason": reason})
        for worker in self._workers:
            if worker.kind != "sysfs" or self._nics.ports:
                unreadable = isinstance(worker, LogWorker) and worker.tailer.unreadable
                up = worker.is_alive() and not worker.trouble and not unreadable
                out.add("source_up", up, {"source": worker.kind, "target": worker.target})
        out.include(PROCESS_COLLECTOR.collect())
        encode, content_type = choose_encoder(accept)
        return Response(200, content_type, encode(out))
