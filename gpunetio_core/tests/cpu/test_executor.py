"""How the cpu executor schedules threads and streams, and what it does about faults."""

import numpy
import pytest

import gpunetio

SOURCE = r"""#include <cassert>
#define KERNEL extern "C" __global__ void
KERNEL check(int value) { assert(value != threadIdx.x); }
KERNEL trap() { if (blockIdx.x == 2) __trap(); for (;;) __nanosleep(100); }

KERNEL groups(unsigned* out) {
    unsigned me = blockIdx.x * blockDim.x + threadIdx.x;
    if (me % 2) out[2 * me] = __activemask();
    else out[2 * me + 1] = __ballot_sync(__activemask(), 1);
}
KERNEL relay(volatile int* turn) {
    int mine = gridDim.x * blockDim.x - 1 - (blockIdx.x * blockDim.x + threadIdx.x);
    while (*turn != mine) {}
    *turn = mine + 1;
}
KERNEL race(volatile int* counter) {
    for (int i = 0; i < 2000; ++i) {
        int seen = *counter;
        if (seen >= 0) *counter = seen + 1;
    }
}
KERNEL step(volatile int* word, int from, int to) { while (*word != from) {} *word = to; }
KERNEL append(long long* digits, int digit) { *digits = *digits * 10 + digit; }
KERNEL diverge() { if (threadIdx.x < 16) __syncthreads(); else __syncwarp(); }
KERNEL wrong_mask() { __syncwarp(1); }
KERNEL greet() { printf("thread %d has %.1f\n", threadIdx.x, 0.5f); }

template <int bytes>
__device__ __attribute__((noinline)) void use_stack() { volatile char local[bytes]; local[0] = 1; (void)local; }
KERNEL deep(bool too_deep) {
    __syncthreads();  // every thread now has a stack, next to this one's
    if (threadIdx.x == 16) too_deep ? use_stack<800 << 10>() : use_stack<400 << 10>();
}
"""
GROUPS = "#include <cooperative_groups.h>"
OPENING = f"""
import os, resource, sys, numpy, gpunetio
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
dev = gpunetio.open("rdma", executor="cpu")
module = gpunetio.compile({SOURCE!r}, dev)
"""


@pytest.fixture
def module(cpu_device):
    return gpunetio.compile(SOURCE, cpu_device)


@pytest.fixture
def word():
    return numpy.zeros(1, "int32")


def test_activemask_groups_the_lanes_at_one_call(each_cxx, module):
    out = numpy.zeros((8, 32, 2), "uint32")
    module.groups(2, 128, (out,)).wait()
    for masks in out.sum(axis=2).tolist():
        for lane, mask in enumerate(masks):
            assert mask == sum(1 << other for other in range(lane % 2, 32, 2) if masks[other] == mask)
    assert numpy.bitwise_count(out.sum(axis=2)).mean() > 8


def test_a_plain_spin_lets_other_threads_and_blocks_run(each_cxx, module, word):
    module.relay(2, 40, (word,)).wait()
    assert word[0] == 80


def test_a_racy_counter_shows_and_the_seed_repeats_it(each_cxx):
    def count(seed):
        with gpunetio.open("rdma", executor="cpu", seed=seed) as dev:
            counter = numpy.zeros(1, "int32")
            gpunetio.compile(SOURCE, dev).race(1, 64, (counter,)).wait()
        return counter[0]

    assert count(1) == count(1) < 64 * 2000
    assert len({count(seed) for seed in range(4)}) > 1


def test_one_stream_runs_in_order_and_two_run_at_once(module, cpu_device, word):
    digits, stream = numpy.zeros(1, "int64"), cpu_device.stream()
    module.step(1, 1, (word, 1, 2), stream)
    launches = [module.append(1, 1, (digits, digit), stream) for digit in range(1, 10)]
    with pytest.raises(gpunetio.WaitTimeout):
        launches[0].wait(timeout=0.02)
    assert digits[0] == 0
    module.step(1, 1, (word, 0, 1), cpu_device.stream()).wait()
    launches[-1].wait()
    assert (digits[0], word[0]) == (123456789, 2)


def test_a_stream_must_be_the_executors_own(module):
    with pytest.raises(TypeError, match=r"takes a dev\.stream"):
        module.check(1, 1, (1,), stream=0)


