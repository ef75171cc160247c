"""What a file's path says about the job that wrote it."""

import re
from functools import lru_cache

DISTINCTIVE_DIGITS = 5

_POD_LOGS = (
    re.compile(r"/pods/(?P<namespace>[a-z0-9-]+)_(?P<pod>[a-z0-9.-]+)_[0-9a-f-]{32,36}/"),
    re.compile(r"/containers/(?P<pod>[a-z0-9.-]+)_(?P<namespace>[a-z0-9-]+)_[^/]+-[0-9a-f]{64}\.log"),
)
_POD_UID = re.compile(r"/pods/[^/_]+_[^/_]+_([0-9a-f-]{32,36})/")
# Only a role says that pods work together: those of an indexed job may each train alone.
_ROLE = re.compile(r"-(?:master|chief|launcher|worker)(?:-\d+)?$")
# With an array task's index: tasks share the number before it.
_SLURM_LOG = re.compile(r"(?:^|/)slurm[-_](\d{1,10}(?:_\d{1,10})?)(?!\d)")
_BATCH_OUTPUT = re.compile(r"\.(?:out|err|output|error|stdout|stderr|o|e|OU|ER)$|\.[oe](?=\d{4,}$)")
_LONG_NUMBER = re.compile(r"(?<![A-Za-z\d])(?!20\d{6}(?!\d))\d{4,}(?:_\d{1,3}(?!\d))?")
_PART = re.compile(
    r"(?i)(?:rank|node|worker|host|gpu|task|proc|process|pod|replica|pid)[-_.=]?\d|^\d{1,3}(?:\.|$)"
)
_ROLES = re.compile(r"master|head|chief|launcher|worker")
_COMPRESSION = re.compile(r"\.(?:gz|xz|bz2|zst)$")
_ROTATION = re.compile(r"(?<=\.(?:log|out|err|txt))(?:\.(?P<age>\d{1,3})|[-.](?P<date>\d{8}[-\d]*))$")
_STREAM = re.compile(
    r"(?<![a-z])(?:std)?(?:out(?:put)?|err(?:or)?s?)(?![a-z])|(?<=\.)(?:[oe](?=\d*$)|OU$|ER$)"
)
_ATTEMPT = re.compile(r"attempt[_-]?(\d+)")
_RESTART = re.compile(r"attempt[_-]?\d+|_[0-9a-f-]{32,36}(?=/)|\d+(?=\.log$)|-[0-9a-f]{64}(?=\.log$)")


def pod(path: str) -> dict[str, str]:
    """Returns the ``pod`` and ``namespace`` of a container's log, or nothing."""
    return next((match.groupdict() for pattern in _POD_LOGS if (match := pattern.search(path))), {})


def pod_uid(path: str) -> str | None:
    """Returns the uid of the pod whose log this is."""
    return match[1] if (match := _POD_UID.search(path)) else None


def without_role(pod_name: str) -> str:
    return _ROLE.sub("", pod_name)


def slurm_workload(path: str) -> str | None:
    return f"slurm-{match[1]}" if (match := _SLURM_LOG.search(path)) else None


def job_number(path: str) -> str | None:
    """Returns what looks like a scheduler's id in the name of a batch job's output, such as train-4711.err."""
    if match := _SLURM_LOG.search(path):
        return match[1]
    name = unrotated(path).rpartition("/")[2]
    if not _BATCH_OUTPUT.search(name) or names_a_part(name):
        return None
    return "-".join(_LONG_NUMBER.findall(_BATCH_OUTPUT.sub(".", name))) or None


def names_a_part(name: str) -> bool:
    """Says whether a name is that of one rank's or one node's share, such as worker-3.log or 3."""
    return bool(_PART.search(name))


def is_distinctive(number: str) -> bool:
    """Says whether two files with this number are surely one job's. A shorter one may be a setting, such as 4096."""
    return len(number) >= DISTINCTIVE_DIGITS


def _without_part(name: str) -> str:
    """Returns a name less its numbers, and less all from a role on, since a pod's name can end in random letters."""
    return re.sub(r"\d+", "", _ROLES.split(name, maxsplit=1)[0])


def are_parts(path: str, other: str) -> bool:
    """Says whether two paths differ only in the number of a rank or a node, or are a master's and a worker's."""
    if path.count("/") != other.count("/"):
        return False
    differing = [pair for pair in zip(path.split("/"), other.split("/"), strict=True) if pair[0] != pair[1]]
    if any(_without_part(one) != _without_part(two) for one, two in differing):
        return False
    return all(names_a_part(name) or _ROLES.search(name) for pair in differing for name in pair)


def unrotated(path: str) -> str:
    return _ROTATION.sub("", _COMPRESSION.sub("", path))


def age(path: str) -> tuple[int, str]:
    """Orders the rotated parts of one log, the oldest first."""
    match = _ROTATION.search(_COMPRESSION.sub("", path))
    return (1, "") if not match else (-int(match["age"] or 0), match["date"] or "")


@lru_cache(maxsize=1024)
def stem(path: str) -> str:
    """Returns what job.out and job.err have in common, or out/7.log and err/7.log, or a log and its rotated parts."""
    return re.sub(r"(?:\.(?:log|txt|\*))+$", "", _STREAM.sub("*", unrotated(path)))


def attempt(path: str) -> list[str]:
    return _ATTEMPT.findall(path)


def is_restart(earlier: str, later: str) -> bool:
    """Says whether two paths differ only as torchrun and Kubernetes name the logs of successive attempts."""
    is_managed = bool(pod(later) or attempt(later))
    return is_managed and _RESTART.sub("", earlier) == _RESTART.sub("", later)
