"""A faulty kernel on the cpu executor fails its own launch, with its thread and line."""

import platform
import signal

import numpy
import pytest

import gpunetio

CRASHES = r"""#define KERNEL extern "C" __global__ void
__device__ void store(int* at) { *at = 1; }
KERNEL null(int* p, size_t) { if (threadIdx.x == 5 && blockIdx.x == 1) store(p + 2); }
KERNEL copy(int* p, size_t bytes) { if (threadIdx.x == 5 && blockIdx.x == 1) memcpy(p, &bytes, bytes); }
__attribute__((noinline)) int recurse(volatile int n) { return n < 0 ? 0 : recurse(n + 1) * n - 1; }
KERNEL deep(int* p, size_t) { if (threadIdx.x == 5 && blockIdx.x == 1) *p = recurse(0); }
KERNEL fine(int* p) { atomicAdd(p, 1); }
KERNEL greet(const char* name) { printf("%d %s!", 1, name + 8); }
KERNEL divide(int* p, int by) { *p = 7 / by; }
"""
OPENING = f"""
import ctypes, faulthandler, resource, gpunetio
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
module = gpunetio.compile({CRASHES!r}, gpunetio.open("rdma", executor="cpu"))
def crash():
    try:
        module.null(2, 32, (None, 0)).wait()
    except gpunetio.KernelError as error:
        print(error, flush=True)
"""
SCOPES = r"""#include <gpunetio/rdma.cuh>
using namespace gpunetio; using rdma::Queue, rdma::Remote;
extern "C" __global__ void put(Queue q, Remote dst, Buffer src, bool block, int absent, int odd, bool stays) {
    if (threadIdx.x != absent)
        q.wait(q.put(block ? Scope::block : Scope::warp, dst, src, 256 - (threadIdx.x == odd)));
    if (stays && block) __syncthreads();
}
extern "C" __global__ void until_abort(rdma::Queue q, rdma::Remote dst, Buffer src) {
    while (q.status() == Status::ok) q.put(Scope::block, dst, src, 256);
}
"""


@pytest.mark.parametrize(
    ("name", "what", "where"),
    [
        ("null", "a bad access to address 0x8", "kernel.cu:2, called from kernel.cu:3"),
        ("copy", "a bad access to address 0x[0-9a-f]+", "kernel.cu:4"),
        ("deep", "an overflow of the 512 KiB stack", "kernel.cu:5"),
    ],
)
def test_a_crash_names_its_thread_and_line_and_the_program_goes_on(each_cxx, cpu_device, name, what, where):
    module, count = gpunetio.compile(CRASHES, cpu_device), numpy.zeros(1, "int32")
    for _ in range(3):
        with pytest.raises(gpunetio.KernelError, match=f"{name} failed: {what} in thread 5 of block 1, at {where}"):
            module[name](2, 32, (None, 8)).wait()
        module.fine(2, 32, (count,)).wait()
    assert count[0] == 3 * 64


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Other processors give a quotient, as a GPU does.")
def test_a_division_by_zero_fails_its_launch(cpu_device):
    with pytest.raises(gpunetio.KernelError, match=r"division by zero.* in thread 0 of block 0, at kernel.cu:9"):
        gpunetio.compile(CRASHES, cpu_device).divide(1, 1, (numpy.zeros(1, "int32"), 0)).wait()


def test_without_addr2line_the_error_says_how_to_get_the_line(cpu_device, monkeypatch):
    module = gpunetio.compile(CRASHES, cpu_device)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(gpunetio.KernelError, match=r"in thread \(5, 0, 0\) of block 1; with binutils"):
        module.null(2, (6, 2), (None, 0)).wait()


@pytest.mark.parametrize("order", ["faulthandler.enable(); crash()", "crash(); faulthandler.enable()"])
def test_pythons_faulthandler_may_come_first_or_last_and_other_crashes_still_kill(run_python, order):
    result = run_python(f"{OPENING}{order}; crash(); ctypes.string_at(8)")
    assert (result.stdout.count("kernel.cu:3"), result.returncode) == (2, -signal.SIGSEGV)
    assert "Fatal Python error" in result.stderr


def test_a_crash_that_may_hold_a_lock_of_the_c_library_ends_the_process_by_name(run_python):
    result = run_python(OPENING + "module.greet(1, 1, (None,)).wait()")
    assert result.returncode == -signal.SIGSEGV
    assert "kernel greet ended the process" in result.stderr


@pytest.fixture
def ends():
    """A device, the arguments of a put within it, and the put's target."""
    with gpunetio.open("rdma", executor="cpu") as dev:
        here, there = dev.queue(), dev.queue()
        here.connect(there.address)
        there.connect(here.address)
        target, source = dev.alloc(256), dev.register(numpy.ones(256, "uint8"))
        yield dev, (here, dev.attach(target.descriptor), source), target


@pytest.mark.parametrize("block", [False, True])
@pytest.mark.parametrize(
    ("fault", "words"),
    [((0, -1, False), "do not make"), ((31, -1, True), "do not make"), ((-1, 9, False), "different arguments")],
)
def test_a_scopes_call_needs_every_member_and_the_same_arguments(ends, block, fault, words):
    dev, arguments, target = ends
    put = gpunetio.compile(SCOPES, dev).put
    with pytest.raises(gpunetio.KernelError, match=f"{words}, seen in thread .* at kernel.cu:5"):
        put(1, 32, (*arguments, block, *fault)).wait()
    assert not target.read().any()
    put(1, 40, (*arguments, block, -1, -1, True)).wait()
    assert target.read().all()


def test_members_that_leave_after_an_abort_are_no_fault(ends):
    dev, arguments, _ = ends
    launch = gpunetio.compile(SCOPES, dev).until_abort(2, 64, arguments, stream=dev.stream())
    dev.abort()
    with pytest.raises(gpunetio.QueueError, match="abort"):
        launch.wait()
    assert not launch._fault
