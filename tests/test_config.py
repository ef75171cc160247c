from datetime import UTC

import pytest

from fabricwatch.config import Config, Secret, load_config, split_address
from fabricwatch.errors import FabricwatchError


@pytest.fixture
def file(tmp_path):
    return tmp_path / "settings.toml"


def test_no_settings_are_needed():
    assert load_config() == Config()


def test_flags_beat_variables_which_beat_the_file(file, monkeypatch):
    file.write_text('timezone = "Asia/Tokyo"\n[stall]\nfloor = 7\nallowance = 70\n')
    monkeypatch.setenv("FABRICWATCH_CONFIG", str(file))
    monkeypatch.setenv("FABRICWATCH_STALL__FLOOR", "8")
    monkeypatch.setenv("FABRICWATCH_TIMEZONE", "Europe/Paris")
    config = load_config(flags={"timezone": "utc"})
    assert (config.zone, config.stall.floor, config.stall.allowance) == (UTC, 8, 70)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[stall]\nflor = 1", "stall.flor: unknown setting"),
        ("[stall]\nfloor = 0", "stall.floor: should be greater than 0"),
        ("[stall]\nfloor = true", "stall.floor: should be a number"),
        ("[stall]\nfloor = nan", "stall.floor: should be a finite number"),
        ("[ecn]\nratio = 10", "ecn.ratio: should be less than 1"),
        ("version = 2", "version: should be 1"),
        ('timezone = "../x"', "unknown time zone"),
        ('[run]\nlogs = "a.log"', "run.logs: should be a valid list"),
        ('[run]\nlisten = "9478"', "run.listen: should be HOST:PORT"),
        ('[run]\nalertmanager = ["ftp://me:hunter2@host"]', "should be an http:// or https:// URL"),
        ("_env_file = 'x'", "_env_file: unknown setting"),
    ],
)
def test_a_wrong_setting_is_named_in_one_line(file, text, message):
    file.write_text(text)
    with pytest.raises(FabricwatchError, match=message) as caught:
        load_config(file)
    assert str(caught.value).startswith(str(file))
    assert "\n" not in str(caught.value)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "message"),
    [("STALL__FLOOR", "FABRICWATCH_STALL__FLOOR: "), ("PARSER_DIRS", "write lists as JSON")],
)
def test_a_wrong_variable_is_named(name, message, monkeypatch):
    monkeypatch.setenv(f"FABRICWATCH_{name}", "soon")
    with pytest.raises(FabricwatchError, match=message):
        load_config()


def test_addresses():
    assert [split_address(text) for text in ("a:1", "[::1]:2", ":3")] == [("a", 1), ("::1", 2), ("", 3)]


def test_a_secret_comes_from_a_file_or_a_variable(file, monkeypatch):
    file.write_bytes(b"\xef\xbb\xbfone\r\n")
    monkeypatch.setenv("WORD", "two")
    assert (Secret(file=file).read(), Secret(env="WORD").read()) == ("one", "two")
    with pytest.raises(FabricwatchError, match="NO_SUCH_WORD is not set"):
        Secret(env="NO_SUCH_WORD").read()
