"""The findings as text. From the settings on, every line is one that a shell accepts."""

import textwrap
from collections.abc import Iterator

from rich.text import Text

from fabricwatch.doctor.findings import Device, Findings
from fabricwatch.errors import plain

WIDTH = 80
_SECTIONS = (("ok", "Can see", "bold green"), ("blind", "Blind", "bold yellow"), ("note", "Notes", "bold"))


def _wrapped(text: str, first: str, rest: str, style: str = "") -> Iterator[Text]:
    lines = textwrap.wrap(
        plain(text), WIDTH, initial_indent=first, subsequent_indent=rest, break_long_words=False,
        break_on_hyphens=False,
    )  # fmt: skip
    return (Text(line, style) for line in lines)


def _device(device: Device) -> str:
    state = {True: "up", False: "down", None: "state unknown"}[device.up]
    facts = [
        device.link_layer or "link layer unknown",
        device.netdev,
        state,
        f"{len(device.counters)} counters",
    ]
    return f"  {device.device}:{device.port}  {', '.join(filter(None, facts))}"


def lines(findings: Findings) -> Iterator[Text]:
    yield Text(plain(f"fabricwatch doctor on {findings.host}"), "bold")
    if findings.devices:
        yield Text("\nRDMA ports:", "bold")
        yield from (Text(plain(_device(device))) for device in findings.devices)
    for state, title, style in _SECTIONS:
        if checks := [check for check in findings.checks if check.state == state]:
            yield Text(f"\n{title}:", style)
        for check in checks:
            yield from _wrapped(check.text, f"  {check.name:<15}", " " * 17)
    yield Text("\nIn this shell's environment:", "bold")
    yield from (Text(plain(f"  {name}={value}")) for name, value in findings.environment.items())
    if not findings.environment:
        yield Text("  no NCCL_* or TORCH_* variable")
    version = f"NCCL {findings.nccl_version}" if findings.nccl_version else "a recent NCCL"
    if not findings.settings:
        yield Text(f"\n# Nothing to add for {version}.", "bold")
        return
    yield Text(f"\n# Add to the environment of the job, for {version}:", "bold")
    for setting in findings.settings:
        yield Text("")
        yield from _wrapped(setting.buys, "# Buys: ", "#       ", "dim")
        yield from _wrapped(setting.cost, "# Cost: ", "#       ", "dim")
        yield from (Text(plain(line)) for line in setting.lines)
