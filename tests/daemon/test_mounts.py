from fabricwatch.daemon import mounts
from fabricwatch.sources.logs.tail import Claims, Position, Tailer


def test_globs_and_positions_are_sorted_by_file_system(monkeypatch):
    monkeypatch.setattr(mounts, "device_of", lambda path: 2 if "nfs" in path.parts else 1)
    globs = ["/a/*.log", "/a/nfs/*.log", "/b/one.log", "/c/**/*.log", "/c/nfs/*.out"]
    positions = [Position(path, 0, 0, 0, 1, 0, 0) for path in ("/a/x.log", "/a/nfs/x.log", "/c/nfs/x.log")]
    assert mounts.by_mount(globs, positions) == [
        (["/a/*.log", "/b/one.log", "/c/**/*.log", "/c/nfs/*.out"], [positions[0], positions[2]]),
        (["/a/nfs/*.log"], [positions[1]]),
    ]


def test_a_file_that_two_tailers_reach_is_read_by_one(tmp_path):
    (tmp_path / "a.log").write_text("line\n")
    (tmp_path / "b.link").symlink_to(tmp_path / "a.log")
    claims = Claims(2)
    tailers = [Tailer([f"{tmp_path}/{glob}"], problem=print, claims=claims) for glob in ("*.log", "*.link")]
    assert [chunk.data for now in (0, 10) for tailer in tailers for chunk in tailer.poll(now)] == [b"line\n"]
    for tailer in tailers:
        tailer.close()
