"""Intrinsics, half types, libcu++ and cooperative groups on the cpu executor: against exact arithmetic, and a GPU."""

import math
import operator
import statistics
from fractions import Fraction

import ml_dtypes
import numpy
import pytest
from gpunetio_core.tests.cpu import expressions
from gpunetio_core.tests.cpu.expressions import DOUBLES, FLOATS, INTEGERS, MODES, WORDS, evaluate
from numpy.testing import assert_allclose, assert_array_equal

import gpunetio
from gpunetio._runtime.program import INCLUDE, Program, read_signatures
from gpunetio._runtime.toolkit import toolkit_includes

EXACT = ("ROUNDED", "BITS", "HALVES", "GROUPS")
pytestmark = pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered:RuntimeWarning")


@pytest.fixture(scope="module")
def rounded():
    return evaluate("cpu", expressions.ROUNDED)


def as_type(bits, dtype):
    return bits.astype(f"u{numpy.dtype(dtype).itemsize}").view(dtype)


def assert_rounded(results, exact_values, mode):
    """By the definition: the result and one of its neighbours enclose the exact value."""
    checked = 0
    neighbours = (numpy.nextafter(results, results.dtype.type(side)) for side in (-math.inf, math.inf))
    for *around, exact in zip(results, *neighbours, exact_values, strict=True):
        if exact is None or not numpy.isfinite(around).all():
            continue
        got, below, above = (Fraction(float(value)) for value in around)
        if mode == "rn":
            assert (got + below) / 2 <= exact <= (got + above) / 2
        elif mode == "rd" or (mode == "rz" and exact > 0):
            assert got <= exact < above
        else:
            assert below < exact <= got
        checked += 1
    assert checked > len(results) / 2


def exactly(operation, *columns):
    for row in zip(*columns, strict=True):
        try:
            yield operation(*(Fraction(float(value)) for value in row))
        except (ValueError, OverflowError, ZeroDivisionError):
            yield None


@pytest.mark.parametrize("mode", MODES)
def test_arithmetic_rounds_as_its_name_says(rounded, mode):
    operations = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
    for name, operation in operations.items():
        assert_rounded(as_type(rounded[f"__f{name}_{mode}(f, g)"], "f4"), exactly(operation, *FLOATS[:2]), mode)
        assert_rounded(as_type(rounded[f"__d{name}_{mode}(d, e)"], "f8"), exactly(operation, *DOUBLES[:2]), mode)
    assert_rounded(as_type(rounded[f"__fmaf_{mode}(f, g, h)"], "f4"), exactly(lambda a, b, c: a * b + c, *FLOATS), mode)
    assert_rounded(as_type(rounded[f"__double2float_{mode}(d)"], "f4"), exactly(Fraction, DOUBLES[0]), mode)
    longs = (int(high) << 32 | int(low) for high, low in zip(*WORDS[:2], strict=True))
    assert_rounded(as_type(rounded[f"__ull2float_{mode}(l)"], "f4"), longs, mode)


@pytest.mark.parametrize(("mode", "whole"), [("rn", round), ("rz", int), ("rd", math.floor), ("ru", math.ceil)])
def test_conversions_to_integers_saturate(rounded, mode, whole):
    for name, dtype in INTEGERS.items():
        limits = numpy.iinfo(dtype)
        for x, got in zip(FLOATS[0].tolist(), as_type(rounded[f"__float2{name}_{mode}(f)"], dtype), strict=True):
            if not math.isnan(x):
                assert got == min(max(whole(x) if math.isfinite(x) else x, limits.min), limits.max)


def test_packed_integers(each_cxx):
    got = evaluate("cpu", ["__dp4a(int(u), int(v), int(w))", "__vsubss4(u, v)", "__vcmpgtu2(u, v)"]).values()
    dot, difference, greater = (as_type(bits, "u4") for bits in got)
    u, v = (words.view("int8").reshape(-1, 4).astype(int) for words in WORDS[:2])
    assert_array_equal(dot, ((u * v).sum(axis=1) + WORDS[2]).astype("u4"))
    assert_array_equal(difference.view("int8"), (u - v).clip(-128, 127).ravel())
    assert_array_equal(greater.view("u2"), (WORDS[0].view("u2") > WORDS[1].view("u2")) * 0xFFFF)


