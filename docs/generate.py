"""Rewrites the generated parts of docs/reference/ from the code and the parser tables.

python docs/generate.py [--check]

A page asks for a part with ``<!-- generated: NAME -->``, where NAME is a key of ``PARTS``. A field is described by
the comment after it, or by the comment lines above it. With --check nothing is written, and a stale page exits 1.
"""

import argparse
import ast
import inspect
import json
import re
import sys
import tomllib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import msgspec
import typer

from fabricwatch import config, events
from fabricwatch.accept.document import Acceptance
from fabricwatch.archive.file import Archive
from fabricwatch.baseline.compare import Comparison
from fabricwatch.breakdown import metrics as breakdown
from fabricwatch.breakdown.document import Breakdown
from fabricwatch.causes import CAUSES
from fabricwatch.cli import app
from fabricwatch.daemon.problems import REASONS
from fabricwatch.doctor.findings import Findings
from fabricwatch.metrics import families
from fabricwatch.parsing.counter_names import CounterRow, ExporterRow, GnmiRow
from fabricwatch.parsing.switch.nvue import NvueRow
from fabricwatch.parsing.switch.otlp import OtlpRow
from fabricwatch.parsing.switch.snmp import SnmpRow
from fabricwatch.parsing.switch.sonic_db import SonicRow
from fabricwatch.parsing.tables import ProgressLine, Signature
from fabricwatch.resources import load_rows, shipped
from fabricwatch.review.document import Review
from fabricwatch.simulate.scenarios import SCENARIOS
from fabricwatch.sources.switch.gnmi import SubscriptionRow
from fabricwatch.verdict import Report

BLOCK = re.compile(r"(?s)(<!-- generated: ([\w-]+) -->\n).*?(<!-- end of generated -->)")

# Fields that mean the same wherever they appear, and so have no comment of their own.
COMMON = {
    "action": "What to do.",
    "blind_spots": "What could not be seen, and what would show it.",
    "bus_bandwidth": "Bus bandwidth, in bytes a second.",
    "bus_id": "The GPU's PCI address, as NCCL prints it.",
    "bytes": "The size.",
    "cause": "The incident's cause.",
    "comm": "The communicator's address, which means something within one process only.",
    "comm_id": "The communicator's id, which is the same on all ranks.",
    "comm_rank": "The rank within the communicator.",
    "crash_loop": "Whether it is part of a crash loop.",
    "datatype": "The elements' type.",
    "device": "The RDMA device.",
    "direction": "For a pause counter whose name or labels do not give it.",
    "duration": "How long it took.",
    "end_reason": "Why the job ended, in words.",
    "ended_at": "When it ended.",
    "goodput": "From 0 to 1.",
    "group_rank": "The rank within the group.",
    "host": "The host.",
    "hosts": "The hosts.",
    "job_id": "The job's id.",
    "line": "The line in that source.",
    "next_step": "What to do next, in words.",
    "nnodes": "The number of nodes. 0 is unknown.",
    "notes": "Further remarks.",
    "nranks": "The number of ranks. 0 is unknown.",
    "op": "The operation, such as AllReduce.",
    "owner": "Who should act.",
    "pid": "The process.",
    "port": "The port.",
    "priority": "For a pause counter whose name or labels do not give it.",
    "queue": "The switch queue.",
    "rank": "The global rank.",
    "ranks": "Global ranks.",
    "ranks_expected": "The job's size, where it is known.",
    "ranks_seen": "The ranks whose output was read.",
    "reason": "The finer name within the cause.",
    "scale": "The factor that gives bytes or seconds, 1 by default.",
    "schema": "The format's version, which is 1.",
    "seq": "The collective's number.",
    "source": "The file or live source.",
    "sources": "The job's files.",
    "started_at": "When it began.",
    "step": "The step's number.",
    "step_seconds": "The latest step time.",
    "summary": "What was found, in words.",
    "switch": "The switch.",
    "text": "The message, without its prefix.",
    "user": "The job's user.",
    "workload": "The scheduler's name for the job, such as `slurm-4711`.",
}


def markdown(text: str) -> str:
    """Turns a docstring or a help text into Markdown that shows it as it is."""
    parts = text.replace("``", "`").split("`")
    parts[::2] = [re.sub(r"([<*]|\[(?=.*\]\())", r"\\\1", part) for part in parts[::2]]
    return "`".join(parts)


def sentence(text: str) -> str:
    return markdown(text[:1].upper() + text[1:] + "." * (not text.endswith(".")))


def code(words: Iterable[object]) -> str:
    return ", ".join(f"`` {word} ``" if "`" in str(word) else f"`{word}`" for word in words)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def docstring(cls: type) -> str:
    return markdown(inspect.cleandoc(cls.__dict__.get("__doc__") or ""))


