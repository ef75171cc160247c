import os

import pytest

from fabricwatch.sources.logs.tail_glob import Listing

FILES = [".hidden.log", "a.log", "b.txt", "run[1]/e.log", "sub/c.log", "sub/deep/d.log"]


@pytest.mark.parametrize(
    ("glob", "names"),
    [
        ("*.log", ["a.log"]),
        ("~/*.log", ["a.log"]),
        (".*", [".hidden.log"]),
        ("sub/*", ["sub/c.log"]),
        ("s*/*/?.log", ["sub/deep/d.log"]),
        ("**/*.log", ["a.log", "run[1]/e.log", "sub/c.log", "sub/deep/d.log"]),
        ("**", FILES[1:]),
        (".", FILES),
        ("run[1]/*.log", ["run[1]/e.log"]),
        ("missing/*.log", []),
    ],
)
def test_globs_name_each_file_once_despite_a_symlink_loop(tmp_path, monkeypatch, glob, names):
    for name in FILES:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "sub/deep/loop").symlink_to(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    listing = Listing([glob])
    assert listing.paths == [os.path.join(tmp_path, name) for name in names]
    assert listing.errors == {}