@pytest.mark.parametrize(("half", "dtype"), [("half", "float16"), ("bfloat16", ml_dtypes.bfloat16)])
def test_a_half_rounds_once(each_cxx, half, dtype):
    a, b, c = (f"__float2{half}({name})" for name in "fgh")
    converted, fused, byte = evaluate("cpu", [a, f"__hfma({a}, {b}, {c})", "float(__nv_fp8_e4m3(f))"]).values()
    assert_array_equal(as_type(converted, dtype).astype("f4"), FLOATS[0].astype(dtype).astype("f4"))
    assert_rounded(as_type(fused, dtype), exactly(lambda a, b, c: a * b + c, *FLOATS.astype(dtype)), "rn")
    assert_array_equal(as_type(byte, "f4"), FLOATS[0].clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).astype("f4"))


def test_groups_of_lanes(each_cxx):
    got, u = evaluate("cpu", expressions.GROUPS), WORDS[0]
    tiles = u.reshape(-1, 8)
    assert_array_equal(got["cg::exclusive_scan(tile, u)"], (tiles.cumsum(axis=1, dtype="u4") - tiles).ravel())
    assert_array_equal(got["__reduce_max_sync(0xffu << (me & 24), u)"], tiles.max(axis=1).repeat(8))
    assert_array_equal(got["tile.ballot(u & 1)"], numpy.packbits(tiles & 1, bitorder="little").repeat(8))
    assert_array_equal(got["rank_and_size(cg::tiled_partition(block, 4))"], numpy.arange(len(u)) % 4 | 4 << 16)
    parts = numpy.arange(len(u)) // 32 * 2 + (WORDS[2] % 3 > 0)
    least = [u.view("i4")[parts == part].min() for part in parts]
    assert_array_equal(as_type(got["cg::reduce(some, int(u), cg::less<int>())"], "i4"), least)


def test_special_functions():
    got = evaluate("cpu", ["normcdfinv(d)", "erf(erfinv(d))", "sinpi(double(int(u)))", "erfcx(d)"]).values()
    quantile, there_and_back, sine, scaled = (bits.view("f8") for bits in got)
    d = DOUBLES[0]
    inside, moderate = (d > 1e-300) & (d < 1), abs(d) < 20
    assert_allclose(quantile[inside], list(map(statistics.NormalDist().inv_cdf, d[inside])), 1e-13)
    assert_allclose(there_and_back[inside], d[inside], 1e-14)
    assert_allclose(scaled[moderate], [math.exp(x * x) * math.erfc(x) for x in d[moderate]], 1e-12)
    assert not sine.any()


COUNTING = r"""
extern "C" __global__ void count(int* total, void* half, void* pair) {
    __shared__ int turn;
    if (threadIdx.x == 0) turn = 0;
    cg::this_thread_block().sync();
    cuda::atomic_ref<int, cuda::thread_scope_block> next(turn);
    while (next.load(cuda::memory_order_acquire) != threadIdx.x) {}
    next.store(threadIdx.x + 1, cuda::memory_order_release);
    if (threadIdx.x % 2) {
        auto active = cg::coalesced_threads();
        cuda::atomic_ref<int, cuda::thread_scope_device> sum(*total);
        if (active.thread_rank() == 0) sum.fetch_add(active.size());
    }
    atomicAdd((__half*)half, __float2half(0.5f));
    atomicAdd((__nv_bfloat162*)pair, __floats2bfloat162_rn(1, -2));
}
"""


