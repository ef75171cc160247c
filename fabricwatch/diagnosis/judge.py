"""The judge: chooses among the hypotheses about a job that has stopped.

A fault sets off others. Its peers time out, lose their connections and are killed, and each of those looks like
a fault too. No detector can tell from its own evidence which was first, so each proposes all that it finds, and
these rules decide:

1. Hypotheses about one place merge. A rank's own error explains why it is behind, even if it was printed after
   its peers' timeouts, and a rank's death explains why its peers got no answer. A node's failure explains
   the GPU errors and crashes on it.
2. An error that comes later, on a rank that was waiting or was being shut down, is a consequence.
3. A message that jobs survive never outranks a position, a mismatch, a dead port or a fatal error.
4. Of the rest, the earliest wins. Where nothing orders them, ``Ground`` does.
5. Faults that began together, in different places, and that cannot cause each other are an incident each.

So a bystander's later line never changes the culprit. What loses, and may still matter, becomes a lead.
"""

from collections.abc import Iterable
from functools import cached_property

from msgspec.structs import replace

from fabricwatch.diagnosis.evidence.case import Case
from fabricwatch.diagnosis.evidence.errors import Error
from fabricwatch.diagnosis.evidence.moments import Moment, earlier_by_time, first_of, precedes
from fabricwatch.diagnosis.evidence.roster import Key, Who
from fabricwatch.diagnosis.hypothesis import Ground, Hypothesis
from fabricwatch.verdict import Lead

MAX_CONTENDERS = 64
MAX_INCIDENTS = 4
MAX_LEADS = 6
START_UP_SPREAD = 120  # seconds over which ranks can meet the same error, before they run in step
_CONFIDENCES = ("proved", "likely", "unproven")
_OF_ONE_RANK = (Ground.SETUP_ERROR, Ground.FATAL_ERROR, Ground.SURVIVABLE)
# These stop ranks at arbitrary calls, so who is behind then proves nothing.
_SCATTERING = (Ground.DEAD_PORT, Ground.STORM, Ground.ENDPOINT, Ground.MISMATCH, Ground.NETWORK_ERROR)


def judge(case: Case, proposed: Iterable[Hypothesis]) -> list[Hypothesis]:
    """Returns the hypotheses that stand, the main one first."""
    aftermath, standing, consequences = _Aftermath(case), list[Hypothesis](), list[Hypothesis]()
    for hypothesis in sorted(proposed, key=_standing):
        (consequences if aftermath.holds(hypothesis) else standing).append(hypothesis)
    merged = _merge(case, _join_alike(case, standing))
    contenders = _without_survivable(merged)
    winner = _earliest(contenders)
    winners = [winner]
    for other in contenders:
        if len(winners) < MAX_INCIDENTS and all(_are_independent(other, won) for won in winners):
            winners.append(other)
    losers = [h for h in (*merged, *_join_alike(case, consequences)) if all(h is not won for won in winners)]
    return [replace(winner, leads=_leads(winner, losers)), *winners[1:]]


def _standing(hypothesis: Hypothesis) -> tuple[int, bool, bool, int]:
    """Orders hypotheses that no time orders. An error that says what went wrong beats an exit status."""
    row = hypothesis.errors[0].signature if hypothesis.errors else None
    is_hardware, is_status = bool(row and row.hardware), bool(row and row.exit_status)
    return hypothesis.ground, not is_hardware, is_status, _CONFIDENCES.index(hypothesis.confidence)


# ---- Rule 2


class _Aftermath:
    """Tells the errors that follow from the job's stop from those that may have caused it."""

    def __init__(self, case: Case) -> None:
        self._case = case
        self._first_timeout = first_of(line.at for line in case.giving_up)
        self._hearsay = [
            e for e in case.errors if e.signature.secondhand or e.signature.role in ("unreachable", "network")
        ]
        self._first_hearsay = first_of(error.at for error in self._hearsay)

    @cached_property
    def _lost_a_peer(self) -> dict[Key, Moment]:
        """When each rank first said that a peer had gone."""
        return {error.who.key: error.at for error in reversed(self._hearsay) if error.who.is_one_process}

    def holds(self, hypothesis: Hypothesis) -> bool:
        if hypothesis.ground not in _OF_ONE_RANK or not hypothesis.errors:
            return False
        error = hypothesis.errors[0]
        if error.signature.hardware:
            return False
        return self._was_waiting(error) or self._was_shut_down(error) or self._repeats_the_news(error)

    def _was_waiting(self, error: Error) -> bool:
        case, key = self._case, error.who.key
        if not error.who.is_one_process:
            return False
        if key in case.gave_up and (error.signature.exit_status or not error.is_fatal):
            return True  # it lived on to time out
        return precedes(case.stop, error.at) and key in case.waits.waiting

    def _was_shut_down(self, error: Error) -> bool:
        """Says whether an error came while the job was being shut down.

        After the first timeout the job is going down. Only the rank that held it up has anything to add.
        """
        if not precedes(self._first_timeout, error.at):
            return False
        case, key = self._case, error.who.key
        held_it_up = key in case.waits.behind or case.silent_ranks == [key]
        return not (error.is_own and held_it_up)

    def _repeats_the_news(self, error: Error) -> bool:
        """Says whether a vague error only follows the ranks' reports of a lost peer."""
        row = error.signature
        is_vague = row.secondhand or (row.role == "exception" and not error.uncaught)
        if is_vague and precedes(self._first_hearsay, error.at):
            return True
        own_report = self._lost_a_peer.get(error.who.key)
        could_follow = row.spreads or row.exit_status or row.role == "exception"
        return could_follow and own_report is not None and precedes(own_report, error.at)


