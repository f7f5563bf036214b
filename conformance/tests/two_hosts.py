"""Runs `gpunetio conformance --listen` and `--connect` together, for any folder's tests.

Each end is the words that start the command, such as `["ip", "netns", "exec", "a", *COMMAND, "--backend", "x"]`."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

COMMAND = [sys.executable, "-m", "gpunetio_conformance"]
CROSSING = ("connector to listener", "listener to connector")

# Some of each of the team family's guarantees, unless WHOLE_SUITE=1.
_TEAM_TESTS = (
    "(each_kind_of_memory and long-all_reduce) or (any_alignment and network-all_to_all) or (whatever_the_size and "
    "groups-float32) or (third_rank and network-kernel) or (a_ring and groups-long) or (ranks_that_differ and "
    "network-type) or (a_death and network-kill) or the_backend_joins"
)
TEAM_CHOICE = [] if os.environ.get("WHOLE_SUITE") == "1" else ["-k", _TEAM_TESTS]


@dataclass
class End:
    process: subprocess.Popen
    log: Path
    report_path: Path

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    @property
    def report(self):
        assert self.report_path.exists(), self.output
        return json.loads(self.report_path.read_text())

    def await_output(self, pattern, seconds=280):
        deadline, pause = time.monotonic() + seconds, 0.05
        while True:
            over = self.process.poll() is not None or time.monotonic() > deadline
            if found := re.search(pattern, self.output):
                return found
            assert not over, self.output
            time.sleep(pause := min(1.1 * pause, 2))  # under emulation, each look is costly

    def address(self):
        return self.await_output(r"Listening at (\S+)\n")[1]


@contextlib.contextmanager
def started(command, folder, name, variables=None):
    """Leaves NAME.log and NAME.json in `folder`."""
    log, report = Path(folder, f"{name}.log"), Path(folder, f"{name}.json")
    words, environment = [*map(str, command), "--report", report], os.environ | (variables or {})
    with log.open("wb") as output, subprocess.Popen(words, stdout=output, stderr=output, env=environment) as process:
        try:
            yield End(process, log, report)
        finally:
            process.kill()


def run_both(listener, connector, folder, *, host="127.0.0.1", variables=None, seconds=280):
    """Returns both ends once they have exited. The connector's words choose the tests."""
    with (
        started([*listener, "--listen", f"{host}:0"], folder, "listener", variables) as listening,
        started([*connector, "--connect", listening.address()], folder, "connector", variables) as connecting,
    ):
        connecting.process.wait(seconds)
        assert connecting.process.returncode != 2, connecting.output
        listening.process.wait(60)
    return listening, connecting


def agreed_report(*ends, status=0):
    """Checks that both ends exited with `status` and came to one verdict, and returns it."""
    for end in ends:
        assert end.process.returncode == status, "\n".join(end.output[-15_000:] for end in ends)
    return same_report(*(end.report for end in ends))


def same_report(one, other):
    for key in ("passed", "objections", "seed", "strict", "ends"):
        assert one[key] == other[key], key
    assert _outcomes(one) == _outcomes(other)
    return one


def passed(report, direction):
    return [test for test in report["tests"] if (test["direction"], test["outcome"]) == (direction, "passed")]


def covered(report, direction):
    """The guarantees and capabilities that have a test that passed in that direction."""
    return {name for test in passed(report, direction) for name in (*test["guarantees"], *test["capabilities"])}


def _outcomes(report):
    return {(test["name"], test["direction"]): (test["outcome"], test["message"]) for test in report["tests"]}
