"""Bytes to text that ends at a line end, whatever the chunk boundaries were."""

import re
from collections.abc import Callable

from fabricwatch.text import Decoder

MAX_LINE = 1 << 20
KEPT_END = 1024  # another process's record can follow a line that never ended

_COLOUR = re.compile(r"\x1b(?:\[[0-9;?]{0,32}[A-Za-z]|\(B)")
_LINE_END = re.compile(r"[\r\n]")


class Framer:
    """A line past the limit keeps its start and its end, so memory is flat whatever the input holds."""

    def __init__(self, problem: Callable[[str], None]) -> None:
        self._problem = problem
        self._decoder = Decoder()
        self._partial = ""
        self._skipping = False

    def feed(self, data: bytes, final: bool = False) -> str:
        """Gives the lines that these bytes complete."""
        text = self._decoder.decode(data, final)
        lines = "".join([self._whole(text[at : at + MAX_LINE]) for at in range(0, len(text), MAX_LINE)])
        if final:
            lines, self._partial = lines + self._partial, ""
        return self.clean(lines)

    @staticmethod
    def clean(text: str) -> str:
        if not text.isascii():  # pasted from a web page or a document
            text = text.replace("\xa0", " ").replace(" \u2013 ", " - ")
        return _COLOUR.sub("", text) if "\x1b" in text else text

    def _whole(self, text: str) -> str:
        first = _LINE_END.search(text)
        end = first.start() if first else len(text)
        self._partial += text[:end]
        if len(self._partial) > MAX_LINE:
            self._partial = self._partial[: MAX_LINE - KEPT_END] + self._partial[-KEPT_END:]
            if not self._skipping:
                self._skipping = True
                self._problem("long_line")
        if not first:
            return ""
        last = text.rfind("\n") + 1
        last = max(last, text.rfind("\r", last) + 1)
        lines, self._partial, self._skipping = self._partial + text[end:last], text[last:], False
        return lines
