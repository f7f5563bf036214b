"""CUDA's built-ins against NumPy. A GPU must give the same answers, which checks the cpu executor's model."""

import numpy
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpunetio

LANE = numpy.arange(32)
ALL = 2**32 - 1

# Each expression is evaluated by the 32 lanes of one warp, with x = 100 + lane.
WARP = {
    "__shfl_sync(~0u, x, 5)": 105,
    "__shfl_sync(~0u, x, lane + 1)": 100 + (LANE + 1) % 32,
    "__shfl_sync(~0u, x, 10, 8)": 102 + LANE // 8 * 8,
    "__shfl_up_sync(~0u, x, 3)": 100 + numpy.where(LANE >= 3, LANE - 3, LANE),
    "__shfl_up_sync(~0u, x, 3, 8)": 100 + numpy.where(LANE % 8 >= 3, LANE - 3, LANE),
    "__shfl_down_sync(~0u, x, 3)": 100 + numpy.where(LANE < 29, LANE + 3, LANE),
    "__shfl_down_sync(~0u, x, 3, 16)": 100 + numpy.where(LANE % 16 < 13, LANE + 3, LANE),
    "__shfl_xor_sync(~0u, x, 21)": 100 + (LANE ^ 21),
    "__shfl_xor_sync(~0u, x, 8, 8)": 100 + (LANE & ~8),
    "__shfl_xor_sync(~0u, (long long)x << 40, 1)": 100 + (LANE ^ 1) << 40,
    "2 * __shfl_xor_sync(~0u, x + 0.5, 1)": 201 + 2 * (LANE ^ 1),
    "lane % 2 ? __shfl_sync(0xaaaaaaaa, x, 31) : __shfl_sync(0x55555555, x, 0)": 100 + LANE % 2 * 31,
    "__ballot_sync(~0u, lane % 4)": 0xEEEEEEEE,
    "lane < 8 ? __ballot_sync(0xff, 1) : __ballot_sync(1u << lane, 1)": numpy.where(LANE < 8, 0xFF, 1 << LANE),
    "__any_sync(~0u, lane == 31) + 2 * __any_sync(~0u, 0)": 1,
    "__all_sync(~0u, lane < 31) + 2 * __all_sync(~0u, x)": 2,
    "__match_any_sync(~0u, lane % 4)": 0x11111111 << LANE % 4,
    "__match_any_sync(~0u, (long long)(lane / 16) << 40)": 0xFFFF << LANE // 16 * 16,
    "__match_all_sync(~0u, 7, &flag)": ALL,
    "flag": 1,
    "__match_all_sync(~0u, lane / 31, &flag)": 0,
    "2 + flag": 2,
    "__popc(x) + __popcll(~0ull)": numpy.bitwise_count(100 + LANE).astype(int) + 64,
    "__ffs(1 << lane) + __ffsll(1ll << 40) + __ffs(0)": LANE + 42,
    "__clz(1 << lane) + __clzll(x - x) + __clz(x - x)": 127 - LANE,
    "__brev(1 << lane) + __brevll(1ull << 63)": (1 << 31 - LANE) + 1,
    "__byte_perm(0x33221100, 0x77665544, 0x0527)": 0x00552277,
    "__funnelshift_l(0x80000000, 1, lane)": (0x180000000 << LANE).astype("uint64") >> 32,
    "__funnelshift_r(0, 1, lane)": (1 << 32 - LANE) & ALL,
    "__umulhi(1u << 31, x) + __mulhi(-x, 1) + __umul64hi(1ull << 63, 8)": (100 + LANE) // 2 + 3,
    "__float_as_uint(x)": (100 + LANE).astype("float32").view("uint32"),
    "min(x, 110) + max(x, 120) + abs(-x)": numpy.minimum(100 + LANE, 110) + numpy.maximum(100 + LANE, 120) + 100 + LANE,
    "make_int3(1, x, 3).y + make_uchar4(1, 2, 3, 4).w + dim3(5).z + warpSize": 137 + LANE,
    "sizeof(float3) + 100 * alignof(float4) + 10000 * alignof(short2)": 41612,
}
X = (LANE + 1) / 8
MATHS = {
    "sqrtf(x) + rsqrtf(x)": X**0.5 + X**-0.5,
    "expf(x) + __expf(-x) + logf(x) + __log2f(x)": 2 * numpy.cosh(X) + numpy.log(X) + numpy.log2(X),
    "3 + sinf(x) + __cosf(x) + sinpif(x)": 3 + numpy.sin(X) + numpy.cos(X) + numpy.sin(numpy.pi * X),
    "powf(x, 3) + fmaf(x, 2, 1) + floorf(x) + __saturatef(x)": X**3 + 2 * X + 1 + X // 1 + X.clip(0, 1),
    "__float2int_rn(x) + __fdividef(1, x) + fminf(x, 2)": X.round() + 1 / X + X.clip(0, 2),
}
SOURCE = r"""
#define KERNEL extern "C" __global__ void
#define ME (blockIdx.x * blockDim.x + threadIdx.x)

KERNEL warp(long long* out) { int lane = threadIdx.x, x = 100 + lane, flag; out += lane; WARP }
KERNEL maths(float* out) { float x = (threadIdx.x + 1) / 8.0f; out += threadIdx.x; MATHS }

KERNEL indices(unsigned* out) {
    unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    unsigned seen[] = {blockIdx.z, blockIdx.y, blockIdx.x, threadIdx.z, threadIdx.y, threadIdx.x,
                       __shfl_sync(~0u, thread, 0)};
    for (int i = 0; i < 7; ++i) out[7 * (block * blockDim.x * blockDim.y * blockDim.z + thread) + i] = seen[i];
}

KERNEL scan(const int* in, int* out) {
    __shared__ int sums[1024];
    sums[threadIdx.x] = in[ME];
    for (unsigned step = 1; step < blockDim.x; step *= 2) {
        __syncthreads();
        int earlier = threadIdx.x >= step ? sums[threadIdx.x - step] : 0;
        __syncthreads();
        sums[threadIdx.x] += earlier;
    }
    out[ME] = sums[threadIdx.x];
}

KERNEL rotate(int* out) {
    static __shared__ int values[64];
    values[threadIdx.x] = threadIdx.x;
    __syncwarp();
    out[threadIdx.x] = values[threadIdx.x ^ 31];
}

KERNEL votes(int* out) {
    out += 5 * threadIdx.x;
    out[0] = __syncthreads_count(threadIdx.x % 3 == 0);
    out[1] = !!__syncthreads_and(threadIdx.x != 69);
    out[2] = !!__syncthreads_and(7);
    out[3] = !!__syncthreads_or(threadIdx.x == 69);
    out[4] = !!__syncthreads_or(0);
}

KERNEL survivors(unsigned* out) {
    if (threadIdx.x % 4 == 3) return;
    __syncthreads();
    out[threadIdx.x] = __ballot_sync(~0u, 1);
}

KERNEL atomics(int* n, unsigned* u, unsigned long long* wide, float* real, int* tickets) {
    tickets[atomicAdd(n, 1)] = ME;
    atomicSub(n + 1, 2); atomicMin(n + 2, -int(ME)); atomicMax_system(n + 3, int(ME));
    atomicAdd(n + 4, atomicExch(n + 5, 1));
    for (int seen = 0, old; (old = atomicCAS(n + 6, seen, seen + 1)) != seen;) seen = old;
    atomicInc(u, 99); atomicDec(u + 1, 99); atomicOr(u + 2, 1u << ME % 20); atomicXor(u + 3, ME); atomicAnd(u + 2, ~0u);
    __threadfence(); __threadfence_block(); __threadfence_system(); __nanosleep(10);
    atomicAdd(wide, 1ull << 33);
    atomicAdd(real, 0.5f);
}

__constant__ int factors[2] = {3, 5};
__device__ int launches;
KERNEL globals(int* out) { *out = factors[++launches % 2] * __ldg(out); }

KERNEL number(int* out) { out[ME] = ME; }
"""
for name, expressions in (("WARP", WARP), ("MATHS", MATHS)):
    SOURCE = SOURCE.replace(name, "".join(f"\nout[{32 * row}] = {text};" for row, text in enumerate(expressions)))


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def run(request):
    """Launches a kernel on copies of the arrays, and returns what they became."""
    with gpunetio.open("rdma", executor=request.param) as dev:
        module = gpunetio.compile(SOURCE, dev)

        def launch(name, grid, block, *arrays):
            copies = [dev.xp.array(array) for array in arrays]
            module[name](grid, block, copies).wait()
            return [copy if dev.xp is numpy else copy.get() for copy in copies]

        yield launch


