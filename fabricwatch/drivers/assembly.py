"""Builds the engine with what the settings say about the cluster: its wiring and its baseline."""

from fabricwatch.config import Config
from fabricwatch.engine import Engine
from fabricwatch.parsing.tables import Tables
from fabricwatch.sources.switch.wiring import read_wiring
from fabricwatch.state.state import State


def build_engine(config: Config, tables: Tables, state: State | None = None) -> Engine:
    engine = Engine(config, tables, state)
    engine.wire(list(read_wiring(config.wiring)) if config.wiring else ())
    if config.baseline.archive:
        from fabricwatch.archive.expected import load_expected

        engine.expect(load_expected(config.baseline.archive).lookup)
    return engine