# ---- Rule 1


def _join_alike(case: Case, hypotheses: list[Hypothesis]) -> list[Hypothesis]:
    """Makes one hypothesis of the ranks that met the same error at the same time."""
    kinds: dict[object, list[Hypothesis]] = {}
    for hypothesis in hypotheses:
        error = hypothesis.errors[0] if hypothesis.restate else None
        kind = (
            (hypothesis.ground, error.signature.name, error.signature.fatal or error.detail("type"))
            if error
            else id(hypothesis)
        )
        kinds.setdefault(kind, []).append(hypothesis)
    spread = case.stop.slack if case.course.started else START_UP_SPREAD
    return [_joined(alike, spread) for alike in kinds.values()][:MAX_CONTENDERS] + [
        alike[0] for alike in list(kinds.values())[MAX_CONTENDERS:] if not alike[0].restate
    ]


def _joined(alike: list[Hypothesis], spread: float) -> Hypothesis:
    first = alike[0]
    for hypothesis in alike:
        first = hypothesis if precedes(hypothesis.onset, first.onset) else first
    if len(alike) == 1 or not first.restate:
        return first
    if first.errors[0].signature.spreads:
        others = [h for h in alike if h is not first and not precedes(first.onset, h.onset)]
        # A traceback with no label is followed by its rank's own report of the same error.
        others = others or ([] if first.culprit.ranks else [h for h in alike if h.culprit.ranks][:1])
    else:
        window = first.onset._replace(slack=spread)
        others = [h for h in alike if h is not first and not earlier_by_time(window, h.onset)]
    every = [first, *others]
    joined = first.restate(
        [error for h in every for error in h.errors], [who for h in every for who in h.whom]
    )
    return replace(joined, onset=first_of(h.onset for h in every))


def _merge(case: Case, hypotheses: list[Hypothesis]) -> list[Hypothesis]:
    lag = next(
        (h for h in hypotheses if h.ground == Ground.POSITION and h.whom and h.onset == case.stop), None
    )
    if lag and any(h.ground in _SCATTERING and not earlier_by_time(lag.onset, h.onset) for h in hypotheses):
        hypotheses, lag = [h for h in hypotheses if h is not lag], None
    deaths = [h for h in hypotheses if h.ground == Ground.FATAL_ERROR]
    hypotheses = [
        h
        for h in hypotheses
        if not any(_death_explains(death, h) or _took_down(death, h) for death in deaths)
    ]
    hypotheses = _merge_on_one_gpu(hypotheses)
    explanations = [h for h in hypotheses if lag and _explains_lag(case, h, lag)]
    if not lag or not explanations:
        return hypotheses
    best = _earliest(_without_survivable(explanations))
    return [_with_lag(best, lag), *(h for h in hypotheses if h is not lag and h is not best)]


def _death_explains(death: Hypothesis, transfer: Hypothesis) -> bool:
    """Says whether transfers failed because a rank or its node died.

    A launcher or a scheduler reports a death late, often after the peers have given up on that host.
    """
    if transfer.unanswered is None or not death.errors or not (delay := death.errors[0].delay):
        return False
    hosts = set(death.culprit.hosts)
    is_there = bool(hosts & transfer.unanswered) or (
        not transfer.culprit and not (hosts and transfer.unanswered)
    )
    return is_there and not earlier_by_time(transfer.errors[0].at._replace(slack=delay), death.onset)


def _took_down(death: Hypothesis, other: Hypothesis) -> bool:
    """Says whether a node's failure, which is reported late, explains an error that hardware can cause."""
    if not (death.errors and other.errors and other.ground in _OF_ONE_RANK):
        return False
    cause, error = death.errors[0], other.errors[0]
    if not (cause.signature.hardware and cause.signature.role == "crash" and error.signature.maybe_hardware):
        return False
    is_there = bool(death.culprit.hosts) and set(other.culprit.hosts) <= set(death.culprit.hosts)
    is_placed = bool(other.culprit.hosts) or not other.culprit.ranks
    return is_there and is_placed and not earlier_by_time(error.at._replace(slack=cause.delay), death.onset)


def _merge_on_one_gpu(hypotheses: list[Hypothesis]) -> list[Hypothesis]:
    """Merges each failed GPU with the errors of its rank.

    A failed GPU explains its rank's own error, which the kernel's line may follow.
    """
    for failed in [
        h for h in hypotheses if h.errors and h.errors[0].signature.role == "gpu" and h.independent
    ]:
        own = [h for h in hypotheses if h is not failed and h.ground in _OF_ONE_RANK and _overlap(h, failed)]
        evidence = [
            *failed.evidence[:2],
            *(item for h in own for item in h.evidence[:1]),
            *failed.evidence[2:],
        ]
        merged = replace(failed, evidence=evidence, onset=first_of(h.onset for h in (failed, *own)))
        if any(h is failed for h in hypotheses):
            hypotheses = [merged, *(h for h in hypotheses if all(h is not gone for gone in (failed, *own)))]
    return hypotheses


