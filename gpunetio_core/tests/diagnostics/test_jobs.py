"""gpunetio explain, on the dumps of ranks in processes of their own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from .support import explained, until

pytestmark = pytest.mark.slow
JOB = Path(__file__).with_name("job.py")


@pytest.fixture
def run_job(tmp_path):
    def run(size, fault):
        folder, environment = tmp_path / "dumps", os.environ | {"GPUNETIO_DUMP_DIR": str(tmp_path / "dumps")}
        commands = ([sys.executable, JOB, tmp_path / "store", str(rank), str(size), fault] for rank in range(size))
        ranks = [subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) for command in commands]
        try:
            for process in ranks[:3] + ranks[4:]:
                assert process.wait(250) == 1
            if fault in ("sleeps", "torch"):  # as a launcher would, but only once it has stood still
                until(lambda: any("sleep" in _line_in(path) for path in folder.glob("rank-3-*")))
        finally:
            for process in ranks:
                process.kill()
                process.wait()
        return folder

    return run


def _line_in(path):
    stack = json.loads(path.read_text())["stack"]
    return (
        JOB.read_text().split("\n")[int(stack[-1].split(":")[1].split()[0]) - 1]
        if stack and "job.py" in stack[-1]
        else ""
    )


def test_the_rank_that_skips_a_call_is_named_with_the_call(run_job, capsys):
    findings, text = explained(capsys, run_job(8, "skips"))
    print(text)
    assert findings[0][1] == [3]
    assert "collective 7 of the team (all_reduce of 4096 bytes, sum of float32)" in text.split("\n")[0]
    assert findings[1:] == [("waited", [0, 1, 2, 4, 5, 6, 7])]


def test_a_rank_that_sleeps_is_named_with_its_line(run_job, capsys):
    findings, text = explained(capsys, run_job(4, "sleeps"))
    assert findings == [("skipped", [3]), ("waited", [0, 1, 2])]
    assert "rank 3 never entered barrier 2 of the team" in text
    assert "job.py" in text


def test_a_rank_that_was_killed_is_named(run_job, capsys):
    findings, text = explained(capsys, run_job(4, "dies"))
    assert findings == [("absent", [3]), ("waited", [0, 1, 2])]
    assert "collective 8 of the team (broadcast" in text
    assert "killed or stopped" in text


def test_a_chain_is_followed_through_pytorchs_groups(run_job, capsys):
    findings, text = explained(capsys, run_job(4, "torch"))
    print(text)
    assert findings[0] == ("skipped", [3])
    assert "rank 3 never entered collective 1 of the subteam of ranks 2, 3 (all_reduce of 32 bytes)" in text
    assert {kind for kind, _ in findings[1:]} == {"waited"}
    assert sorted(rank for _, ranks in findings[1:] for rank in ranks) == [0, 1, 2]
