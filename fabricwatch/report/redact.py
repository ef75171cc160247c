"""Replaces host names, switch names, addresses and GUIDs, each with the same stand-in wherever it appears.

A log also names hosts that wrote none of the input, such as a failed peer. Those are found by their likeness
to a known name (the same but for its digits), by a domain, by their place in a URL, or by the words that
programs put before one.
"""

import ipaddress
import re
from collections import Counter
from collections.abc import Iterable, Mapping

from fabricwatch.verdict import Report

_EDGE, _END = r"(?<![a-z0-9])", r"(?![a-z0-9])"
_FILE = r"(?:log|out|err|txt|gz|jsonl?|prom|pkl|pickle|csv|toml|stdout|stderr)"
# What follows a host up to a file's extension, a pid or a port.
_DOMAIN = rf"(?:\.(?!{_FILE}(?![a-z0-9-]))[a-z](?:(?!-pid\d)[a-z0-9-]){{0,62}}){{0,8}}"
_LABEL = r"[a-z0-9][a-z0-9-]{0,62}"
_TOP = "com|net|org|edu|gov|mil|io|ai|cloud|internal|local|localdomain|lan|corp|cluster|example|eu|de|fr|uk|ch|fi|jp|cn"
_SURE_TOP = "com|org|edu|gov|localdomain|lan|corp|svc"  # no module or attribute is named so, unlike scipy.io
_HEX = "[0-9a-f]"
_IPV4 = r"\d{1,3}(?:\.\d{1,3}){3}"
_ADDRESS = (
    rf"{_EDGE}(?:{_HEX}{{0,4}}(?::{_HEX}{{0,4}}){{1,6}}:{_IPV4}|{_HEX}{{1,4}}(?::{_HEX}{{0,4}}){{2,7}}"
    rf"|{_HEX}{{2}}(?:-{_HEX}{{2}}){{5}}|{_HEX}{{4}}(?:\.{_HEX}{{4}}){{2}}){_END}"
)
_HARDWARE = re.compile(rf"(?i){_HEX}{{2}}(?:[:-]{_HEX}{{2}}){{5,7}}|{_HEX}{{4}}(?:[:.]{_HEX}{{4}}){{2,3}}")
_INTRODUCED = (
    r"(?:(?<=peer )|(?<=from )|(?<=to ))[a-z][a-z0-9.-]{0,200}(?=<\d+>)"
    r"|(?:(?<=host )|(?<=node )|(?<=host: )|(?<=host=)|(?<=hostname=)|(?<=MASTER_ADDR=)|(?<=host      : ))"
    r"[a-z][a-z-]{0,62}\d[a-z0-9-]{0,62}"
    r"|(?<![a-z0-9._-])[a-z][a-z0-9_-]{0,62}(?=:\d+:\d+ \[\d+\])"
)
# Where nothing but a host can stand, any name is one. A bucket is named as a host is.
_NAME = r"(?!localhost\b)[a-z][a-z0-9_-]{0,62}"
_LEADS = (
    r"[a-z0-9]://(?:[^\s/@]{1,128}@)?",
    r"""(?:host(?:name)?|server|endpoint|master_addr|node_?name)\\?["']?(?:=["']?|: ?["']|(?: at| name)? ["'])""",
    r"resolve (?:host(?:name)?:? |')",
    rf"""(?:\(["']?(?={_NAME}{_DOMAIN}["']?, \d{{4,5}}\)))""",
    rf"""(?:to|at|from|on) ["'\[]{{0,2}}(?={_NAME}{_DOMAIN}(?<!\.py)(?<!\.cc)(?<!\.cpp)(?<!\.cu)\]?(?::\d{{4,5}}\b| port \d))""",
)
_EMAIL = r"(?<![\w.+-])[\w.+-]{1,64}@[a-z][a-z0-9-]{0,62}(?:\.[a-z][a-z0-9-]{0,62}){0,8}"
_GUID = rf"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}"
# A bare number of this length may be a communicator's id, which a vendor needs.
_LEADS_A_GUID = rf"(?:guid\W{{0,4}}|{_EDGE}[SH]-)"


