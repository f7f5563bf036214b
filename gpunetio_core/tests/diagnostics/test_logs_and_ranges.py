"""Python's logging, and NVTX."""

import importlib.util
import logging
import subprocess
from pathlib import Path

from .support import kernels, local, wait_quietly

PROGRAM = """
import gpunetio
with gpunetio.open("rdma", executor="cpu", timeout=0.1) as device:
    gpunetio.compile('extern "C" __global__ void nothing() {}', device).nothing(1, 1).wait()
    try:
        device.signals().wait(0, 1)
    except gpunetio.WaitTimeout:
        pass
"""


def test_the_control_path_logs_and_the_data_path_does_not(caplog):
    caplog.set_level(logging.DEBUG, "gpunetio")
    with local(2, timeout=1) as teams:
        module, x = kernels(teams[0].device), [team.alloc(4, "float32") for team in teams]
        count = len(caplog.records)
        wait_quietly(module.sum_then_meet(1, 32, (team, x[team.rank], 3, True)) for team in teams)
        assert len(caplog.records) == count
        wait_quietly([teams[0].barrier()])
    for words in ("Opened device", "Connected Queue", "Registered 16 bytes", "kernels.cu is ready", "has ranks 0, 1"):
        assert words in caplog.text
    assert "A call on rank 0 failed: barrier 2" in caplog.text
    assert "Closed rank 1" in caplog.text


def test_nothing_is_printed_unless_logging_is_set_up(run_python):
    result = run_python(PROGRAM)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_a_profiler_gets_a_range_for_each_compile_and_launch(run_python, tmp_path, missing_tool):
    if not importlib.util.find_spec("nvtx"):
        missing_tool("pip install nvtx")
    library = tmp_path / "profiler.so"
    subprocess.run(["c++", "-shared", "-fPIC", Path(__file__).with_name("profiler.cpp"), "-o", library], check=True)
    result = run_python(PROGRAM, NVTX_INJECTION64_PATH=library)
    assert result.stderr == ""
    ranges = ["push compile kernel.cu", "pop", "push nothing", "pop"]
    assert result.stdout.splitlines() == [f"gpunetio: {one}" for one in ranges]
