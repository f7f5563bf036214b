"""For the check_*.py files, which test_guest.py runs inside the guest."""

import contextlib
import os
import subprocess

import pytest


@pytest.fixture(autouse=True)
def proxy_on_rxe0(monkeypatch):
    # These tests take links down, which must never happen to a real machine's.
    if os.environ.get("RESULTS") != "/dev/job/results":
        pytest.skip("runs only inside the guest: python backends/verbs_open/tests/guest/run.py python -m pytest FILE")
    monkeypatch.setenv("GPUNETIO_BACKENDS__VERBS_OPEN__DRIVER", "proxy")
    monkeypatch.setenv("GPUNETIO_BACKENDS__VERBS_OPEN__ACK_TIMEOUT", "17")  # a lost peer takes 4 s
    monkeypatch.setenv("GPUNETIO_RDMA__NIC", "rxe0:1")


@pytest.fixture
def start():
    """Starts programs, with pipes to and from them, and kills those that outlive the test."""
    with contextlib.ExitStack() as started:

        def start(*command, text=True, **variables):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = subprocess.Popen(list(map(str, command)), text=text, env=os.environ | variables, **pipes)
            started.enter_context(process)
            started.callback(process.kill)
            return process

        yield start
