"""``fabricwatch run``: the engine on the wall clock.

Only the main loop changes the engine, and it waits for no disk and no network.
"""

import contextlib
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from fabricwatch.alerting.pages import to_send
from fabricwatch.breakdown.metrics import Windows
from fabricwatch.config import Config
from fabricwatch.daemon import kernel, liveness, snapshot
from fabricwatch.daemon.endpoints import Endpoints
from fabricwatch.daemon.logs import skipped
from fabricwatch.daemon.placement import Placer
from fabricwatch.daemon.pod_pids import PodPids
from fabricwatch.daemon.problems import Problems, log, log_alerts
from fabricwatch.daemon.sources import Sources
from fabricwatch.daemon.workers import STUCK_AFTER, Batch, Shared
from fabricwatch.drivers.assembly import build_engine
from fabricwatch.engine import Engine
from fabricwatch.errors import FabricwatchError
from fabricwatch.events import Alert, Event, short_host
from fabricwatch.parsing.tables import Tables
from fabricwatch.serving.access import Access
from fabricwatch.serving.server import Server
from fabricwatch.sinks.alertmanager import AlertmanagerSender
from fabricwatch.sinks.jsonl import EventFile

MANY_JOBS = 64
CLOCK_JUMP = 2
SUSPENDED = 3  # seconds between two ticks