@cache
def own_comments(module: str) -> dict[tuple[str, str], str]:
    """Returns the comment of each field in a module, by its class and name."""
    source = inspect.getsource(sys.modules[module])
    lines, found = source.splitlines(), {}
    for cls in (node for node in ast.parse(source).body if isinstance(node, ast.ClassDef)):
        for field in (node for node in cls.body if isinstance(node, ast.AnnAssign)):
            first = field.lineno - 1
            while lines[first - 1].lstrip().startswith("#"):
                first -= 1
            above = " ".join(line.strip()[2:] for line in lines[first : field.lineno - 1])
            after = lines[field.end_lineno - 1][field.end_col_offset :].strip()[2:]
            found[cls.name, ast.unparse(field.target)] = above or after
    return found


def meaning(cls: type, name: str, annotation: object) -> str:
    """Describes a field and its fixed values. Exits if nothing describes it."""
    ours = (base for base in cls.__mro__ if base.__module__.startswith("fabricwatch"))
    comments = (own_comments(base.__module__).get((base.__name__, name)) for base in ours)
    if not (text := next(filter(None, comments), COMMON.get(name))):
        sys.exit(f"{inspect.getsourcefile(cls)}: {cls.__name__}.{name} needs a comment that describes it")
    values = [value for part in within(annotation) if get_origin(part) is Literal for value in get_args(part)]
    return sentence(text) + f" One of {code(values)}." * (len(values) > 1)


def within(annotation: object) -> Iterator[Any]:
    yield annotation
    for argument in get_args(annotation):
        yield from within(argument)


def nested(annotation: object, base: type) -> list[Any]:
    return [part for part in within(annotation) if inspect.isclass(part) and issubclass(part, base)]


def struct_tables(title: str, cls: type, seen: dict[type, str], skip: Sequence[str] = ()) -> Iterator[str]:
    """Yields a struct's table, and then one for each struct inside it that has not been shown yet."""
    rows, inner = [], []
    for field in msgspec.structs.fields(cls):
        if field.name in skip:
            continue
        text = meaning(cls, field.name, field.type)
        for part in nested(field.type, msgspec.Struct):
            if part in seen:
                text += f" As {seen[part]}."
            else:
                path = f"{title}.{field.name}".lstrip(".") + "[]" * (
                    list in map(get_origin, within(field.type))
                )
                seen[part] = f"`{path}`"
                inner.append((path, part))
        optional = "?" * (type(None) in get_args(field.type))
        rows.append((f"`{field.name}`{optional}", text))
    yield from filter(None, [title and f"### `{title}`", docstring(cls)])
    if cls.__struct_config__.array_like:
        yield "It is an array, in this order."
    yield table(("Field", "Meaning"), rows)
    for path, part in inner:
        yield from struct_tables(path, part, seen)


def event_kinds() -> Iterator[str]:
    shared, seen = events.Event.__struct_fields__, {}
    yield from struct_tables("", events.Event, seen)
    for kind in sorted(get_args(events.AnyEvent), key=lambda kind: kind.__struct_config__.tag):
        yield from struct_tables(kind.__struct_config__.tag, kind, seen, shared)


def document(cls: type) -> Callable[[], Iterator[str]]:
    return lambda: struct_tables("", cls, {events.Alert: "[the `alert` event](events.md#alert)"})


def row_fields(**rows: type) -> Callable[[], Iterator[str]]:
    return lambda: (part for name, cls in rows.items() for part in struct_tables(f"[[{name}]]", cls, {}))


def settings(title: str = "General", path: str = "", cls: type = config.Config) -> Iterator[str]:
    """Yields a section's table, and then those of the sections inside it."""
    shared, rows, inner = {config.Tls: "TLS", config.Secret: "Secrets"}, [], []
    for field in msgspec.structs.fields(cls):
        key, models = field.encode_name, nested(field.type, config.Section)
        default = "Required" if field.required else ""
        if not models and not default and field.default not in (None, ()):
            default = code([json.dumps(field.default, default=str)])
        if models and models[0] not in shared:
            is_list = get_origin(field.type) is tuple
            inner.append(
                (f"`[[{path}{key}]]`" if is_list else f"`[{path}{key}]`", f"{path}{key}.", models[0])
            )
            if not path:
                continue
        link = "".join(f" See [{shared[m]}](#{shared[m].lower()})." for m in models if m in shared)
        rows.append((f"`{path}{key}`", default, meaning(cls, field.name, field.type) + link))
    yield from filter(None, [f"## {title}", docstring(cls), table(("Setting", "Default", "Meaning"), rows)])
    for section in inner + [(name, "", model) for model, name in shared.items() if cls is config.Config]:
        yield from settings(*section)


def commands(name: str = "", command: Any = None) -> Iterator[str]:
    command = command or typer.main.get_command(app)
    if hasattr(command, "commands"):
        for word, member in command.commands.items():
            yield from commands(f"{name} {word}".strip(), member)
        return
    yield f"## `{name}`"
    yield markdown(inspect.cleandoc(command.help))
    context = typer.Context(command)
    records = filter(None, (parameter.get_help_record(context) for parameter in command.params))
    rows = [
        (code([re.sub(r" ?<list\[(Path|str)\]>", "", flag)]), markdown(" ".join(text.split())))
        for flag, text in records
    ]
    if rows:
        yield table(("Argument", "Meaning"), rows)


