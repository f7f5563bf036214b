"""Which kernels a source has, and what its mistakes say, under each compiler."""

import re
import warnings
from pathlib import Path

import numpy
import pytest

import gpunetio
from gpunetio._core.kernels.compile import make_program
from gpunetio._runtime import includes
from gpunetio._runtime.program import read_notes, read_signatures

FORMS = r"""
#define MAKE(name, value) extern "C" __global__ void name(int* out) { *out = value; }
#define LARGER(a, b) ((a) > ((b)) ? (a) : (b))
MAKE(by_macro, 1)
#if WANTED
MAKE(wanted, 2)
#else
MAKE(unwanted, 0)
#endif
// extern "C" __global__ void in_comment() {}
__device__ const char* text = "extern \"C\" __global__ void in_string() { '";
extern "C" {
__device__ int helper() { return '}' - 122; }
__global__ void in_block(int* out) { *out = helper(); }
}
#pragma pack(push, 1)
struct Packed { char a; int b; };
#pragma pack(pop)
extern "C" __global__ void __launch_bounds__(LARGER(64, 128), 2)
bounded(int* out) { *out = sizeof(Packed) - 1; }
extern "C" __global__ void declared_first(int* out);
__global__ void declared_first(int* out) { *out = 5; }
MAKE(all, 6) MAKE(rand, 7) MAKE(select, 8) MAKE(remove, 9) MAKE(index, 10) MAKE(random, 11) MAKE(signal, 12)
__global__ void mangled(int* out) {}
template <class Item> __global__ void generic(Item* out) {}

#define length 6
#define text 7
#define block 13
#define block_size 1
extern "C" __global__ void among_macros(T* out) { *out = block * blockDim.x + blockIdx.x; }
"""
DEFINES = {"WANTED": True, "T": "int"}
KERNELS = ["by_macro", "wanted", "in_block", "bounded", "declared_first", "all", "rand", "select", "remove", "index"]
KERNELS += ["random", "signal", "among_macros"]


@pytest.fixture
def build(each_compiler):
    folders = tuple(map(Path, gpunetio.include_dirs()))

    def binary(source, defines=(), options=(), name_expressions=()):
        return each_compiler.build(make_program(source, folders, dict(defines), options, name_expressions))

    return binary


@pytest.fixture(scope="module")
def module(any_device):
    return gpunetio.compile(FORMS, any_device, defines=DEFINES)


def test_every_compiler_finds_the_same_kernels(build):
    signatures = read_signatures(build(FORMS, DEFINES))
    assert {name: only.type for name, (only,) in signatures.items()} == dict.fromkeys(KERNELS, "*i4")


def test_each_form_of_kernel_runs(module, any_device):
    out = any_device.alloc(1, "int32")
    for number, name in enumerate(KERNELS, 1):
        module[name](1, 1, (out,)).wait()
        assert out.read()[0] == number, name


def test_a_missing_kernel_gets_the_nearest_name_and_the_rule(module):
    with pytest.raises(AttributeError, match="Did you mean 'bounded'"):
        module.bouned  # noqa: B018
    with pytest.raises(KeyError, match='mangled is declared extern "C"'):
        module["mangled"]
    assert sorted(module) == dir(module) == sorted(KERNELS)


