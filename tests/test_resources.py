import pytest

from fabricwatch.errors import FabricwatchError
from fabricwatch.parsing.tables import Signature
from fabricwatch.resources import load_rows, read_toml


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_toml_is_read_as_editors_save_it(encoding, end, tmp_path):
    (tmp_path / "a.toml").write_bytes(f"# café{end}a = 1{end}".encode(encoding))
    assert read_toml(tmp_path / "a.toml") == {"a": 1}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a = ", "not valid TOML"),
        ("#" * (2 << 20), "limit of 1 MiB"),
        ("a = " + "[" * 9999, "nested too deeply"),
        ("a = " + "9" * 9999, "not valid TOML"),
        ("[[signature]]", "needs 'version = 1'"),
        ("version = 1\n[[signatures]]", "unknown table 'signatures'"),
        ("version = 1\n[signature]", "double brackets"),
        ("version = 1\n[[signature]]\nname = 'a'\nrole = 'bad'\ncontains = ['ab']", "number 1: .*role"),
    ],
    ids=range(8),
)
def test_a_wrong_table_is_named(text, message, tmp_path):
    (tmp_path / "site.toml").write_text(text)
    with pytest.raises(FabricwatchError, match=f"site.toml: .*{message}"):
        load_rows("signature", Signature, [tmp_path])


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(FabricwatchError, match="is not a folder"):
        load_rows("signature", Signature, [tmp_path / "absent"])
