"""One recording in the making: a scenario edits the plan, runs the job, and says what is true."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from random import Random

from fabricwatch.simulate import flight_recorder, inspector, job, telemetry
from fabricwatch.simulate.cluster import Cluster, Host, Rank
from fabricwatch.simulate.console import Console
from fabricwatch.simulate.job import NEVER, Plan, Timeline
from fabricwatch.simulate.nccl import SETUP_SECONDS, NcclLogs
from fabricwatch.simulate.options import Options
from fabricwatch.simulate.output import Output
from fabricwatch.simulate.telemetry import Fabric, Pressure

_FIRST_START = 1_772_323_200  # 1 March 2026
_FIRST_REPLAY = 12
_PLANNED_STEPS = 50_000


@dataclass(slots=True)
class Truth:
    """The right diagnosis. Alerts that follow from the counters alone are added by the label."""

    cause: str | list[str]
    why: str
    fault_at: float | None = None
    ranks: Collection[Rank] = ()
    hosts: Collection[Host] = ()
    devices: Collection[str] = ()
    switch_ports: Collection[str] = ()
    fire: set[str] = field(default_factory=set)
    quiet: set[str] = field(default_factory=set)
    step_share: float | None = None  # that a slowdown costs
    also: Collection["Truth"] = ()  # faults that have an incident of their own


class Scene:
    def __init__(self, options: Options, rng: Random) -> None:
        assert options.steps is not None
        self.options, self.rng, self.variant, self.steps = options, rng, options.variant, options.steps
        drawn = _FIRST_START + rng.randrange(20 * 86_400)
        self.start = drawn if options.start is None else options.start
        self.cluster = Cluster(options, rng)
        self.output = Output()
        self.nccl = NcclLogs(options, self.cluster, self.output)
        self.console = Console(options, self.cluster, self.output)
        self.fabric = Fabric()
        self.plan = Plan(self.steps, options.lookahead)
        self.timeline = Timeline([[] for _ in self.cluster.ranks], [self.start + SETUP_SECONDS])
        self.absent: set[int] = set()
        # The first step that is replayed from a CUDA graph.
        self.graphs_from = _FIRST_REPLAY if options.graphs and options.rough else NEVER
        self.until = self.start

        # The first step warms up, and now and then a rank waits for its data.
        step = options.step_seconds
        for rank in self.cluster.ranks:
            self.plan.delays[1, rank.index] = step * rng.uniform(1.5, 2)
        for number in range(2, self.steps):
            if rng.random() < 0.03:
                self.plan.delays[number, self.any_rank().index] = step * rng.uniform(0.1, 0.6)

    def any_rank(self) -> Rank:
        return self.rng.choice(self.cluster.ranks)

    @property
    def present(self) -> list[Rank]:
        return [rank for rank in self.cluster.ranks if rank.index not in self.absent]

    def lose_output(self, keep: Collection[int] = ()) -> None:
        """Chooses the ranks whose files were not collected."""
        others = [r for r in self.cluster.world.ranks if r not in keep]
        count = min(self.options.absent_ranks, len(others), self.options.ranks // 4)
        self.absent = set(self.rng.sample(others, count))

    def run(self) -> Timeline:
        self.timeline = job.run(self.cluster, self.options, self.plan, self.rng, self.timeline.marks[0])
        return self.timeline

    def record(self, *, finishes: bool = False) -> None:
        """Writes what the job prints while it runs."""
        options, timeline = self.options, self.timeline
        for rank in self.present:
            calls = timeline.calls[rank.index]
            self.nccl.start(rank, self.start)
            self.nccl.form_groups(rank, self.start)
            self.nccl.connect(rank, self.start)
            if options.coll_lines:
                self.nccl.collectives(rank, [call for call in calls if call.step < self.graphs_from])
            phase = self.start + self.rng.random() * options.step_seconds
            if options.has_inspector:
                inspector.write(self.output, options, rank, calls, phase, self.graphs_from)
        self.console.steps(timeline, self.steps if finishes else _PLANNED_STEPS)
        for step, ended in timeline.saved.items():
            self.console.save(step, timeline.marks[step], ended)

    def hang(self, dead: Collection[Rank] = ()) -> None:
        """Lets time pass over a stuck job. ``dead`` ranks have no watchdog left."""
        options, calls = self.options, self.timeline.calls
        silence = max(75, 6 * options.step_seconds) if options.silence is None else options.silence
        self.until = self.timeline.quiet_at + silence
        if not options.watchdog:
            return
        alive = [rank for rank in self.present if rank not in dead]
        timeouts = []
        for rank in alive:
            if stuck := next((call for call in calls[rank.index] if call.finished == NEVER), None):
                at = stuck.queued + options.timeout + self.rng.uniform(0.005, 0.1)
                self.console.timeout(rank, calls[rank.index], stuck, at)
                timeouts.append((at, rank.index))
        if options.dumps and timeouts:
            at, first = min(timeouts)
            for rank in alive:
                self.console.dump_signal(rank, calls[rank.index], at + 0.5, self.cluster.ranks[first])
                data = flight_recorder.dump(rank, calls[rank.index], options.timeout, options.dumps == "json")
                self.output.blobs[flight_recorder.path(rank)] = (at + 1, data)

    def harmless_pressure(self, nics: int) -> None:
        """Brief pauses and light marking that cost the job nothing."""
        marks, rng = self.timeline.marks, self.rng
        length = max(3 * self.options.scrape_seconds, 4 * self.options.step_seconds)
        for rank in rng.sample(self.cluster.ranks, min(nics, self.options.ranks)):
            start = rng.uniform(marks[0], (marks[0] + marks[-1]) / 2)
            pause, marked = rng.uniform(1e-4, 5e-3), rng.uniform(0.003, 0.006)
            self.fabric.pressures.append(
                Pressure(rank.index, start, start + length, marked, pause, 0, 900_000)
            )

    def finish(self) -> None:
        """Writes the counters, which run for as long as anything else does."""
        options = self.options
        self.until = max(self.until, self.output.end, self.timeline.quiet_at)
        if options.noisy_fabric and options.hosts > 1 and len(self.timeline.marks) > 1:
            self.harmless_pressure(2)
        if options.nics or options.switches:
            for rank in self.cluster.ranks:
                calls = self.timeline.calls[rank.index]
                telemetry.write(
                    self.output, options, self.fabric, rank, calls, (self.start, self.until), self.rng
                )
        if options.rough and options.switches:
            telemetry.write_uplinks(self.output, options, self.fabric, (self.start, self.until), self.rng)


@dataclass(frozen=True, slots=True)
class Size:
    """The jobs in which a variant can happen."""

    description: str
    fits: Callable[[Options], bool]


ANY_SIZE = Size("any size", lambda options: True)
TWO_HOSTS = Size("at least 2 hosts", lambda options: options.hosts >= 2)


@dataclass(frozen=True, slots=True)
class Scenario:
    summary: str
    build: Callable[[Scene], Truth]
    steps: int  # the fewest that show the fault
    variants: Mapping[str, Size] = field(default_factory=lambda: {"default": ANY_SIZE})
    needs: Callable[[Options], Options] = lambda options: options
    seconds: float = 0  # by default, short steps are repeated until the job lasts this long
    on_console: bool = True  # the console alone shows what the scenario is about
