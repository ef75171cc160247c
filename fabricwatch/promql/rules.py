"""Writes the Prometheus rule file for a configuration, and finds the runbooks."""

import json
import textwrap
from collections.abc import Iterator

from fabricwatch.config import Config
from fabricwatch.errors import FabricwatchError, reason
from fabricwatch.promql.rule_parts import Alert, Record, duration
from fabricwatch.promql.rule_table import groups
from fabricwatch.resources import shipped

HEADER = """\
# Written by `fabricwatch rules`. To change a threshold, change the settings and run it again.
# Needs Prometheus 2.42 or later, and at least four scrapes in every {window} s.
groups:"""


def render_rules(config: Config) -> str:
    """The rule file, as YAML."""
    lines = [HEADER.format(window=config.prometheus.window)]
    for group in groups(config):
        lines += ["", *_comment(group.note, "  "), f"  - name: {group.name}"]
        lines += [f"    interval: {duration(group.interval)}"] * bool(group.interval) + ["    rules:"]
        for position, rule in enumerate(group.rules):
            lines += [""] if position else []
            lines += _comment(rule.note, " " * 6)
            lines += [" " * 6 + line for line in _rule(rule)]
    return "\n".join(lines) + "\n"


def runbook(name: str) -> str:
    """The Markdown page of an alert."""
    pages = {path.stem: path for path in (shipped("alerts") / "runbooks").glob("*.md")}
    if name not in pages:
        raise FabricwatchError(f"no runbook for {name!r}; choose from {', '.join(sorted(pages))}")
    try:
        return pages[name].read_text(encoding="utf-8")
    except OSError as error:
        raise FabricwatchError(f"cannot read {pages[name]}: {reason(error)}") from None


def _rule(rule: Alert | Record) -> Iterator[str]:
    yield f"- {'alert' if isinstance(rule, Alert) else 'record'}: {rule.name}"
    yield "  expr: |-"
    yield from ("    " + line for line in textwrap.dedent(rule.expr).strip().split("\n"))
    if isinstance(rule, Record):
        return
    if rule.for_:
        yield f"  for: {duration(rule.for_)}"
    if rule.keep_firing_for:
        yield f"  keep_firing_for: {duration(rule.keep_firing_for)}"
    yield "  labels:"
    yield f"    severity: {rule.severity}"
    if rule.exporter:
        yield f"    exporter: {rule.exporter}"
    yield "  annotations:"
    yield f"    summary: {json.dumps(rule.summary)}"
    yield "    description: >-"
    yield from ("      " + line.strip() for line in rule.description.strip().split("\n"))
    if rule.next_step:
        yield "    next_step: >-"
        yield from ("      " + line.strip() for line in rule.next_step.split("\n"))
    yield f"    runbook: fabricwatch rules --runbook {rule.name}"


def _comment(text: str, indent: str) -> list[str]:
    return textwrap.wrap(text, 100, initial_indent=indent + "# ", subsequent_indent=indent + "# ")
