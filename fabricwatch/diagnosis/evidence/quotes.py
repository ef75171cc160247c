"""Turns events into evidence. Frequent events keep no text of their own, so they are put into words."""

from collections.abc import Callable
from typing import Any

from fabricwatch import events as e
from fabricwatch.verdict import Evidence

Quotable = e.Event | Evidence


def _counter(event: e.Counter) -> str:
    names = (event.host or event.switch, event.device or event.port, event.name)
    return f"{' '.join(filter(None, names))} {event.value}"


def _link(event: e.Link) -> str:
    state = "stormed" if event.stormed else "up" if event.up else "down"
    if event.speed and event.up is not False:
        state = f"{event.speed * 8 / 1e9:g} Gb/s"
    return f"{event.host or event.switch} {event.device or event.port}: {state}"


def _serving(event: e.Serving) -> str:
    if event.tokens_per_second is None:
        return f"{event.server} is running"
    requests = "" if event.requests is None else f" for {event.requests} requests"
    return f"{event.server} made {event.tokens_per_second:g} tokens a second{requests}"


def _timing(event: e.Timing) -> str:
    return f"{event.op} {event.seq} of {event.comm_id}, rank {event.comm_rank}: {event.duration * 1e6:.0f} us"


_WORDS: dict[type, Callable[[Any], str]] = {
    e.Collective: lambda call: f"{call.op}: count {call.count} datatype {call.datatype} comm {call.comm}",
    e.Timing: _timing,
    e.P2pTiming: _timing,
    e.CallTiming: _timing,
    e.Communicator: lambda comm: f"comm {comm.comm} rank {comm.comm_rank} nranks {comm.nranks}: {comm.state}",
    e.Setup: lambda fact: f"{fact.host or 'NCCL'} {fact.name}: {fact.value}",
    e.Channel: lambda leg: f"{leg.sender} -> {leg.receiver} via {leg.transport}/{leg.device_index}",
    e.Step: lambda step: f"step {step.step}" if step.step is not None else "a step",
    e.Serving: _serving,
    e.Counter: _counter,
    e.Buffer: lambda queue: f"{queue.switch}:{queue.port} {queue.name} {queue.value}",
    e.Link: _link,
    e.Gpu: lambda gpu: (
        f"{gpu.host} GPU {gpu.index}: utilisation {gpu.utilisation}, throttled {gpu.throttled}"
    ),
    e.Liveness: lambda seen: (
        f"process {seen.pid} on {seen.host} is {seen.state or ('alive' if seen.alive else 'gone')}"
    ),
}


def quote(item: Quotable, note: str = "") -> Evidence:
    """Returns evidence for an event, with a note on what it shows."""
    words = _WORDS.get(type(item))
    return Evidence(item.source, item.line, words(item) if words else getattr(item, "text", ""), note)
