"""Tells what a file is from its first bytes. Its name is never asked.

Whatever is not recognised as something else is text, since a log can begin with anything.
"""

import re
from typing import Literal, NamedTuple

from fabricwatch.parsing.exports.layouts import layout_of
from fabricwatch.parsing.job import probe_file
from fabricwatch.parsing.job.flight_recorder import looks_like_dump
from fabricwatch.parsing.job.trace_stream import looks_like_trace
from fabricwatch.text import Decoder

HEAD = 16 << 10  # the bytes that decide

# Numbers and packed data decode to about half such characters, and a log with some junk in it to far fewer.
_BINARY_SHARE = 0.3
_LEAST_NOT_TEXT = 512
_NOT_TEXT = [chr(code) for code in (*range(0x01, 0x07), *range(0x0E, 0x1B), *range(0x1C, 0x20), 0x7F, 0xFFFD)]
_DUMP_HEAD = 4096


class Form(NamedTuple):
    kind: Literal["text", "dump", "trace", "probe", "compressed", "archive", "export", "binary"]
    name: str  # as a message says it


TEXT = Form("text", "text")
DUMP = Form("dump", "a Flight Recorder dump")
TRACE = Form("trace", "a profiler trace (give it to diagnose or report)")
PROBE = Form("probe", "a probe file (give its folder to --probe)")
BINARY = Form("binary", "binary data")
GZIP = Form("compressed", "gzip data")
XZ = Form("compressed", "xz data")
BZIP2 = Form("compressed", "bzip2 data")
ZSTD = Form("compressed", "zstd data")
TAR = Form("archive", "a tar archive")
ZIP = Form("archive", "a zip archive")

# The first match wins. Binary formats are listed where they begin with text, or are worth naming.
_MAGIC = {
    rb"\x1f\x8b": GZIP,
    probe_file.MAGIC: PROBE,
    rb"\xfd7zXZ\0": XZ,
    rb"BZh[1-9](?:1AY&SY|\x17rE8P\x90)": BZIP2,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": ZSTD,
    rb"\x04\x22\x4d\x18": Form("compressed", "lz4 data"),
    rb"PK\x03\x04.{26}[^\0]{0,255}?/data\.pkl": Form("binary", "a PyTorch checkpoint"),
    rb"PK\x03\x04.{26}(?:\[Content_Types\]\.xml|_rels/|docProps/|mimetype)": Form(
        "binary", "an office document"
    ),
    rb"PK\x03\x04|PK\x05\x06": ZIP,
    rb".{257}ustar(?:\x0000|  \0)": TAR,
    rb"7z\xbc\xaf": Form("archive", "a 7z archive"),
    rb"Rar!\x1a\x07": Form("archive", "a RAR archive"),
    rb'(?!\0{4}).{4}\0{4}\{\s*"': Form("binary", "a safetensors checkpoint"),
    rb"GGUF.\0\0\0": Form("binary", "a GGUF checkpoint"),
    rb"\x80[\x02-\x05]": Form("binary", "a pickle that is no Flight Recorder dump"),
    rb"\x93NUMPY": Form("binary", "a NumPy array"),
    rb"\x89HDF": Form("binary", "HDF5 data"),
    rb"PAR1\x15": Form("binary", "a Parquet table"),
    rb"SQLite format 3\0": Form("binary", "an SQLite database"),
    rb"LPKSHHRH": Form("binary", "a binary journal (save it with 'journalctl --file FILE -o json')"),
    rb".{0,32}brain\.Event:2": Form("binary", "a TensorBoard event file"),
    rb"\x7fELF": Form("binary", "a program or a core dump (ELF)"),
    rb"%PDF-": Form("binary", "a PDF document"),
    rb"\x89PNG|\xff\xd8\xff": Form("binary", "an image"),
}
_ANY_MAGIC = re.compile(b"|".join(b"(%b)" % magic for magic in _MAGIC), re.DOTALL)
_FORMS = tuple(_MAGIC.values())


def form_by_magic(head: bytes) -> Form:
    """Tells the forms that announce themselves in their first bytes."""
    match = _ANY_MAGIC.match(head)
    return _FORMS[match.lastindex - 1] if match and match.lastindex else TEXT


def form_of(head: bytes) -> Form:
    """Tells the form of a file that begins with these bytes. With fewer than ``HEAD``, more can change it."""
    head = head[:HEAD]
    form = form_by_magic(head)
    # A tar archive of one dump is a dump with a title, but for its magic.
    if form.kind in ("text", "binary") and looks_like_dump(head[:_DUMP_HEAD]):
        return DUMP
    if form is not TEXT:
        return form
    text = Decoder().decode(head)
    if looks_like_trace(text):
        return TRACE
    odd = sum(text.count(character) for character in _NOT_TEXT if character in text)
    if len(head) == HEAD and odd > max(_LEAST_NOT_TEXT, _BINARY_SHARE * len(text)):
        return BINARY
    # An export with a record on each line can be read as it comes.
    layout = layout_of(text)
    return Form("export", layout.name) if layout and layout.kind != "lines" else TEXT