def test_shuffles_votes_matches_bits_and_vectors(run):
    (out,) = run("warp", 1, 32, numpy.zeros((len(WARP), 32), "int64"))
    for row, (text, expected) in zip(out, WARP.items(), strict=True):
        assert_array_equal(row, expected, text)


def test_maths(run):
    (out,) = run("maths", 1, 32, numpy.zeros((len(MATHS), 32), "float32"))
    for row, (text, expected) in zip(out, MATHS.items(), strict=True):
        assert_allclose(row, expected, 1e-4, err_msg=text)


def test_three_dimensions_flatten_into_warps_x_first(run):
    (out,) = run("indices", (2, 3, 4), (4, 8, 3), numpy.zeros((24 * 96, 7), "uint32"))
    assert_array_equal(out[:, :6], list(numpy.ndindex(4, 3, 2, 3, 8, 4)))
    assert_array_equal(out[:, 6], numpy.arange(len(out)) % 96 // 32 * 32)


@pytest.mark.parametrize(("blocks", "threads"), [(3, 1), (200, 45), (10, 1024)])
def test_each_block_has_its_own_shared_memory_and_barriers(run, blocks, threads):
    values = numpy.random.default_rng(0).integers(-99, 99, (blocks, threads), "int32")
    assert_array_equal(run("scan", blocks, threads, values, 0 * values)[1], values.cumsum(axis=1))


def test_syncwarp_orders_shared_memory(run):
    assert_array_equal(run("rotate", 1, 64, numpy.zeros(64, "int32"))[0], numpy.arange(64) ^ 31)


def test_barriers_count_votes(run):
    assert run("votes", 1, 70, numpy.zeros((70, 5), "int32"))[0].tolist() == [[24, 0, 1, 1, 0]] * 70


def test_lanes_that_exited_or_never_existed_hold_nobody_up(run):
    (out,) = run("survivors", 1, 40, numpy.zeros(40, "uint32"))
    assert out.tolist() == [0x77777777, 0x77777777, 0x77777777, 0] * 8 + [0x77, 0x77, 0x77, 0] * 2


def test_atomics_lose_nothing(run):
    count = 6 * 105
    empty = [numpy.zeros(*form) for form in ((7, "i4"), (4, "u4"), (1, "u8"), (1, "f4"), (count, "i4"))]
    signed, unsigned, wide, real, tickets = run("atomics", 6, 105, *empty)
    assert signed.tolist() == [count, -2 * count, 1 - count, count - 1, count - 1, 1, count]
    assert unsigned.tolist() == [count % 100, -count % 100, 2**20 - 1, numpy.bitwise_xor.reduce(range(count))]
    assert (wide[0], real[0], sorted(tickets)) == (count << 33, count / 2, list(range(count)))


def test_device_variables_last_from_launch_to_launch(run):
    assert {run("globals", 1, 1, numpy.full(1, 2, "int32"))[0][0] for _ in range(2)} == {6, 10}


def test_many_more_blocks_than_can_be_resident(run):
    assert_array_equal(run("number", 4096, 64, numpy.zeros(2**18, "int32"))[0], numpy.arange(2**18))
