"""The order of the tables, and users' own rows."""

import pytest

from fabricwatch.errors import FabricwatchError
from fabricwatch.parsing.tables import Tables
from fabricwatch.resources import read_toml
from support.logs import ROOT, read, tables


@pytest.mark.parametrize(("section", "table"), [("signature", "signatures"), ("progress", "progress")])
def test_the_shipped_files_are_tried_in_the_order_of_their_numbers(section, table):
    files = sorted((ROOT / "parsers" / table).iterdir(), key=lambda path: int(path.name[:2]))
    assert len({path.name[:2] for path in files}) == len(files)
    written = [row["contains"] for path in files for row in read_toml(path)[section]]
    assert [row.contains for row in getattr(tables(), table).rows] == written


def test_a_users_rows_come_first(tmp_path):
    (tmp_path / "site.toml").write_text(
        "version = 1\n[[progress]]\ntrainer = 'ours'\nkind = 'step'\ncontains = ['tick']\n"
        "pattern = 'tick (?P<step>\\S+) in (?P<ms>\\S+)'\n"
        "[[signature]]\nname = 'expected'\nrole = 'harmless'\ncontains = ['ValueError: retry']\n"
    )
    events = read("tick 1,200 in 250", "tick x in nan", "ValueError: retry", known=Tables([tmp_path]))
    assert [(event.step, event.duration) for event in events] == [(1200, 0.25), (None, None)]


def test_a_wrong_pattern_is_named(tmp_path):
    (tmp_path / "site.toml").write_text(
        "version = 1\n[[signature]]\nname = 'a'\nrole = 'hint'\ncontains = ['ab']\npattern = '(x'"
    )
    with pytest.raises(FabricwatchError, match=r"'\(x'"):
        Tables([tmp_path])