@pytest.mark.parametrize("executor", ["g++", "clang++", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_atomics_of_libcudacxx_and_of_halves(executor, monkeypatch):
    if executor != "cuda":
        monkeypatch.setenv("CXX", executor)
    with gpunetio.open("rdma", executor="cuda" if executor == "cuda" else "cpu") as dev:
        total, half, pair = dev.xp.zeros(1, "int32"), dev.xp.zeros(1, "float16"), dev.xp.zeros(2, "uint16")
        source = expressions.HEAD + COUNTING
        gpunetio.compile(source, dev, options=["-w"]).count(4, 64, (total, half, pair)).wait()
        assert (total.tolist(), half.tolist()) == ([128], [128])
        assert numpy.array(pair.tolist(), "uint16").view(ml_dtypes.bfloat16).tolist() == [256, -512]


ROTATING = r"""#include <cooperative_groups.h>
extern "C" __global__ void rotate(int* values, int rounds) {
    auto grid = cooperative_groups::this_grid();
    while (rounds--) {
        const int next = values[(grid.thread_rank() + 37) % grid.size()];
        grid.sync();
        values[grid.thread_rank()] = next;
        grid.sync();
    }
}
"""


def test_a_grid_synchronises(any_device):
    values = any_device.xp.arange(5 * 40, dtype="int32")
    gpunetio.compile(ROTATING, any_device).rotate(5, 40, (values, 20), cooperative=True).wait()
    assert values.tolist() == numpy.roll(numpy.arange(200), -37 * 20).tolist()


def test_a_grid_that_could_never_synchronise_fails(cpu_device):
    with pytest.raises(gpunetio.KernelError, match=r"too large to be resident.* at kernel.cu:6"):
        gpunetio.compile(ROTATING, cpu_device).rotate(200, 1, (numpy.zeros(200, "int32"), 1)).wait()


def test_every_expression_builds(each_compiler):
    names = (*EXACT, "APPROXIMATE", "APPROXIMATE_HALVES")
    source = expressions.source([text for name in names for text in getattr(expressions, name)])
    assert "evaluate" in read_signatures(each_compiler.build(Program(source, "kernel.cu", ("-w",), (INCLUDE,))))


@pytest.mark.gpu
@pytest.mark.parametrize("name", EXACT)
def test_a_gpu_gives_the_same_bits(name):
    ours, theirs = (evaluate(executor, getattr(expressions, name)) for executor in ("cpu", "cuda"))
    differing = {text: numpy.flatnonzero(ours[text] != theirs[text]) for text in ours}
    found = [
        f"{text}: {len(at)} threads, as {at[0]} with {ours[text][at[0]]:#x} for {theirs[text][at[0]]:#x}"
        for text, at in differing.items()
        if len(at)
    ]
    assert not found, "\n".join(found)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "tolerance", "floor"), [("APPROXIMATE", 2e-6, 1e-37), ("APPROXIMATE_HALVES", 2e-3, 1e-7)]
)
def test_a_gpu_gives_nearly_the_same_functions(name, tolerance, floor):
    ours, theirs = (evaluate(executor, getattr(expressions, name)) for executor in ("cpu", "cuda"))
    pairs = ((text, ours[text].view("f8"), theirs[text].view("f8")) for text in ours)
    differing = [(text, a, b, ~numpy.isclose(a, b, tolerance, floor, equal_nan=True)) for text, a, b in pairs]
    found = [
        f"{text}: threads {at.nonzero()[0][:3]}, {a[at][:3]} for {b[at][:3]}"
        for text, a, b, at in differing
        if at.any()
    ]
    assert not found, "\n".join(found)


def test_a_missing_header_of_nvidias_names_the_extra(each_cxx, cpu_device, monkeypatch):
    monkeypatch.setattr("gpunetio._runtime.cpu.compiler.toolkit_includes", list)
    for header in ("cuda_fp16.h", "cuda/atomic"):
        with pytest.raises(gpunetio.CompileError, match=rf"takes {header} from .*gpunetio\[headers\]"):
            gpunetio.compile(f'#include <{header}>\nextern "C" __global__ void k() {{}}', cpu_device)


def test_nvccs_own_headers_are_not_needed(cpu_device, monkeypatch, tmp_path):
    runtime, *others = toolkit_includes()
    for path in runtime.iterdir():
        if path.name != "crt":
            (tmp_path / path.name).symlink_to(path)
    monkeypatch.setattr("gpunetio._runtime.cpu.compiler.toolkit_includes", lambda: [tmp_path, *others])
    assert gpunetio.compile(expressions.HEAD + COUNTING, cpu_device, options=["-w"]).count


def test_a_programs_own_stand_in_for_an_intrinsic_is_used(each_cxx, cpu_device):
    source = """inline float __fmul_rn(float a, float b) { return 7; }
        extern "C" __global__ void k(float* out) { *out = __fmul_rn(2, 3); }"""
    gpunetio.compile(source, cpu_device).k(1, 1, (out := numpy.zeros(1, "float32"),)).wait()
    assert out[0] == 7
