"""Runs the threaded native code under ThreadSanitizer and AddressSanitizer, driven by the conformance suite.

Every extension and every kernel is instrumented. Python is not, so the sanitizer's runtime is preloaded into it."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = [pytest.mark.thorough, pytest.mark.timeout(1800)]

ROOT = Path(__file__).parents[2]
NATIVE = Path(__file__).parent / "native"
SANITIZERS = {"thread": ("thread", "libtsan.so"), "address": ("address,undefined", "libasan.so")}
SUPPRESSIONS = """
# Python reads and sets a running kernel's words by plain copies, as it does on a GPU. Only those copies go unchecked.
race:_cffi_memcpy
called_from_lib:libffi.so
called_from_lib:_multiarray_umath
# glibc frees a detached thread's storage under a lock that the sanitizer cannot see.
race:_dl_deallocate_tls
"""

# ThreadSanitizer counts each fiber as a thread, so these leave out the tests with thousands.
RDMA = """
    test_reads.py test_lifetimes test_failures both_ends_put put_signal_moves receives_match late_receive
    too_long_for_its running_kernel_reads late_post never_lands_again puts_reach_another peer_that_has_died
    on_different_streams on_one_stream_run on_a_stream_each its_own_outcome dropped_buffer
"""
DMA = "kernel_reads_back a_long_copy test_tickets read_past_the_end closed_file_is_not its_own_outcome"
DMA_ENDINGS = "no_byte_moves_after abort_ends_long closing_a_buffer_under_way no_byte_reaches_a_file"
ETH = """
    two_kernels_share every_length one_threads_frames sends_it_back ends_a_waiting_kernel reset_drops_what_waits
    buffer_is_closed never_early ring_that_nobody_reads each_receiver_of_a_file batches_have blocks_are_right
    an_array_leaves several_ports
"""


def any_of(names):
    return f"({' or '.join(names.split())})"


# The suite's options, and more for ThreadSanitizer.
RUNS = {
    "soft": (["--backend", "verbs_open", "-k", any_of(RDMA)], ""),
    "dma": (["--family", "dma", "-k", f"{any_of(DMA)} and not auto and not sm"], ""),
    # These copy the same bytes to one place, many times at once, so memcpy goes unchecked.
    "dma_endings": (["--family", "dma", "-k", f"{any_of(DMA_ENDINGS)} and not auto and not sm"], "intercept_intrin=0"),
    "pcap": (["--family", "eth", "-k", any_of(ETH)], ""),
    "udp": (["--family", "eth", "--source", "udp://127.0.0.1", "-k", any_of(ETH)], ""),
}

HOST_THREAD = """
import contextlib, ctypes, sys, time
from gpunetio import backend

library, thread = ctypes.CDLL(sys.argv[1]), backend.HostThread()
poller = backend.Poller(thread, context=0, poll=ctypes.cast(library.count_pass, ctypes.c_void_p).value)
for _ in range(50):
    with thread.paused() if sys.argv[2] == "sound" else contextlib.nullcontext():
        library.read_passes()
    time.sleep(0.01)
poller.close()
thread.close()
"""
KERNELS = r"""
import sys, gpunetio

SOURCE = '''
extern "C" __global__ void two_blocks(int* sum, int* arrived, int sound) {
    if (sound) atomicAdd(sum, 1);
    else ++*sum;
    atomicAdd(arrived, 1);
    while (atomicAdd(arrived, 0) < gridDim.x * blockDim.x) __nanosleep(100);
}
extern "C" __global__ void on_the_stack(int* sum, int*, int sound) {
    volatile char own[8] = {}, *at = own;
    __syncthreads();
    atomicAdd(sum, at[8 - sound]);
}
'''
with gpunetio.open("rdma") as dev:
    kernel = gpunetio.compile(SOURCE, dev)[sys.argv[1]]
    kernel(2, 32, (dev.alloc(1, "int32"), dev.alloc(1, "int32"), int(sys.argv[2] == "sound"))).wait()