def _likeness(name: str) -> str:
    """A pattern for the name and its siblings. A short stem must keep its digits, or c001 would match c10."""
    stem = re.split(r"\d", name, maxsplit=1)[0]
    if not stem or stem == name:
        return _EDGE + re.escape(name) + _END
    if len(stem) < 3:
        return _EDGE + re.sub(r"\d+", lambda digits: rf"\d{{{len(digits[0])},}}", re.escape(name)) + _END
    # As it stands, or as Slurm folds a list of them.
    return re.sub(r"\d+", lambda _: r"(?:\d+|\d*\[[\d,-]+\])", re.escape(name))


def _letters(number: int) -> str:
    """A, B... AA. Digits could be taken for a real host's, or for a rank."""
    return (_letters(number // 26 - 1) if number >= 26 else "") + chr(ord("A") + number % 26)


def _address(text: str) -> str | None:
    """One spelling for each."""
    if _HARDWARE.fullmatch(text):
        return re.sub(r"[:.-]", "", text.lower())
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    return str(getattr(address, "ipv4_mapped", None) or address)


def _pattern(names: Iterable[str]) -> re.Pattern[str]:
    known = sorted({_likeness(name) for name in names}, key=lambda pattern: (-len(pattern), pattern))
    return re.compile(
        rf"(?P<address>{_ADDRESS}|(?<!\d)(?<!\d\.){_IPV4}(?!\d))"
        rf"|(?P<email>{_EMAIL})|(?:GPU-)?(?P<guid>{_GUID})|{_LEADS_A_GUID}(?P<port>(?:0x)?{_HEX}{{16}}){_END}"
        rf"|(?:{'|'.join(_LEADS)})(?P<placed>{_NAME})(?![a-z0-9_-]|:[0-9a-f]*:){_DOMAIN}"
        rf"|(?P<name>{'|'.join([_INTRODUCED, *known])}){_DOMAIN}"
        rf"|{_EDGE}(?P<qualified>{_LABEL})(?:(?:\.{_LABEL}){{1,8}}\.(?:{_TOP}|svc)|\.(?:{_SURE_TOP}))(?![a-z0-9_]|\.[a-z])",
        re.IGNORECASE,
    )


class Redactor:
    def __init__(self, names: Mapping[str | None, str], quotes: Iterable[str] = ()) -> None:
        """``names`` gives each name's kind: host, switch or address.

        A host that one of the ``quotes`` shows to be one is replaced everywhere, unless its name is a plain word.
        """
        self.key: dict[str, str] = {}  # the stand-in of each name met so far
        self._counts: Counter[str] = Counter()
        self._kinds = {name.lower(): kind for name, kind in names.items() if name and not _address(name)}
        self._kinds |= {name.partition(".")[0]: kind for name, kind in self._kinds.items() if name[0] != "."}
        first = _pattern(self._kinds)
        quoted = {_host(match) for quote in quotes for match in first.finditer(quote)}
        self._pattern = _pattern({*self._kinds, *(name for name in quoted if re.search(r"[\d-]", name))})

    def __call__(self, text: str) -> str:
        return self._pattern.sub(self._replace, text)

    def _replace(self, match: re.Match[str]) -> str:
        if text := match["address"]:
            if address := _address(text):
                return self._stand_in(address, "address")
            # Such as a time of day, or an address with something else before or after a colon.
            head, colon, tail = text.rpartition(":")
            return self(head) + colon + self(tail) if colon else text
        group = match.lastgroup or ""
        lead = match[0][: match.start(group) - match.start()]
        if name := _host(match):
            return lead + self._stand_in(name, self._kinds.get(name, "host"))
        kind = "address" if group == "port" else group
        return lead + self._stand_in(match[group].lower().removeprefix("0x"), kind)

    def _stand_in(self, name: str, kind: str) -> str:
        if name not in self.key:
            self.key[name] = f"{kind}-{_letters(self._counts[kind])}"
            self._counts[kind] += 1
        return self.key[name]


def _host(match: re.Match[str]) -> str:
    return (match["placed"] or match["name"] or match["qualified"] or "").lower().partition(".")[0]


def redactor_for(report: Report, names: Mapping[str | None, str]) -> Redactor:
    """Returns a redactor for these names and for the report's own. A wiring file can name what no event does."""
    names = dict(names)
    for incident in report.incidents:
        for suspects in (incident.culprit, incident.victims):
            names |= dict.fromkeys(suspects.hosts, "host")
            names |= {port.rpartition(":")[0]: "switch" for port in suspects.switch_ports}
    quotes = [i.summary for i in report.incidents] + [e.text for i in report.incidents for e in i.evidence]
    return Redactor(names, quotes)