def _overlap(one: Hypothesis, other: Hypothesis) -> bool:
    return not {who.key for who in one.whom}.isdisjoint(who.key for who in other.whom if who.is_one_process)


def _explains_lag(case: Case, hypothesis: Hypothesis, lag: Hypothesis) -> bool:
    if hypothesis.ground == Ground.SAVE:
        return lag.owner is None  # a stuck GPU is not busy saving
    if hypothesis.ground not in _OF_ONE_RANK:
        return False
    if any(who.is_one_process for who in hypothesis.whom):
        return _overlap(hypothesis, lag)
    hosts = {who.host for who in hypothesis.whom} - {None}
    if hosts and hypothesis.independent:
        return not hosts.isdisjoint(lag.culprit.hosts)
    # An error with no label is that of the one rank which then held everyone up.
    hung = case.timeouts or (case.course.stalled_at and not case.course.ends)
    is_alone = len(lag.culprit.ranks) == 1 and case.ranks_seen == case.ranks_expected
    in_time = not earlier_by_time(lag.onset, hypothesis.onset)
    return bool(hung) and is_alone and in_time and hosts <= set(lag.culprit.hosts)


def _with_lag(explanation: Hypothesis, lag: Hypothesis) -> Hypothesis:
    onset = first_of([explanation.onset, lag.onset._replace(places={})])
    if explanation.ground == Ground.SAVE:
        summary, evidence = f"a save never ended: {lag.summary}", explanation.evidence[:1] + lag.evidence
        return replace(
            explanation, summary=summary, evidence=evidence, confidence=lag.confidence, onset=onset,
            culprit=lag.culprit, victims=lag.victims, whom=lag.whom,
        )  # fmt: skip
    whom: list[Who] = explanation.whom
    if explanation.restate and not any(who.is_one_process for who in whom) and len(lag.whom) == 1:
        explanation = explanation.restate(explanation.errors, lag.whom)
    ground = min(explanation.ground, Ground.FATAL_ERROR)
    return replace(explanation, ground=ground, onset=onset, evidence=explanation.evidence + lag.evidence[:1])


# ---- Rules 3 to 5


def _without_survivable(hypotheses: list[Hypothesis]) -> list[Hypothesis]:
    outranked = any(
        h.ground <= Ground.MISMATCH or (h.ground < Ground.SURVIVABLE and h.culprit) for h in hypotheses
    )
    return [h for h in hypotheses if h.ground != Ground.SURVIVABLE] if outranked else hypotheses


def _earliest(hypotheses: list[Hypothesis]) -> Hypothesis:
    """Returns the strongest of those that nothing is known to precede."""
    first = [h for h in hypotheses if not any(precedes(other.onset, h.onset) for other in hypotheses)]
    firm = [h for h in hypotheses if h.ground <= Ground.SURVIVABLE]
    # Clocks and streams can contradict each other, and then every one has something before it.
    return min([h for h in first if h.ground <= Ground.SURVIVABLE] or firm or hypotheses, key=_standing)


def _are_independent(one: Hypothesis, other: Hypothesis) -> bool:
    if one is other or not all(h.independent and h.confidence == "proved" for h in (one, other)):
        return False
    if one.culprit.ranks and other.culprit.ranks:
        apart = set(one.culprit.ranks).isdisjoint(other.culprit.ranks)
    else:
        apart = bool(one.culprit.hosts and other.culprit.hosts) and set(one.culprit.hosts).isdisjoint(
            other.culprit.hosts
        )
    timed = one.onset.time and other.onset.time
    together = (
        timed and not earlier_by_time(one.onset, other.onset) and not earlier_by_time(other.onset, one.onset)
    )
    return apart and bool(together)


def _leads(winner: Hypothesis, losers: list[Hypothesis]) -> list[Lead]:
    """Turns the hypotheses that lost into leads.

    Failed hardware is always worth a look, and so is a death that nothing shows to be later than the winner.
    Other errors are, where nothing is proved.
    """
    found = list(winner.leads)
    for loser in losers:
        error = loser.errors[0] if loser.errors else None
        is_hardware = loser.owner == "operator" and loser.independent
        is_rival = loser.independent and bool(loser.culprit) and not precedes(winner.onset, loser.onset)
        is_telling = not winner.culprit and error is not None and error.is_own
        is_same = loser.culprit == winner.culprit and (
            bool(loser.culprit) or loser.reason == winner.reason != "exception"
        )
        if (is_hardware or is_rival or is_telling) and not is_same:
            named = loser.culprit
            why = f"{loser.incident().without_message().summary}; nothing shows that this is what stopped the job"
            found.append(Lead(named.ranks, named.hosts, named.devices, named.switch_ports, why))
    return found[:MAX_LEADS]