def scenarios() -> Iterator[str]:
    rows = [
        (code([name]), code(row.variants) * (len(row.variants) > 1), sentence(row.summary))
        for name, row in SCENARIOS.items()
    ]
    yield table(("Scenario", "Variants", "What happens"), rows)


def metrics(group: dict[str, families.Family]) -> Callable[[], list[str]]:
    rows = [
        (
            code([f"fabricwatch_{name}{'_total' * (kind == 'counter')}"]),
            kind,
            code(labels.split()),
            f"{text} {note}".strip(),
        )
        for name, (kind, text, labels, note) in group.items()
    ]
    return lambda: [table(("Metric", "Type", "Labels", "Meaning"), rows)]


def described(header: str, texts: dict[str, str], prefix: str = "") -> Callable[[], list[str]]:
    return lambda: [
        table((header, "Meaning"), [(code([prefix + name]), text) for name, text in texts.items()])
    ]


def causes() -> Iterator[str]:
    rows = [
        (
            code([name]),
            row.proof + " As a slowdown it never pages." * row.never_pages,
            row.names,
            f"`{row.owner}`, `{row.action}`",
        )
        for name, row in CAUSES.items()
    ]
    yield table(("Cause", "Proof", "Culprit", "Usual owner and action"), rows)


def parser_files(folder: str, section: str) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """Yields each file's heading with its opening comment, and its rows."""
    for path in sorted((shipped("parsers") / folder).glob("*.toml")):
        text = path.read_text()
        opening = " ".join(re.findall(r"# ?(.*)", re.match(r"(#.*\n)*", text)[0]))
        yield f"### `{folder}/{path.name}`\n\n{markdown(opening)}".strip(), tomllib.loads(text)[section]


def signatures() -> Iterator[str]:
    for heading, rows in parser_files("signatures", "signature"):
        yield heading
        yield table(
            ("Name", "Holds one of", "Role", "Meaning", "Next step"),
            [
                (
                    code([row.name]),
                    code(row.contains),
                    row.role + ", fatal" * row.fatal,
                    markdown(row.meaning),
                    markdown(row.next_step),
                )
                for row in msgspec.convert(rows, list[Signature])
            ],
        )


def progress_lines() -> Iterator[str]:
    kinds: dict[str, dict[str, None]] = {}
    for row in load_rows("progress", ProgressLine):
        if row.kind != "ignore":
            kinds.setdefault(row.trainer, {})[row.kind] = None
    yield table(
        ("Program", "What its lines tell"), [(code([name]), code(kinds[name])) for name in sorted(kinds)]
    )


def counter_names() -> Iterator[str]:
    sources = ("sysfs", "ethtool", "perfquery")
    names: dict[str, dict[str, list[str]]] = {}
    for row in load_rows("counter", CounterRow):
        for source in sources:
            names.setdefault(row.name, {}).setdefault(source, []).extend(getattr(row, source))
    rows = [(code([name]), *map(code, found.values())) for name, found in sorted(names.items())]
    yield table(("Canonical name", *sources), rows)


PARTS: dict[str, Callable[[], Iterable[str]]] = {
    "commands": commands,
    "scenarios": scenarios,
    "settings": settings,
    "causes": causes,
    "signatures": signatures,
    "progress-lines": progress_lines,
    "counter-names": counter_names,
    "port-metrics": metrics(families.PORTS),
    "job-metrics": metrics(families.JOBS),
    "sidecar-metrics": metrics(families.SIDECAR),
    "summary-metrics": metrics(families.SUMMARY),
    "watcher-metrics": metrics(families.WATCHER),
    "breakdown-metrics": described("Metric", breakdown.FAMILIES, "fabricwatch_breakdown_"),
    "losses": described("Reason", REASONS),
    "events": event_kinds,
    "diagnosis": document(Report),
    "review": document(Review),
    "breakdown": document(Breakdown),
    "acceptance": document(Acceptance),
    "comparison": document(Comparison),
    "archive": document(Archive),
    "findings": document(Findings),
    "message-rows": row_fields(signature=Signature, progress=ProgressLine),
    "counter-rows": row_fields(
        counter=CounterRow, exporter=ExporterRow, gnmi=GnmiRow, subscription=SubscriptionRow,
        sonic=SonicRow, otlp=OtlpRow, snmp=SnmpRow, nvue=NvueRow,
    ),
}  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description="Rewrites the generated parts of docs/reference/.")
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a page is stale")
    is_check = parser.parse_args().check
    for page in sorted(Path(__file__).with_name("reference").glob("*.md")):
        old = page.read_text()
        new = BLOCK.sub(
            lambda block: "\n".join([block[1], "\n\n".join(PARTS[block[2]]()), "", block[3]]), old
        )
        if new != old:
            if is_check:
                sys.exit(f"{page} is stale: run make reference")
            page.write_text(new)


if __name__ == "__main__":
    main()