@pytest.mark.parametrize(
    ("name", "arguments", "words"),
    [
        ("check", (7,), r"failed assert\(value != threadIdx.x\) at kernel.cu:3, in thread 7 of block \d"),
        ("trap", (), r"__trap\(\) at kernel.cu:4"),
        ("diverge", (), "waits at a __syncthreads or a _sync call that the others never reach"),
        ("wrong_mask", (), r"a mask that leaves it out, in thread \d+ of block \d, at kernel.cu:25"),
    ],
)
def test_a_fault_ends_its_own_launch_alone(each_cxx, module, word, name, arguments, words):
    faulty, following = module[name](3, 32, arguments), module.step(1, 1, (word, 0, 1))
    following.wait()
    with pytest.raises(gpunetio.KernelError, match=f"Kernel {name} failed: .*{words}"):
        faulty.wait()
    assert word[0] == 1


def test_ndebug_turns_assert_off(cpu_device, word):
    source = 'extern "C" __global__ void k(int* out) { assert(false); *out = 1; }'
    gpunetio.compile(source, cpu_device, defines={"NDEBUG": None}).k(1, 1, (word,)).wait()
    assert word[0] == 1


def test_close_stops_an_endless_kernel_and_those_behind_it(word):
    with gpunetio.open("rdma", executor="cpu") as dev:
        step = gpunetio.compile(SOURCE, dev).step
        launches = [step(2, 64, (word, 5, 6)), step(1, 1, (word, 5, 6))]
    for launch in launches:
        assert launch.done()
        with pytest.raises(gpunetio.KernelError, match="was stopped"):
            launch.wait()


def test_printf_has_reached_a_pipe_when_wait_returns(module, run_python):
    result = run_python(OPENING + "module.greet(1, 2).wait(); os._exit(0)")
    assert sorted(result.stdout.splitlines()) == ["thread 0 has 0.5", "thread 1 has 0.5"]


def test_a_stack_overflow_faults_rather_than_reach_another_threads_stack(module):
    module.deep(1, 32, (False,)).wait()
    with pytest.raises(gpunetio.KernelError, match="an overflow of the 512 KiB stack in thread 16"):
        module.deep(1, 32, (True,)).wait()


def test_a_forked_child_is_refused_its_parents_objects_and_opens_its_own(module, run_python):
    program = """
word, stream = numpy.zeros(1, "int32"), dev.stream()
waiting = module.step(1, 1, (word, 1, 2), stream)
if not os.fork():
    with gpunetio.open("rdma", executor="cpu") as own:
        step = gpunetio.compile(sys.argv[1], own).step
        for call in (lambda: module.greet(1, 1), lambda: step(1, 1, (word, 0, 7), stream), waiting.wait):
            try:
                call()
            except gpunetio.UsageError as error:
                print("forked" in str(error))
        step(1, 1, (word, 0, 9)).wait()
    sys.exit(print(word[0]))
status = os.wait()[1]
word[0] += 1
waiting.wait()
print(status, word[0])
"""
    result = run_python(OPENING + program, SOURCE)
    assert result.stdout.split() == ["True", "True", "True", "9", "0", "2"], result.stderr


@pytest.mark.parametrize(
    ("feature", "before", "body"),
    [
        ("inline PTX", "", 'asm volatile("membar.gl;");'),
        ("inline PTX", "", '__asm__("mov.u32 %0, %%laneid;" : "=r"(*out));'),
        ("CUB", "#include <cub/cub.cuh>", ""),
        ("tensor cores", "#include <mma.h>", "using namespace nvcuda;"),
        ("textures or surfaces", "", "cudaTextureObject_t texture;"),
        ("asynchronous copies", "#include <cuda_pipeline.h>", "__pipeline_commit();"),
        ("address spaces", "", "*out = __cvta_generic_to_shared(out);"),
        (
            "tiles of several warps",
            GROUPS,
            "using namespace cooperative_groups; tiled_partition<64>(this_thread_block());",
        ),
        ("clusters", 'extern "C" __global__ void __cluster_dims__(2, 1, 1) clustered() {}', ""),
    ],
)
def test_what_only_a_gpu_has_is_refused_by_name(each_cxx, cpu_device, feature, before, body):
    with pytest.raises(gpunetio.CompileError, match=f"The cpu executor has no {feature}: .*#ifndef GPUNETIO_CPU"):
        gpunetio.compile(f'{before}\nextern "C" __global__ void k(int* out) {{ {body} }}', cpu_device)
