"""Ordinary CUDA, as expressions of awkward operands. Each thread has its own: floats f, g and h, doubles d, e and k,
words u, v and w, and the long word l."""

import itertools

import numpy

import gpunetio

THREADS = 2048
MODES = ("rn", "rz", "rd", "ru")
INTEGERS = {"int": "int32", "uint": "uint32", "ll": "int64", "ull": "uint64"}
HEAD = r"""
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
#include <cuda/atomic>
#include <cuda/std/array>
#include <cuda/std/bit>
#include <cuda/std/limits>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
namespace cg = cooperative_groups;
typedef unsigned long long Word;

template <class Value> __device__ Word bits(Value value) {
    Word word = 0;
    memcpy(&word, &value, sizeof value);
    return word;
}
// Processors differ in which NaN they give.
__device__ Word bits(float x) { return x != x ? 0x7fffffff : __float_as_uint(x); }
__device__ Word bits(double x) { return x != x ? ~0ull >> 1 : __double_as_longlong(x); }
__device__ Word bits(__half x) { return __hisnan(x) ? 0x7fff : __half_as_ushort(x); }
__device__ Word bits(__nv_bfloat16 x) { return __hisnan(x) ? 0x7fff : __bfloat16_as_ushort(x); }
__device__ Word bits(__half2 x) { return bits(x.x) | bits(x.y) << 16; }
__device__ Word bits(__nv_bfloat162 x) { return bits(x.x) | bits(x.y) << 16; }
__device__ unsigned rank_and_size(cg::thread_group group) {
    group.sync();
    return group.thread_rank() | group.size() << 16;
}
"""
KERNEL = r"""
extern "C" __global__ void evaluate(Word* out, const float* floats, const double* doubles, const unsigned* words) {
    const unsigned me = blockIdx.x * blockDim.x + threadIdx.x, all = gridDim.x * blockDim.x;
    const float f = floats[me], g = floats[all + me], h = floats[2 * all + me];
    const double d = doubles[me], e = doubles[all + me], k = doubles[2 * all + me];
    const unsigned u = words[me], v = words[all + me], w = words[2 * all + me];
    const Word l = Word(u) << 32 | v;
    const auto block = cg::this_thread_block();
    const auto tile = cg::tiled_partition<8>(block);
    const auto warp = cg::tiled_partition<32>(block);
    const auto some = cg::binary_partition(warp, w % 3);
    BODY
}
"""


