"""Replaces host names, switch names and addresses, each with the same stand-in wherever it appears.

A log also names hosts that wrote none of the input, such as a failed peer. Those are found by their likeness
to a known name (the same but for its digits), by a domain, or by the words that NCCL and PyTorch put before one.
"""

import ipaddress
import re
from collections import Counter
from collections.abc import Mapping

_EDGE, _END = r"(?<![a-z0-9])", r"(?![a-z0-9])"
_FILE = r"(?:log|out|err|txt|gz|jsonl?|prom|pkl|pickle|csv|toml|stdout|stderr)"
# What follows a host up to a file's extension, a pid or a port.
_DOMAIN = rf"(?:\.(?!{_FILE}(?![a-z0-9-]))[a-z](?:(?!-pid\d)[a-z0-9-]){{0,62}}){{0,8}}"
_LABEL = r"[a-z0-9][a-z0-9-]{0,62}"
_TOP = "com|net|org|edu|gov|mil|io|ai|cloud|internal|local|localdomain|lan|corp|cluster|example|eu|de|fr|uk|ch|fi|jp|cn"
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


class Redactor:
    def __init__(self, names: Mapping[str | None, str]) -> None:
        """``names`` gives each name's kind: host, switch or address."""
        self.key: dict[str, str] = {}  # the stand-in of each name met so far
        self._counts: Counter[str] = Counter()
        self._kinds = {name.lower(): kind for name, kind in names.items() if name and not _address(name)}
        self._kinds |= {name.partition(".")[0]: kind for name, kind in self._kinds.items() if name[0] != "."}
        known = sorted(
            {_likeness(name) for name in self._kinds}, key=lambda pattern: (-len(pattern), pattern)
        )
        self._pattern = re.compile(
            rf"(?P<address>{_ADDRESS}|(?<!\d)(?<!\d\.){_IPV4}(?!\d))"
            rf"|(?P<name>{'|'.join([_INTRODUCED, *known])}){_DOMAIN}"
            rf"|{_EDGE}(?P<qualified>{_LABEL})(?:\.{_LABEL}){{1,8}}\.(?:{_TOP})(?![a-z0-9_]|\.[a-z])",
            re.IGNORECASE,
        )

    def __call__(self, text: str) -> str:
        return self._pattern.sub(self._replace, text)

    def _replace(self, match: re.Match[str]) -> str:
        if text := match["address"]:
            if address := _address(text):
                return self._stand_in(address, "address")
            # Such as a time of day, or an address with something else before or after a colon.
            head, colon, tail = text.rpartition(":")
            return self(head) + colon + self(tail) if colon else text
        name = (match["name"] or match["qualified"]).lower().partition(".")[0]
        return self._stand_in(name, self._kinds.get(name, "host"))

    def _stand_in(self, name: str, kind: str) -> str:
        if name not in self.key:
            self.key[name] = f"{kind}-{_letters(self._counts[kind])}"
            self._counts[kind] += 1
        return self.key[name]
