"""How a job divides its work, as far as the communicators with timings show it."""

from functools import cached_property

from fabricwatch.diagnosis.evidence.timings import Samples, Timings, host_in
from fabricwatch.state.latency import OF_GRADIENTS


class Layout:
    """Replicas do the same work on different data. Partners share a node, and split one replica's work."""

    def __init__(self, timings: Timings) -> None:
        self._timings = timings
        self._comms = {load.replicas for load in timings.loads.values()}

    @cached_property
    def among_replicas(self) -> list[Samples]:
        """The series in which replicas are compared."""
        return [series for series in self._timings.series if series.comm in self._comms and series.lateness]

    @cached_property
    def _teams(self) -> dict[str, set[str]]:
        teams: dict[str, set[str]] = {}
        for team in self._timings.teams:
            teams.setdefault(team.comm, set()).update(team.processes)
        return teams

    @cached_property
    def replicas(self) -> dict[str, set[str]]:
        """Each process's replicas, with itself."""
        loads = self._timings.loads.items()
        return {name: self._teams[load.replicas] for name, load in loads if load.replicas in self._teams}

    @cached_property
    def partners(self) -> dict[str, set[str]]:
        """Each process's partners, with itself."""
        partners = {name: {name} for name in self.replicas}
        for team in self._teams.values():
            known = team & partners.keys()
            if len({host_in(name) for name in team}) == 1 and not any(
                team <= self.replicas[name] or team >= self.replicas[name] for name in known
            ):
                for name in known:
                    partners[name] |= known
        return partners

    @cached_property
    def _stages(self) -> dict[str | None, set[str | None]]:
        """For each group of replicas, those that work on the same layers."""
        loads, stages = self._timings.loads, dict[str | None, set[str | None]]()
        for name, partners in self.partners.items():
            stages.setdefault(loads[name].replicas, set()).update(loads[each].replicas for each in partners)
        return stages

    def is_one_stage(self, names: set[str]) -> bool:
        groups = {self._timings.loads[name].replicas for name in names}
        return any(groups <= stage for stage in self._stages.values())

    @cached_property
    def hides_waits(self) -> bool:
        """Whether it is a pipeline whose Sends and Recvs are not timed, so that waiting in them looks like work."""
        return not self._timings.pipelined and not self.is_one_stage(set(self.replicas))

    @cached_property
    def has_experts(self) -> bool:
        """Whether replicas have groups among themselves. Their work then differs with where the tokens go."""
        sizes = {team.comm: team.nranks for team in self._timings.teams}
        recurring = {team.comm for team in self._timings.teams if team.recurs}
        loads = self._timings.loads
        return self._timings.all_to_all or any(
            comm in recurring
            and len(team) > 1
            and team <= self.replicas.get(name := min(team), set())
            and sizes[comm] < sizes[loads[name].replicas or ""]
            for comm, team in self._teams.items()
        )

    @cached_property
    def same_experts(self) -> dict[str, set[str]]:
        """In a job with experts, the processes on other hosts with which each reduces its experts' gradients."""
        if not self.has_experts:
            return {}
        # Of a rank's groups, it is the one that moves most. The fleet knows who is in them, but not their calls.
        sizes = {
            s.comm: s.bytes
            for s in sorted(self._timings.series, key=lambda series: series.bytes)
            if s.op in OF_GRADIENTS
        }
        found: dict[str, set[str]] = {}
        for team in sorted(self._timings.teams, key=lambda team: (sizes.get(team.comm, 0), -team.nranks)):
            members = self._teams[team.comm]
            is_local = len(members) == team.nranks and len(set(map(host_in, members))) == 1
            if team.recurs and not is_local and team.comm not in self._comms:
                nested = [name for name in members if members < self.replicas.get(name, set())]
                found |= {
                    name: {other for other in nested if host_in(other) != host_in(name)} for name in nested
                }
        return found