RDMA = '#include <gpunetio/rdma.cuh>\nextern "C" __global__ void k(gpunetio::rdma::Queue q, gpunetio::rdma::Remote r) {'
MISTAKES = {
    "name": '\nextern "C" __global__ void k(int* out) {\n  *out = error_count; // here\n}',
    "our-template": RDMA + "\n\n  q.put_value(r, make_float4(1, 2, 3, 4)); // here\n}",
    "our-overload": RDMA + "\n  q.wait(3.5); // here\n}",
    "built-in": 'extern "C" __global__ void k(int* out) {\n\n  atomicAdd(*out, 1); // here\n}',
    "include": "\n\n#include <absent.h> // here\n",
    "open-brace": '\nextern "C" __global__ void k(int* out) { // here',
    "namespace": 'namespace inner {\nextern "C" __global__ void hidden() {} // here\n}',
    "namespace-in-block": 'extern "C" { namespace inner {\n__global__ void hidden() {} // here\n}}',
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_an_error_leads_with_the_users_own_line(build, mistake):
    lines = MISTAKES[mistake].split("\n")
    (number,) = (number for number, line in enumerate(lines, 1) if "// here" in line)
    with pytest.raises(gpunetio.CompileError) as caught:
        build(MISTAKES[mistake])
    lead, quoted, *_ = str(caught.value).splitlines()
    assert (caught.value.line, quoted.strip()) == (number, lines[number - 1].strip()), caught.value.log
    assert lead.startswith(f"kernel.cu:{number} does not compile")
    assert ("hidden is not in the global namespace" in lead) == mistake.startswith("namespace")


def test_a_function_with_no_body_is_blamed_on_its_call(each_cxx, cpu_device):
    with pytest.raises(gpunetio.CompileError, match="absent") as caught:
        gpunetio.compile('__device__ void absent();\nextern "C" __global__ void k() {\n absent();\n}', cpu_device)
    assert caught.value.line == 3


def test_a_file_is_blamed_by_its_name_and_finds_the_headers_beside_it(build, tmp_path):
    (tmp_path / "beside.cuh").write_text("#define FOUND 1\n")
    path = tmp_path / "mine.cu"
    path.write_text('#include "beside.cuh"\nstatic_assert(FOUND, "");\nwrong;\n', encoding="utf-8-sig", newline="\r\n")
    with pytest.raises(gpunetio.CompileError, match=r"^mine\.cu:3 "):
        build(path)


def test_a_driver_s_macros_apply_unless_the_caller_gives_others(any_device, monkeypatch):
    monkeypatch.setattr(any_device._ports[0].driver, "defines", {"ONES": "1", "TENS": "2"})
    source, out = 'extern "C" __global__ void k(char* out) { *out = 10 * TENS + ONES; }', any_device.alloc(1)
    gpunetio.compile(source, any_device, defines={"TENS": 3}).k(1, 1, (out,)).wait()
    assert out.read()[0] == 31


def test_defines_and_options_stay_text(any_device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "$(touch made); `touch made` --include-path=a 'b' > made"
    source = """extern "C" __global__ void k(char* out) {
        const char text[] = FIRST SECOND;
        for (int i = 0; i < sizeof text; ++i) out[i] = text[i];
        out[200] = FLAG + 2 * OFF + int(10 * REAL);
    }"""
    defines = {"FIRST": f'"{text}"', "FLAG": None, "OFF": False, "REAL": 2.5}
    options = ["-D", f'SECOND="{text}"', "--use_fast_math", "-lineinfo", "--std=c++20"]
    out = any_device.alloc(201)
    gpunetio.compile(source, any_device, defines=defines, options=options).k(1, 1, (out,)).wait()
    assert (out.read()[:200].tobytes().rstrip(b"\0").decode(), out.read()[200]) == (2 * text, 26)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("source", "keywords", "error", "words"),
    [
        (b"", {}, TypeError, "text or a Path"),
        ("kernels/mine.cu", {}, TypeError, "Path('kernels/mine.cu')"),
        (Path("absent.cu"), {}, gpunetio.CompileError, "absent.cu cannot be read"),
        ("\0", {}, gpunetio.CompileError, "no NUL"),
        ("", {"options": "-O2"}, TypeError, "list of strings"),
        ("", {"options": iter(["-DA"])}, TypeError, "list of strings"),
        ("", {"options": ["--no-such-option"]}, gpunetio.CompileError, "no-such-option"),
        ("", {"name_expressions": "k<int>"}, TypeError, "list of strings"),
        *(
            ("", {"name_expressions": [text]}, gpunetio.UsageError, "names one kernel")
            for text in (
                "",
                "k<int",
                "k<int>; int x",
                "k<int>, j",
                "k<int>()",
                "k\n#error",
                "k</*>",
                "k<int> x",
                "k<)(>",
            )
        ),
        ("", {"defines": {"A B": 1}}, gpunetio.UsageError, "identifier"),
        ("", {"defines": {"A": "1\n#error"}}, gpunetio.UsageError, "one line"),
    ],
)
def test_a_wrong_argument_to_compile_is_named(any_device, source, keywords, error, words):
    with pytest.raises(error, match=re.escape(words)):
        gpunetio.compile(source, any_device, **keywords)


def test_compile_needs_a_device():
    with pytest.raises(TypeError, match="one or more devices"):
        gpunetio.compile("")


TEMPLATES = """
namespace math {
template <class T, int factor> __global__ void scale(T* x, T add) { x[threadIdx.x] = x[threadIdx.x] * factor + add; }
}
__global__ void mangled(int* x) { *x = 9; }
__global__ void twice(int*) {}
__global__ void twice(float*) {}
extern "C" __global__ void plain(int* x) { *x = 8; }
"""
EXPRESSIONS = ["math::scale<float, 2>", "&::math::scale<WIDE, (3 > 2) + 2>", "mangled", "plain"]


def test_every_compiler_gives_the_signatures_of_name_expressions(build):
    signatures = read_signatures(build(TEMPLATES, {"WIDE": "long long"}, name_expressions=EXPRESSIONS))
    types = [[parameter.type for parameter in signatures[name]] for name in sorted(signatures)]
    assert types == [["*f4", "f4"], ["*i8", "i8"], ["*i4"], ["*i4"], ["*i4"]]


def test_template_kernels_run_with_their_arguments_checked(any_device):
    module = gpunetio.compile(TEMPLATES, any_device, defines={"WIDE": "long long"}, name_expressions=EXPRESSIONS)
    assert sorted(module) == sorted(EXPRESSIONS)
    reals, wholes, one = any_device.alloc(4, "float32"), any_device.alloc(4, "int64"), any_device.alloc(1, "int32")
    for _ in range(2):
        module[EXPRESSIONS[0]](1, 4, (reals, 0.5)).wait()
        module[EXPRESSIONS[1]](1, 4, (wholes, 5)).wait()
    module.mangled(1, 1, (one,)).wait()
    assert (reals.read().tolist(), wholes.read().tolist(), one.read()[0]) == ([1.5] * 4, [20] * 4, 9)
    with pytest.raises(TypeError, match="Argument 1 of math::scale<float, 2>"):
        module[EXPRESSIONS[0]](1, 4, (wholes, 0.5))


@pytest.mark.parametrize("expression", ["scale<float, 2>", "math::scale<float>", "twice"])
def test_a_name_expression_that_names_no_one_kernel_is_blamed(build, expression):
    with pytest.raises(gpunetio.CompileError, match="no single kernel for one of name_expressions"):
        build(TEMPLATES, name_expressions=[expression])


def test_warnings_come_from_the_users_code_and_not_from_ours(each_compiler, tmp_path):
    for owner in ("mine", "backend"):
        (tmp_path / owner).mkdir()
        (tmp_path / owner / f"{owner}.h").write_text(f"#warning from {owner}\n")
    source = RDMA + "\n  int idle;\n  q.put_value(r, 1);\n}\n#include <mine.h>\n#include <backend.h>\n"
    folders = (*map(Path, gpunetio.include_dirs()), tmp_path / "backend")
    binary = each_compiler.build(make_program(source, folders, {}, [f"-I{tmp_path}/mine"]))
    header, own = sorted(read_notes(binary).warnings)
    assert "from mine" in header
    assert re.match(r"kernel.cu[:(]3\b.*idle", own)


def test_a_warning_is_raised_at_the_caller_on_each_compile_unless_switched_off(any_device):
    source = 'extern "C" __global__ void k() { int idle; }'
    for _ in range(2):
        with pytest.warns(gpunetio.CompileWarning, match="idle") as caught:
            gpunetio.compile(source, any_device)
        assert [one.filename for one in caught] == [__file__]
    with warnings.catch_warnings(action="error"):
        gpunetio.compile(source, any_device, options=["-w"])


DYNAMIC_SHARED = """
extern __shared__ __align__(16) unsigned char raw[];
extern __shared__ unsigned char raw[];
namespace inner { extern __shared__ double reals[]; }
struct Pair { int a = 1, b = 2; };
template <class T> __device__ T* typed() { extern __shared__ T items[]; return items; }
template <class T> __global__ void reverse(T* out, int n) {
    extern __shared__ Pair pairs[];
    __shared__ int fixed;
    T* items = reinterpret_cast<T*>(raw);
    fixed = n;
    for (int i = threadIdx.x; i < n; i += blockDim.x) items[i] = blockIdx.x * n + i;
    __syncthreads();
    void* start = raw;
    void* volatile others[] = {inner::reals, typed<int>(), pairs};
    bool one = others[0] == start && others[1] == start && others[2] == start && (size_t)others[0] % 16 == 0;
    for (int i = threadIdx.x; i < n; i += blockDim.x) out[blockIdx.x * n + i] = one ? items[fixed - 1 - i] : -1;
}
"""


def test_dynamic_shared_arrays_are_one_region_for_each_block(each_cxx, cpu_device):
    names = {"reverse<int>": "int32", "reverse<double>": "float64"}
    with warnings.catch_warnings(action="error"):
        module = gpunetio.compile(DYNAMIC_SHARED, cpu_device, name_expressions=list(names))
    for name, dtype in names.items():
        n = (227 << 10) // numpy.dtype(dtype).itemsize
        out = cpu_device.alloc((3, n), dtype)
        module[name](3, 32, (out, n), shared_mem=227 << 10).wait()
        assert (out.read() == numpy.arange(3 * n).reshape(3, n)[:, ::-1]).all()


def test_modules_do_not_share_the_variables_of_templates_of_one_name(each_cxx, cpu_device):
    source = "template <class Item> __global__ void count(Item* out) { static Item calls = START; *out = ++calls; }"
    out = cpu_device.alloc(1, "int32")
    for start in (10, 20):
        module = gpunetio.compile(source, cpu_device, defines={"START": start}, name_expressions=["count<int>"])
        module["count<int>"](1, 1, (out,)).wait()
        assert out.read()[0] == start + 1


@pytest.mark.parametrize(
    ("text", "header", "keywords", "expected"),
    [
        ("// Post::defer\n/* defer */ int deferred, Poster;", "// defer", {}, False),
        ("auto when = gpunetio::Post::defer;", "", {}, True),
        ('auto url = "a//b"; auto when = gpunetio::Post(1);', "", {}, True),
        ("", "auto when = gpunetio::Post::defer;", {}, True),
        ("", "", {"defines": {"WHEN": "gpunetio::Post::defer"}}, True),
    ],
)
def test_a_program_may_defer_if_the_users_own_code_says_so(each_compiler, tmp_path, text, header, keywords, expected):
    (tmp_path / "mine.h").write_text(header)
    source = f"#include <gpunetio/rdma.cuh>\n#include <mine.h>\n{text}"
    folders = tuple(map(Path, gpunetio.include_dirs()))
    program = make_program(source, folders, keywords.get("defines", {}), [f"-I{tmp_path}"])
    assert includes.find(program, each_compiler.search(program)).may_defer == expected