def _reals(dtype, seed):
    info, random = numpy.finfo(dtype), numpy.random.default_rng(seed)
    edges = [0.0, -0.0, 1, -1, 0.5, 1.5, -2.5, 65520, 2**31, -(2**31), 2**32, 2.0**63, 2.0**64, 6e-8, 448, 465]
    edges += [info.max, -info.max, info.smallest_normal, info.smallest_subnormal, numpy.inf, -numpy.inf, numpy.nan]
    values = random.standard_normal((3, THREADS)) * 2.0 ** random.integers(-12, 13, (3, THREADS))
    values[:, -256:] *= 2.0 ** random.integers(-60, 60, (3, 256))
    pairs = numpy.array(list(itertools.product(edges, repeat=2))).T
    values[:2, : pairs.shape[1]] = pairs
    values[2, : pairs.shape[1] : 2] = random.choice(edges, -(-pairs.shape[1] // 2))
    return values.astype(dtype)


def _words():
    random = numpy.random.default_rng(3)
    bytes_ = random.integers(0, 256, (3, THREADS, 4), "uint8")
    bytes_[:, : THREADS // 2] = random.choice([0, 1, 0x7F, 0x80, 0xFF], (3, THREADS // 2, 4))
    return bytes_.view("uint32")[..., 0]


FLOATS, DOUBLES, WORDS = _reals("float32", 1), _reals("float64", 2), _words()

ROUNDED = [
    call.format(mode)
    for mode in MODES
    for call in (
        *(f"__f{name}_{{}}(f, g)" for name in ("add", "sub", "mul", "div")),
        *(f"__d{name}_{{}}(d, e)" for name in ("add", "sub", "mul", "div")),
        *("__frcp_{}(f)", "__fsqrt_{}(f)", "__fmaf_{}(f, g, h)", "__drcp_{}(d)", "__dsqrt_{}(d)", "__fma_{}(d, e, k)"),
        *(f"__{real}2{name}_{{}}({real[0]})" for real in ("float", "double") for name in INTEGERS),
        *("__int2float_{}(u)", "__uint2float_{}(u)", "__ll2float_{}(l)", "__ull2float_{}(l)"),
        *("__double2float_{}(d)", "__ll2double_{}(l)", "__ull2double_{}(l)"),
    )
] + ["__frsqrt_rn(f)", "__saturatef(f)", "__int2double_rn(u)", "__uint2double_rn(u)"]

_BY_SIGN = ["add{}s", "sub{}s", "absdiff{}", "avg{}", "min{}", "max{}", "sad{}"]
_BY_SIGN += [f"{kind}{test}{{}}" for kind in ("cmp", "set") for test in ("lt", "le", "gt", "ge")]
_PACKED = [name.format(sign) for name in _BY_SIGN for sign in "su"]
_PACKED += ["add", "sub", "haddu", "cmpeq", "cmpne", "seteq", "setne"]
BITS = [
    *(f"__v{name}{count}(u, v)" for name in _PACKED for count in (2, 4)),
    *(f"__v{name}{count}(u)" for name in ("neg", "negss", "abs", "absss") for count in (2, 4)),
    *(f"__{name}({cast}(u), {cast}(v), {cast}(w))" for name in ("dp4a", "dp2a_lo", "dp2a_hi") for cast in ("int", "")),
    "__dp4a(make_char4(u, v, w, 3), make_char4(w, -5, u, v), 7)",
    *(f"{name}(u, v)" for name in ("__mul24", "__umul24", "__rhadd", "__uhadd", "__urhadd", "umin", "umax")),
    *(f"{name}(l, Word(w) << 32)" for name in ("llmin", "llmax", "ullmin", "ullmax")),
    *(f"__funnelshift_{name}(u, v, w % 40)" for name in ("l", "r", "lc", "rc")),
    *("__hadd(int(u), int(v))", "__sad(u, v, w)", "__usad(u, v, w)", "__fns(u, v % 32, int(w % 9) - 4)"),
    *("__double2hiint(l)", "__double2loint(l)", "__hiloint2double(u, v)"),
    "cuda::std::popcount(l) + cuda::std::numeric_limits<short>::max()",
    "(cuda::std::array<unsigned, 2>{u, v})[w % 2]",
]


def _halves(half, kind):
    a, b, c = (f"__float2{half}({name})" for name in "fgh")
    x, y, z = (f"{kind}2({first}, {second})" for first, second in ((a, b), (b, c), (c, a)))
    names = ("short", "ushort", *INTEGERS)
    return [
        *(f"__float2{half}_{mode}(f)" for mode in MODES),
        *(f"__{half}2{name}_{mode}({a})" for name in names for mode in MODES),
        *(f"__{name}2{half}_{mode}(l >> w % 64)" for name in names for mode in MODES),
        *(f"__h{name}({a}, {b})" for name in ("add", "sub", "mul", "add_sat", "lt", "geu")),
        *(f"__h{name}({a}, {b})" for name in ("min", "max", "min_nan", "max_nan")),
        f"__hmax2_nan({x}, {y})",
        *(f"__hfma{form}({a}, {b}, {c})" for form in ("", "_sat", "_relu")),
        *(f"__hfma2{form}({x}, {y}, {z})" for form in ("", "_sat", "_relu")),
        *(f"h{name}({a})" for name in ("ceil", "floor", "trunc", "rint")),
        *(f"__double2{half}(d)", f"__hcmadd({x}, {y}, {z})", f"{x} * {y}", f"h2floor({x})", f"float({a} + {b})"),
        *(f"__shfl_xor_sync(~0u, {a}, 1)", f"__shfl_down_sync(~0u, {x}, 3)", f"__nv_fp8_e4m3({a}).__x"),
    ]


HALVES = [
    *_halves("half", "__half"),
    *_halves("bfloat16", "__nv_bfloat16"),
    *(f"float(__nv_fp8_{form}(f))" for form in ("e4m3", "e5m2")),
    "__nv_cvt_float2_to_fp8x2(make_float2(f, g), __NV_SATFINITE, __NV_E4M3)",
]

_OF_LANES = (
    *("{}.thread_rank() | {}.size() << 8", "{}.shfl(d, u % {}.size())", "{}.shfl_up(u, 3)", "{}.shfl_down(l, 2)"),
    *("{}.ballot(u & 1)", "!!{}.any(u % 7 == 0) + 2 * !!{}.all(u % 7)", "{}.match_any(u % 3)"),
    *("cg::reduce({}, f, cg::plus<float>())", "cg::reduce({}, int(u), cg::less<int>())"),
    *("cg::reduce({}, l, cg::bit_xor<Word>())", "cg::inclusive_scan({}, g)", "cg::exclusive_scan({}, u)"),
    *("cg::inclusive_scan({}, u, cg::greater<unsigned>())", "cg::invoke_one_broadcast({}, [&] { return u; })"),
    "rank_and_size({})",
)
GROUPS = [
    *(text.replace("{}", group) for group in ("tile", "warp", "some") for text in _OF_LANES),
    *(f"__reduce_{name}_sync(~0u, int(u))" for name in ("add", "min", "max")),
    *(f"__reduce_{name}_sync(0xffu << (me & 24), u)" for name in ("add", "min", "max", "and", "or", "xor")),
    *("tile.meta_group_rank() | tile.meta_group_size() << 8", "tile.shfl_xor(u, 5)", "rank_and_size(block)"),
    *("rank_and_size(cg::tiled_partition(block, 4))", "cg::tiled_partition<4>(tile).meta_group_rank()"),
    *("cg::labeled_partition(warp, u % 4).thread_rank()", "cg::this_grid().thread_rank()", "block.group_index().x"),
]

_OF_ONE = ("sinpi", "cospi", "rsqrt", "rcbrt", "erfcx", "erfinv", "erfcinv", "normcdf", "normcdfinv")
APPROXIMATE = [
    *(f"double({name}f(f))" for name in _OF_ONE),
    *(f"{name}(d)" for name in _OF_ONE),
    *("rhypot(d, e)", "norm3d(d, e, k)", "rnorm3d(d, e, k)", "norm4d(d, e, k, 1)", "rnorm4d(d, e, k, 1)"),
]
_OF_HALF = ("sqrt", "rsqrt", "rcp", "exp", "exp2", "exp10", "log", "log2", "log10", "sin", "cos", "tanh")
APPROXIMATE_HALVES = [f"double(float(h{name}(__float2half(f))))" for name in _OF_HALF]


def source(expressions):
    rows = "".join(f"out[{row} * all + me] = bits({text});\n" for row, text in enumerate(expressions))
    return HEAD + KERNEL.replace("BODY", rows)


def evaluate(executor, expressions):
    """The bits of each, by its text."""
    with gpunetio.open("rdma", executor=executor) as dev:
        out = dev.xp.zeros((len(expressions), THREADS), "uint64")
        operands = [dev.xp.asarray(numpy.ascontiguousarray(array)) for array in (FLOATS, DOUBLES, WORDS)]
        module = gpunetio.compile(source(expressions), dev, options=["-w"])
        module.evaluate(THREADS // 64, 64, (out, *operands)).wait()
        return dict(zip(expressions, out if dev.xp is numpy else out.get(), strict=True))
