"""The native CUDA launch path, over a stand-in for the driver, so that it runs without a GPU too."""

import ctypes
import os
import shlex
import subprocess
import weakref
from pathlib import Path

import pytest

from gpunetio._runtime import _launch

PLAIN, CAPPED = 11, 12


class Kernel(_launch.Kernel):
    def _check_shape(self, grid, block, shared_mem, cooperative):
        return grid, 1, 1, block, 1, 1, shared_mem, cooperative


class Executor:
    """As much of one as the launcher calls."""

    def __init__(self, library):
        self.driver, self.callers, self.captured = ctypes.CDLL(str(library)), 0, []
        self.driver.take_log.restype = ctypes.c_char_p
        self.launcher = _launch.Launcher(self, lambda: self.callers, _launch.Launch, str(library), 1, 0, 1)
        self.launcher.is_watched = True
        parameters = [("i", 4, 0, "", lambda value: _launch.Argument(bytes(4), value), None)]
        self.kernel = Kernel(
            self.launcher, _launch.Owner(None, 0), _launch.Launch, Kernel, PLAIN, CAPPED, 256, parameters, "kernel"
        )

    def foreign_stream(self, stream):
        return stream

    def add_to_graph(self, launch):
        self.captured.append(launch)

    def raise_launch_error(self, cause):
        raise RuntimeError(cause)

    def log(self):
        return self.driver.take_log().decode()

    def word(self, name):
        return ctypes.c_int.in_dll(self.driver, name)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    library, source = tmp_path_factory.mktemp("driver") / "driver.so", Path(__file__).with_name("cuda_stand_in.cpp")
    subprocess.run([*shlex.split(os.getenv("CXX", "c++")), "-shared", "-fPIC", source, "-o", library], check=True)
    return library


@pytest.fixture
def cuda(built, tmp_path):
    (library := tmp_path / "driver.so").write_bytes(built.read_bytes())  # with state of its own
    executor = Executor(library)
    yield executor
    assert executor.word("unsafe_calls").value == 0  # each would spoil another thread's capture


def test_a_launch_goes_to_the_stream_that_it_should_and_after_the_right_ones(cuda):
    own = _launch.Stream(cuda.launcher, 5)
    cuda.kernel(1, 1, (1,), own)
    cuda.kernel(1, 1, (2,))
    assert cuda.log() == "5 runs 11(1) with 0;0 runs 11(2) with 0;"
    cuda.kernel(1, 1, (3,), own)
    cuda.kernel(1, 1, (4,), 6)
    assert cuda.log() == "5 waits for 0;5 runs 11(3) with 0;6 runs 11(4) with 0;"
    cuda.callers = 6, 7
    cuda.kernel(1, 1, (5,))
    assert cuda.log() == "7 waits for 6;7 runs 11(5) with 0;6 waits for 7;"


def test_a_launch_on_a_stream_of_our_own_joins_the_callers_capture(cuda):
    cuda.callers, (ctypes.c_int * 8).in_dll(cuda.driver, "capturing")[2] = 2, 1
    launch = cuda.kernel(1, 1, (1,), _launch.Stream(cuda.launcher, 5))
    assert (cuda.log(), cuda.captured, cuda.launcher.poll()) == ("2 runs 11(1) with 0;", [launch], 0)


def test_a_launchs_shape_picks_the_function_and_the_call(cuda):
    cuda.kernel(1, 256, (-1,), shared_mem=9)
    cuda.kernel(1, 257, (1,), cooperative=True)
    assert cuda.log() == "0 runs 11(-1) with 9;together 0 runs 12(1) with 0;"
    cuda.kernel._starts_early = True
    cuda.kernel(1, 1, (2,), 5, shared_mem=7)
    assert cuda.log() == "1 attribute 6=1 5 runs 11(2) with 7;"


def test_arguments_are_held_until_their_launch_ends_at_a_cost_that_ignores_the_backlog(cuda):
    class Value:
        pass

    values = [Value() for _ in range(10_000)]
    launches, values = [cuda.kernel(1, 1, (value,)) for value in values], list(map(weakref.ref, values))
    cuda.driver.finish(0, 9900)
    assert cuda.launcher.poll() == 9900
    assert [value() is None for value in values] == [True] * 100 + [False] * 9900
    cuda.word("queries").value = 0
    assert cuda.launcher.poll() == 9900
    cuda.driver.finish(0, 0)
    assert launches[-1]._ends_within(0)
    assert cuda.word("queries").value <= 3
    assert not any(value() for value in values)


def test_launches_that_nobody_waits_for_reuse_their_events(cuda):
    for _ in range(5000):
        cuda.kernel(1, 1, (1,))
        cuda.driver.finish(0, 0)
    assert cuda.word("events").value < 100


def test_the_drivers_errors_come_out_in_its_words(cuda):
    launch = cuda.kernel(1, 1, (1,))
    cuda.word("launch_error").value = cuda.word("query_error").value = 700
    with pytest.raises(RuntimeError, match=r"a planted error \(CUDA_ERROR_PLANTED\)"):
        cuda.kernel(1, 1, (1,))
    cuda.driver.finish(0, 0)
    assert (cuda.launcher.poll(), cuda.launcher.failed) == (0, [launch])
    assert "a planted error" in launch._fault
