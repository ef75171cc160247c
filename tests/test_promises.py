"""What a release offered, and what users stored with it, still works. The samples are never rewritten."""

import gzip
import json
import os
import re
import shutil
from pathlib import Path
from typing import get_args

import msgspec
import pytest
import typer

import fabricwatch
from fabricwatch import events as e
from fabricwatch.accept.document import Acceptance
from fabricwatch.baseline.compare import Comparison
from fabricwatch.breakdown import metrics as breakdown
from fabricwatch.breakdown.document import Breakdown
from fabricwatch.causes import CAUSES
from fabricwatch.cli import app
from fabricwatch.config import Config, Section, load_config
from fabricwatch.daemon import snapshot
from fabricwatch.drivers.analysis import Analysis
from fabricwatch.engine import Engine
from fabricwatch.metrics.families import FAMILIES
from fabricwatch.parsing.tables import Tables
from fabricwatch.resources import read_toml, shipped
from fabricwatch.review.document import Review
from fabricwatch.verdict import Report

DATA = Path(__file__).parent / "data"


def flags(command, path=""):
    yield from (f"{path}{flag}" for option in command.params for flag in option.opts if flag.startswith("-"))
    for name, inner in getattr(command, "commands", {}).items():
        yield path + name
        yield from flags(inner, f"{path}{name} ")


def keys(schema, definitions, path=""):
    """The dotted paths of a JSON schema."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    for inner in (*schema.get("anyOf", ()), *filter(None, [schema.get("items")])):
        yield from keys(inner, definitions, path)
    for name, inner in schema.get("properties", {}).items():
        yield path + name
        yield from keys(inner, definitions, f"{path}{name}.")


def setting_names(hint, path=""):
    for inner in get_args(hint):
        yield from setting_names(inner, path)
    for field in msgspec.structs.fields(hint) if isinstance(hint, type) and issubclass(hint, Section) else ():
        yield path + field.encode_name
        yield from setting_names(field.type, f"{path}{field.encode_name}.")


def surface():
    def of(schema):
        return keys(schema, schema["$defs"])

    events = {kind.__struct_config__.tag: msgspec.json.schema(kind) for kind in get_args(e.AnyEvent)}
    found = {
        "python": fabricwatch.__all__,
        "commands": flags(typer.main.get_command(app)),
        "settings": setting_names(Config),
        "events": (f"{kind}.{key}" for kind, schema in events.items() for key in of(schema)),
        "diagnosis": of(msgspec.json.schema(Report)),
        "review": of(msgspec.json.schema(Review)),
        "causes": CAUSES,
        "acceptance": of(msgspec.json.schema(Acceptance)),
        "comparison": of(msgspec.json.schema(Comparison)),
        "breakdown": of(msgspec.json.schema(Breakdown)),
        "metrics": [*FAMILIES, *(f"breakdown_{name}" for name in breakdown.FAMILIES)],
        "rules": re.findall(r"- (?:alert|record): (\S+)", (shipped("alerts") / "rules.yml").read_text()),
    }
    return {area: sorted(set(names)) for area, names in found.items()}


def test_no_public_name_has_gone_and_each_new_one_is_listed():
    found, listed = surface(), json.loads((DATA / "surface.json").read_text())
    assert {area: set(names) - set(found[area]) for area, names in listed.items()} == {
        a: set() for a in listed
    }
    if os.environ.get("REWRITE_GOLDEN"):
        (DATA / "surface.json").write_text(json.dumps(listed := found, indent=0) + "\n")
    assert found == listed, "if the new names are meant to be public, run make golden"


def missing(stored, kept, path=""):
    """The places in what was stored whose values were not kept."""
    if isinstance(stored, dict) and isinstance(kept, dict):
        return [at for key, value in stored.items() for at in missing(value, kept.get(key), f"{path}/{key}")]
    if isinstance(stored, list) and isinstance(kept, list) and len(kept) >= len(stored):
        if all(isinstance(value, str) for value in stored):  # may be a set
            return [] if set(stored) <= set(kept) else [path]
        return [at for n, value in enumerate(stored) for at in missing(value, kept[n], f"{path}/{n}")]
    return [] if stored == kept else [path]


def test_settings_of_version_one_keep_their_values():
    loaded = json.loads(msgspec.json.encode(load_config(DATA / "config-v1.toml"), enc_hook=str))
    assert not missing(read_toml(DATA / "config-v1.toml"), loaded)


def test_parser_tables_of_version_one_are_used():
    tables = Tables([DATA / "parsers-v1"])
    assert tables.signatures.match("shard is unreadable")[0].name == "dataset_gone"
    assert tables.progress.match("tick 7 in 2.5 ms")[1] == {"step": "7", "ms": "2.5"}


def test_events_of_version_one_are_all_read_back():
    stored = [json.loads(line) for line in (DATA / "events-v1.jsonl").read_text().splitlines()]
    analysis, read = Analysis(Config()), []
    analysis.read([DATA / "events-v1.jsonl"], read.extend)
    concluded = ("alert", "slow_collective")
    kept = [event for event in json.loads(msgspec.json.encode(read)) if event["kind"] not in concluded]
    assert not analysis.tally.problems
    # The global rank is worked out again, from Init lines that this sample has only one of.
    lost = missing([event for event in stored if event["kind"] not in concluded], kept)
    assert [place for place in lost if not place.endswith("/rank")] == []


def test_events_of_a_later_version_are_refused_by_name(tmp_path):
    event = json.loads((DATA / "events-v1.jsonl").read_text().splitlines()[0])
    (tmp_path / "events").write_text(json.dumps(event | {"schema": 2}) + "\n")
    analysis = Analysis(Config())
    analysis.read([tmp_path / "events"], lambda events: None)
    assert not analysis.recognised
    assert "from a newer fabricwatch" in analysis.notes()[-1]


@pytest.fixture
def stored_state(tmp_path):
    with gzip.open(DATA / "state-v1.json.gz") as packed, open(tmp_path / "state.json", "wb") as plain:
        shutil.copyfileobj(packed, plain)
    return tmp_path / "state.json"


def test_state_of_version_one_opens_whole_and_gives_its_verdicts(stored_state):
    store = snapshot.Store(stored_state.parent, pytest.fail)
    loaded = store.load(lambda state: None)
    assert not missing(json.loads(stored_state.read_text()), json.loads(msgspec.json.encode(loaded)))
    engine = Engine(Config(), Tables(), loaded.state)
    assert not engine.tick(loaded.state.now)  # no alert fires anew or resolves
    assert {incident.cause for incident in engine.report().incidents} == {
        "rank_missing",
        "unknown",
        "network_congestion",
    }


def test_state_saved_again_keeps_the_switch_queue_that_was_congested(stored_state):
    state = msgspec.json.decode(stored_state.read_bytes(), type=snapshot.Snapshot).state
    again = msgspec.json.decode(snapshot.encode([], state), type=snapshot.Snapshot).state
    assert again.ports.hot - again.ports.troubled
    assert again.ports.hot <= again.ports.ports.keys()