class Service:
    def __init__(self, config: Config) -> None:
        run, tables = config.run, Tables(config.parser_dirs)
        self.host = short_host(run.host or socket.gethostname())
        self.problems, self.lock = Problems(), threading.Lock()
        self._shared = Shared(queue.SimpleQueue(), threading.Event(), self.problems, PodPids())
        self._tick_every, self._save_every = run.evaluation_interval, run.save_interval
        self._notes = list(kernel.blind_spots(run))
        self._processes, self._placer = (
            liveness.Processes(config.stall, self._shared.pods, run.sysfs_root),
            Placer(run),
        )
        self._server = Server(run.listen, Endpoints(self).routes, self.problems.bug, Access(run))
        self._store = self._open_store(config)
        saved = snapshot.Snapshot(snapshot.VERSION)
        if self._store:
            saved = self._store.load(lambda state: Engine(config, tables, state).report())
        self.engine = build_engine(config, tables, saved.state)
        self.windows = Windows(self.engine.state)
        self._events = EventFile(run.events, self.problems.problem) if run.events else None
        self._sender = AlertmanagerSender(run.alertmanager, problem=self.problems.problem)
        own = [path for path in (run.events, self._store and self._store.folder) if path]
        self.sources = Sources(config, self.host, tables, saved, own, self._shared)
        self._ticked = self._evaluated = self._saved = time.monotonic()
        self.evaluated_at = time.time()
        self._clock_offset = self.evaluated_at - self._ticked
        self._unsaved, self._jobs_kept = False, 0

    def _open_store(self, config: Config) -> snapshot.Store | None:
        try:
            folder = config.run.state_dir or snapshot.default_folder(config.run, self.host)
            return snapshot.Store(folder, self.problems.problem)
        except FabricwatchError as error:
            if config.run.state_dir:
                raise
            self._notes.append(f"nothing is kept across restarts: {error}")
            return None

    @property
    def stuck(self) -> bool:
        return time.monotonic() - self._evaluated > STUCK_AFTER

    def blind_spots(self) -> Iterator[str]:
        yield from self._notes
        yield from self._processes.blind_spots()
        yield from self.sources.blind_spots()
        yield from (f"Alertmanager {peer}: {why}" for peer, why in self._sender.failing().items())
        yield from filter(None, (part.trouble for part in (self._store, self._events) if part))
        yield from filter(None, [self._store and self._store.damage])

    def run(self, stopping: Callable[[], bool]) -> None:
        engine, now = self.engine, time.time()
        if now < engine.state.now - CLOCK_JUMP:
            self._shift(now - engine.state.now)  # set back while the daemon was down
        engine.sight.watching_since = engine.sight.blind_until = now
        if self._store and self._store.damage:
            self.problems.tell([self._store.damage])
        self.sources.start()
        self._server.start()
        log.info("serving /metrics, /healthz and /api/v1/status on %s", self._server.url)
        try:
            while not stopping():
                self._turn()
        finally:
            self._close()

    def _turn(self) -> None:
        due = self._ticked + self._tick_every
        with contextlib.suppress(queue.Empty):
            batch = self._shared.inbox.get(timeout=max(0, due - time.monotonic()))
            with self._guarded():
                self._take(batch)
            batch.taken.set()
        if time.monotonic() >= due:
            with self._guarded():
                self._tick()
            self.problems.tell(self.blind_spots())
            if time.monotonic() >= self._saved + self._save_every:
                self._save()

    def _close(self) -> None:
        self._shared.stop.set()
        if self._store:
            self._store.wait(1)
            self._save()
        self._sender.close(2)
        if self._events:
            self._events.close(1)
            if self._events.lost:
                log.warning("%d events did not reach %s", self._events.lost, self.engine.config.run.events)
        if self._store:
            self._store.wait(3)
        self.sources.join(0.5)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """One batch that trips a bug must not end the watch."""
        with self.lock:
            try:
                yield
            except Exception:
                self.problems.bug()

    def _shift(self, delta: float) -> None:
        self.engine.shift(delta)
        liveness.shift(self.engine.state.jobs.values(), delta)

    def _follow_clock(self) -> float:
        before, now, after = time.monotonic(), time.time(), time.monotonic()
        # Being descheduled between the readings is no jump.
        if after - before < CLOCK_JUMP / 4:
            if abs(jump := now - after - self._clock_offset) > CLOCK_JUMP:
                log.warning("the clock jumped by %+.0f s", jump)
                self._shift(jump)
            self._clock_offset = now - after
        return after + self._clock_offset

    def _take(self, batch: Batch) -> None:
        self._follow_clock()
        events = batch.events(batch.read_at + self._clock_offset)
        self._unsaved = True
        try:
            self.engine.feed(events)
        except Exception:
            # The rest of the batch is dropped, so its ranks' counts no longer compare.
            self.engine.feed(
                skipped(source, 0, self.evaluated_at) for source in {event.source for event in events}
            )
            raise
        for worker in self.sources.logs:
            while worker.old:
                self.engine.date(*worker.old.popitem())
        self._emit(events)
        self.windows.add(events)

    def _tick(self) -> None:
        engine, now = self.engine, self._follow_clock()
        waited, self._ticked = time.monotonic() - self._ticked, time.monotonic()
        if waited > SUSPENDED:
            engine.sight.blind_until = now
        jobs, names = engine.watched_jobs(), {self.host, self._placer.own_name}
        processes = [*self._processes.changes(jobs, names, now), *self._placer.changes(jobs, now)]
        engine.feed(processes)
        self.sources.update(engine.sight, engine.watched_jobs(), now)
        changes = engine.tick(now)
        self._emit([*processes, *changes])
        if alerts := [event for event in changes if isinstance(event, Alert)]:
            log_alerts(alerts)
            self._saved = min(self._saved, self._ticked - self._save_every + 1)
        if engine.config.run.alertmanager:
            self._sender.publish(to_send(engine.state.alerts, now))
        self._evaluated, self.evaluated_at = self._ticked, now
        self.windows.tick(now)
        # A folder of old logs brings thousands of jobs between two saves.
        if len(engine.state.jobs) > self._jobs_kept + MANY_JOBS:
            self._tidy()

    def _tidy(self) -> None:
        self.engine.tidy()
        self._jobs_kept = len(self.engine.state.jobs)

    def _emit(self, events: Sequence[Event]) -> None:
        self._unsaved |= bool(events)
        if self._events:
            self._events.write(events)

    def _save(self) -> None:
        self._saved, store = time.monotonic(), self._store
        with self._guarded():
            self._tidy()
            if store and store.busy:
                self.problems.problem("state_not_saved")
            elif store and (self._unsaved or store.failure):
                store.save(snapshot.encode(self.sources.positions(), self.engine.state))
                self._unsaved = False
