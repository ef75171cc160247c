"""What a crash or a hang cost, and the time sheet that it is worked out from."""

import pytest

from fabricwatch.events import Checkpoint, Evaluation, Step
from fabricwatch.state.timesheet import Timesheet
from support.logs import OOM, analyse
from support.scenes import Job, stamp, steps, timeout


def save(number, began, ended=None):
    lines = [f"{stamp(began)} saving checkpoint at iteration {number} to /ckpt"]
    return (
        [*lines, f"{stamp(ended)} successfully saved checkpoint from iteration {number}"] if ended else lines
    )


def harm(tmp_path, lines):
    started = [line for own in Job().files.values() for line in own]
    (tmp_path / "job.log").write_text("\n".join([*started, *lines, ""]))
    return analyse(tmp_path / "job.log")[1].incidents[0].harm


def test_a_hang_costs_its_wait_and_the_work_since_the_last_checkpoint(tmp_path):
    lines = [*steps(50, 10), *save(50, 500, 540), *steps(20, 10, start=540, first=51)]
    found = harm(tmp_path, [*lines, *(f"{stamp(1340)} {timeout(rank)}" for rank in range(3))])
    assert (found.hang_seconds, found.redone_seconds) == pytest.approx((600, 200), abs=0.01)
    assert found.gpu_hours == pytest.approx(800 * 4 / 3600, abs=1e-3)
    assert str(found) == (
        "13 min and 0.89 GPU-hours: 10 min without progress, and 3 min of work that no checkpoint holds"
    )


def test_a_save_that_never_ended_holds_nothing(tmp_path):
    lines = [*steps(50, 10), *save(50, 500, 540), *steps(20, 10, start=540, first=51), *save(70, 740)]
    assert harm(tmp_path, [*lines, f"{stamp(1340)} {timeout(1)}"]).redone_seconds == pytest.approx(200, abs=1)


@pytest.mark.parametrize(("count", "lost"), [(20, 201), (500, 1800)])
def test_without_checkpoint_lines_a_crash_is_assumed_to_lose_half_an_hour_at_most(tmp_path, count, lost):
    found = harm(tmp_path, [*steps(count, 10), f"{stamp(10 * count + 1)} [rank2]: {OOM}"])
    assert (found.seconds, found.hang_seconds, found.assumed) == (lost, 0, True)


def test_a_timeout_with_no_stamp_still_says_how_long_it_waited(tmp_path):
    assert harm(tmp_path, [timeout(1)]).hang_seconds == pytest.approx(600, abs=0.01)


def test_a_crash_that_nothing_dates_has_no_figure(tmp_path):
    (tmp_path / "job.log").write_text(f"[rank2]: {OOM}\n")
    assert analyse(tmp_path / "job.log")[1].incidents[0].harm is None


def sheet(*lines):
    """Each line is a time and a step's number, with its duration if stated; or a time, a kind and a state."""
    found = Timesheet()
    for time, what, *rest in lines:
        if what in (Checkpoint, Evaluation):
            found.announce(what(time, None, "log", 1, rest[0], ""), time)
        else:
            found.add_steps([(Step(time, None, "log", 1, "any", what, None, *rest), time)])
    return found


def run(first, last, start, seconds=10):
    return [(start + (n - first + 1) * seconds, n) for n in range(first, last + 1)]


def test_a_pause_that_nothing_announces_is_not_work():
    assert sheet(*run(1, 20, 100), *run(21, 40, 1000)).main.total == 400


def test_a_compilation_after_the_first_step_is_not_work():
    assert sheet((110, 1), *run(2, 40, 700)).main.total == pytest.approx(400)


def test_only_the_part_of_a_save_that_blocks_training_counts():
    found = sheet(
        *run(1, 20, 100), (301, Checkpoint, "begin"), *run(21, 30, 304), (405, Checkpoint, "end"), *run(31, 40, 404)
    )  # fmt: skip
    assert (found.seconds_in("save"), found.main.total, found.main.saved) == (4, 400, 200)


def test_a_pause_with_one_end_logged_is_what_its_step_took_in_excess():
    found = sheet(*run(1, 20, 100), (0, Evaluation, "end"), *run(21, 40, 360))
    assert (found.seconds_in("evaluation"), found.main.total) == (60, 400)


def test_stamps_in_whole_seconds_add_up_for_quick_steps():
    assert sheet(*((100 + n // 10, n) for n in range(1, 1001))).main.total == pytest.approx(100, abs=1)


def test_steps_with_no_time_count_once_by_their_stated_duration():
    lines = [(0, n, 2.0) for n in range(10, 101, 10)]
    assert sheet(*lines, *lines).main.total == 200
    assert sheet(*(line[:2] for line in lines)).main.total == 0
