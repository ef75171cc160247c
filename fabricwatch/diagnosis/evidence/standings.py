"""Puts positions into words: how a rank lags, where each one stood, and whom that points at."""

from collections.abc import Iterator
from statistics import median_high

from fabricwatch.diagnosis.evidence.positions import Lockstep, Position
from fabricwatch.diagnosis.evidence.quotes import quote
from fabricwatch.diagnosis.evidence.roster import Key, Who, lead, suspects
from fabricwatch.diagnosis.evidence.waits import Lag, WaitGraph
from fabricwatch.verdict import Evidence, Lead, Standing, Suspects

MAX_STANDINGS = 12
FAR_BEHIND = 3  # calls; ranks that wait for one another are often a call or two apart


def named(whom: list[Who]) -> str:
    """Names some ranks as the subject of a sentence."""
    return str(whom[0]) if len(whom) == 1 else str(suspects(whom)) or f"{len(whom)} processes"


def verb(whom: list[Who], one: str, several: str) -> str:
    return one if len(whom) == 1 else several


def _has_not_started(position: Position) -> bool:
    """Says whether a rank has queued a call, and its GPU is known to be in none of that group."""
    return position.started is not None and position.finished == position.started < (position.queued or 0)


def describe_lag(lag: Lag) -> str:
    """Says how a rank holds its peers up, as the rest of a sentence about it."""
    lockstep, position, peer = lag
    if peer is None:
        return (
            f"holds its peers up: {position.place}"
            if position.place
            else "does not answer RAS, and its peers do"
        )
    if position.place:
        return f"is at {position.place}, while its peers wait in a collective"
    if not lockstep.unit:
        return f"never made the call that its peer in {lockstep.name} is waiting in"
    if _has_not_started(position):
        call = f"{lockstep.unit} {position.at:,} of {lockstep.name}"
        return f"has queued {call}, but its GPU never started it, and its peers are waiting"
    if position.waiting:
        return f"is still on collective {position.at:,} of {lockstep.name}, which its peers have finished"
    if not position.is_counted:
        return f"has no call open in {lockstep.name}, while its peers wait in collective {peer.at:,}"
    missed = f"{lockstep.unit} {(position.queued or 0) + 1:,} of {lockstep.name}"
    return f"never called {missed}: it has queued {position.queued:,}, and its peers {peer.queued:,}"


def quote_lag(lag: Lag) -> list[Evidence]:
    """Quotes the rank's position, and that of a peer which got further."""
    evidence = []
    for position in filter(None, (lag.position, lag.peer)):
        unit = lag.lockstep.unit if position.queued is not None and position.is_counted else None
        count = f": {position.queued:,} {unit}s queued" if unit else ""
        if position.shown_by:
            evidence.append(quote(position.shown_by, f"{position.who}{count}"))
    return evidence


def _where(lockstep: Lockstep, position: Position) -> str | None:
    if position.health != "answers":
        return position.place or "no answer to RAS"
    if position.place or lockstep.unit != "collective" or position.at is None:
        return position.place
    if not position.is_counted:
        return f"has no call open in {lockstep.name}"
    call = position.calls.get(position.at)
    what = f"collective {position.at:,}{f' ({call.what})' if call else ''} of {lockstep.name}"
    if position.finished is None or _has_not_started(position):
        return f"has queued {what}"
    return f"has finished {what}" if position.queued == position.finished else f"is in {what}"


def standings(locksteps: list[Lockstep]) -> list[Standing]:
    """Groups the ranks by where they stood. Groups whose members differ come first, then the larger ones."""
    tables = []
    for lockstep in locksteps:
        table: dict[str, list[Who]] = {}
        for position in lockstep.positions:
            if where := _where(lockstep, position):
                table.setdefault(where, []).append(position.who)
        if table:
            tables.append((len(table) == 1, -len(lockstep.positions), lockstep.name, table))
    tables.sort(key=lambda entry: entry[:2])
    found: list[Standing] = []
    told: set[tuple[str, Key]] = set()
    for is_level, _, name, table in tables:
        # Several sources can show one group, and a level group adds nothing once its ranks have a place.
        keys = {who.key for whom in table.values() for who in whom}
        if len(found) >= MAX_STANDINGS or all(("" if is_level else name, key) in told for key in keys):
            continue
        told |= {(scope, key) for key in keys for scope in ("", name)}
        for where, whom in sorted(table.items(), key=lambda item: len(item[1])):
            place: Suspects = suspects(whom)
            found.append(Standing(place.ranks, place.hosts, where))
    return found[:MAX_STANDINGS]


def leads(locksteps: list[Lockstep], graph: WaitGraph) -> Iterator[Lead]:
    """Yields the ranks that positions point at without proof, the most telling first."""
    for lockstep in locksteps:
        yield from _far_behind(lockstep)
    doubtful = [lag.who for lag in graph.doubtful.values()]
    for lag in list(graph.alone_ahead.values())[:1] if len(graph.alone_ahead) == 1 else ():
        yield lead([lag.who], f"{lag.who} made a call in {lag.lockstep.name} that none of its peers made")
    if doubtful:
        why = "may be waiting for ranks that are not in view"
        yield lead(doubtful, f"{named(doubtful)} {verb(doubtful, 'is', 'are')} behind, but {why}")
    for lockstep in [lockstep for lockstep in locksteps if lockstep.absent][:1]:
        absent = [Who(rank) for rank in lockstep.absent]
        if len(absent) <= len(lockstep.positions):
            yield lead(
                absent, f"{named(absent)} left no dump, and a rank that never made the call may write none"
            )


def _far_behind(lockstep: Lockstep) -> Iterator[Lead]:
    """Yields a lead to the ranks that stand far behind their peers.

    A rank that timed out long before its peers' place has a fault of its own, such as a stuck GPU.
    """
    placed = [
        (p.at, p.who) for p in lockstep.positions if p.waiting and p.at and lockstep.unit == "collective"
    ]
    if not placed:
        return
    usual, least = median_high(at for at, _ in placed), min(at for at, _ in placed)
    if usual >= least + FAR_BEHIND:
        whom = [who for at, who in placed if at == least]
        place = f"{verb(whom, 'is', 'are')} at collective {least:,} of {lockstep.name}"
        yield lead(
            whom, f"{named(whom)} {place}, and {verb(whom, 'its', 'their')} peers are past {usual - 1:,}"
        )