"""


def output_of(*command, **keywords):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **keywords)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


class Build:
    """gpunetio, built with one sanitizer."""

    def __init__(self, name, folder):
        self.folder, (checks, runtime) = folder, SANITIZERS[name]
        self.flags = [f"-fsanitize={checks}", "-g1"]
        variables = {"CXX": "g++", "CXXFLAGS": " ".join(self.flags)}
        output_of(
            sys.executable, "-m", "hatchling", "build", "-twheel", "-d", folder, cwd=ROOT, env=os.environ | variables
        )
        with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
            wheel.extractall(folder / "site")
        self.kernel_flags = list(self.flags)
        if name == "thread":
            output_of("g++", "-O2", "-fPIC", "-c", NATIVE / "mixed_sizes.cpp", "-o", folder / "mixed_sizes.o")
            self.kernel_flags.append(f"-Wl,--wrap=__tsan_atomic32_load,{folder}/mixed_sizes.o")
        # The runtime looks up C++'s exception calls as it starts.
        self.preload = " ".join(output_of("g++", f"-print-file-name={one}") for one in (runtime, "libstdc++.so"))

    def python(self, folder, *arguments, tsan_options=""):
        """Returns the process, and what the sanitizer reported in it and in its children."""
        (folder / "suppressions").write_text(SUPPRESSIONS)
        log = f"log_path={folder}/sanitizer"
        variables = {
            "LD_PRELOAD": self.preload,
            "PYTHONPATH": str(self.folder / "site"),
            "CXX": " ".join(["env", "-u", "LD_PRELOAD", "g++", *self.kernel_flags]),
            "TSAN_OPTIONS": f"{log}:suppressions={folder}/suppressions:{tsan_options}",
            "ASAN_OPTIONS": f"{log}:detect_leaks=0:detect_stack_use_after_return=0",  # Python frees little at exit
            "UBSAN_OPTIONS": f"{log}:print_stacktrace=1",
            "OPENBLAS_NUM_THREADS": "1",
            "GPUNETIO_EXECUTOR": "cpu",
            "GPUNETIO_CACHE_DIR": str(self.folder / "cache"),
            "GPUNETIO_BACKENDS__VERBS_OPEN__DRIVER": "soft",
        }
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
        return done, "".join(path.read_text() for path in folder.glob("sanitizer.*"))


@pytest.fixture(scope="module")
def builds():
    return {}


@pytest.fixture
def build(request, builds, tmp_path_factory, missing_tool):
    if not shutil.which("g++"):
        missing_tool("g++ is missing: apt install g++")
    if request.param not in builds:
        builds[request.param] = Build(request.param, tmp_path_factory.mktemp(request.param))
    return builds[request.param]


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("build", SANITIZERS, indirect=True)
def test_the_suite_runs_clean(build, run, tmp_path):
    options, tsan_options = RUNS[run]
    command = "-m", "gpunetio_conformance", *options, "-m", "not large"
    done, reports = build.python(tmp_path, *command, tsan_options=tsan_options)
    assert not reports, reports[:20_000]
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) >= 5, done.stdout


@pytest.mark.parametrize(
    ("build", "fault", "words"),
    [
        ("thread", "host_thread", "data race"),
        ("thread", "two_blocks", "data race"),
        ("address", "on_the_stack", "stack-buffer-overflow"),
    ],
    indirect=["build"],
)
def test_a_planted_fault_is_reported_and_its_remedy_is_not(build, fault, words, tmp_path):
    program = ["-c", KERNELS, fault]
    if fault == "host_thread":
        source, library = NATIVE / "planted.cpp", tmp_path / "planted.so"
        output_of("g++", *build.flags, "-fPIC", "-shared", source, "-o", library)
        program = ["-c", HOST_THREAD, library]
    done, reports = build.python(tmp_path, *program, "sound")
    assert (done.returncode, reports) == (0, ""), done.stderr
    done, reports = build.python(tmp_path, *program, "faulty")
    assert (done.returncode != 0, words in reports) == (True, True), done.stderr + reports
