"""A rank that failed for a reason of its own: its error, its GPU, or its death."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import partial

from msgspec.structs import replace

from fabricwatch.diagnosis.evidence.case import Case
from fabricwatch.diagnosis.evidence.errors import Error, quote_errors
from fabricwatch.diagnosis.evidence.moments import first_of, precedes
from fabricwatch.diagnosis.evidence.quotes import quote
from fabricwatch.diagnosis.evidence.roster import Who, lead, suspects
from fabricwatch.diagnosis.hypothesis import Ground, Hypothesis
from fabricwatch.verdict import Suspects, ranges

READ_ITS_OUTPUT = "Read that rank's output just before the quoted line."
ON_EVERY_RANK = "Every rank raised it, so look at the code, its settings and its data, not at a host."


def propose(case: Case) -> Iterator[Hypothesis]:
    for error, who in case.failed_gpus():
        yield _crash(case, [replace(error, who=who)], [who])
    for error in case.with_role("crash", "exception"):
        yield _crash(case, [error], [error.who])


def _ground(case: Case, error: Error) -> Ground:
    """Returns what an error counts as.

    A launcher kills the remaining ranks once one has failed, so a kill after its report says little.
    """
    report = case.course.failure_report
    is_cleanup = error.signature.exit_status and report is not None and precedes(report.at, error.at)
    return Ground.FATAL_ERROR if error.is_fatal and not is_cleanup else Ground.SURVIVABLE


def _crash(case: Case, errors: list[Error], whom: list[Who]) -> Hypothesis:
    first, row = errors[0], errors[0].signature
    # torchrun's table repeats a traceback with the rank that the first copy lacked.
    ranked = {who.key: who for who in whom if who.rank is not None}
    named = list(ranked.values()) or [who for who in dict.fromkeys(whom) if who.host]
    evidence = quote_errors(errors)
    if not ranked and (exited := _first_to_exit(case, errors)):
        named, evidence = [exited.who], [*evidence[:2], quote(exited.event, "the first process to exit")]
    evidence += [quote(wait.event, "a rank left waiting") for wait in case.timeouts[:1]]
    culprit = suspects(named)
    found = Hypothesis(
        "rank_crashed", "proved" if first.is_fatal and culprit else "likely", "", evidence, _ground(case, first),
        first.at, row.reason or row.name, culprit, next_step=first.next_step or READ_ITS_OUTPUT, owner=row.owner,
        action=row.action, message=first.message, whom=named or whom[:1], errors=errors,
        independent=row.hardware or (row.fatal and first.is_own and not row.spreads), restate=partial(_crash, case),
    )  # fmt: skip
    # A scheduler and its launcher each report the same death, in words of their own.
    reports: Counter[str] = Counter()
    for error in errors:
        reports[re.sub(r"\d+", "", error.message or error.event.text)] += 1 + error.copies
    subject = _subject(culprit, max(reports.values()))
    if len(culprit.ranks) > 1 and not row.hardware:
        subject = _place_among_ranks(case, found) or subject
    found.summary = f"{subject} {first.meaning}{_particulars(first)}"
    return found


def _subject(culprit: Suspects, reports: int) -> str:
    if culprit.ranks:
        return str(culprit)
    who = "several ranks" if reports > 1 else "a rank"
    return f"{who} on {culprit}" if culprit else who


def _particulars(error: Error) -> str:
    if code := error.detail("xid"):
        return "" if code in error.meaning else f" (Xid {code})"
    return error.particulars


def _place_among_ranks(case: Case, found: Hypothesis) -> str | None:
    """Weighs how widely an error is shared. Returns the summary's subject if every rank has it.

    An error on every rank is the job's, and one on a single host of several points at that host.
    """
    ranks, hosts = found.culprit.ranks, found.culprit.hosts
    if len(ranks) >= case.ranks_seen:
        found.culprit = Suspects(ranks)
        if found.errors[0].signature.role == "exception" and not found.errors[0].signature.fatal:
            found.next_step = f"{ON_EVERY_RANK} {found.errors[0].next_step}".strip()
        return f"every rank{'' if case.ranks_expected == len(ranks) else ' in view'} ({ranges(ranks)})"
    if len(hosts) == 1 < len(case.roster.hosts):
        found.leads = [lead([Who(None, hosts[0])], f"only the ranks on {hosts[0]} met this error")]
    return None


def _first_to_exit(case: Case, errors: list[Error]) -> Error | None:
    """Returns the launcher's line that names the writer of an unlabelled traceback.

    A lone traceback is that of the first process to exit.
    """
    if len(errors) > 1 or errors[0].copies or not errors[0].is_own:
        return None
    exits = [error for error in case.every_error if error.signature.shows == "first_exit"]
    if len(exits) != 1 or exits[0].who.rank is None or errors[0].who.host not in (None, exits[0].who.host):
        return None
    fallout = first_of(
        line.at for line in (*case.giving_up, *(e for e in case.errors if e.signature.secondhand))
    )
    return None if precedes(fallout, exits[0].at) else exits[0]
