"""Our declarations of libibverbs and libmlx5, against rdma-core's own headers.

One program prints every size, offset and constant that we declare. It is built on rdma-core's headers, and on
abi.h as the native proxy is, and both must print what cffi believes.
"""

import re
import subprocess
from pathlib import Path

import cffi
import pytest

from gpunetio_verbs_open.verbs import library

HEADER = "infiniband/mlx5dv.h"  # it includes verbs.h
IN_ARRAYS = ("ibv_wc", "ibv_sge", "mlx5dv_flow_action_attr")
PRELUDE = r"""
#include <cstddef>
#include <cstdio>
#include <string>
#include <type_traits>

template <class T> std::string shape() {
    if constexpr (std::is_void_v<T>) return "void";
    else return (std::is_pointer_v<T> ? "pointer" : "") + std::to_string(sizeof(T));
}
template <class R, class... A> std::string signature(R (*)(A...)) { return (shape<R>() + ... + (" " + shape<A>())); }
#define NUMBER(...) std::to_string(static_cast<long long>(__VA_ARGS__))
#define FIELD(type, name) decltype(static_cast<type*>(nullptr)->name)
"""


def shape(ffi, ctype):
    if ctype.kind == "void":
        return "void"
    return f"{'pointer' if ctype.kind in ('pointer', 'function') else ''}{ffi.sizeof(ctype)}"


def signature(ffi, function):
    return " ".join(shape(ffi, ctype) for ctype in (function.result, *function.args))


def fields(ctype, prefix="", start=0):
    """The name, offset and type of each field that we use, and of those within it."""
    for name, field in ctype.fields:
        if name.startswith("unused_"):
            continue
        if field.type.kind in ("struct", "union"):
            yield from fields(field.type, f"{prefix}{name}.", start + field.offset)
        else:
            yield prefix + name, start + field.offset, field.type


def declared(source):
    ffi = cffi.FFI()
    ffi.cdef(re.sub(r"^#.*$", "", source, flags=re.MULTILINE))
    return ffi


def layouts(source):
    """Each C++ expression, and the value that cffi expects of it."""
    ffi, expected = declared(source), {}
    for name in re.findall(r"\b((?:IBV|MLX5DV)_\w+) =", source):
        expected[f"NUMBER({name})"] = getattr(ffi.dlopen(None), name)
    for struct in re.findall(r"^((?:struct|union) \w+) \{", source, re.MULTILINE):
        # This one grows at its start, so we find its fields from its end.
        anchor = "context" if struct == "struct verbs_context" else None
        origin, ours = (f" - offsetof({struct}, {anchor})", ffi.offsetof(struct, anchor)) if anchor else ("", 0)
        for name, offset, ctype in fields(ffi.typeof(struct)):
            expected[f"NUMBER(offsetof({struct}, {name}){origin})"] = offset - ours
            if ctype.kind != "array" or ctype.length:  # an open array has no size
                expected[f"shape<FIELD({struct}, {name})>()"] = shape(ffi, ctype)
            if ctype.kind == "function":
                expected[f"signature(FIELD({struct}, {name}){{}})"] = signature(ffi, ctype)
    # A library may read or write the whole of any struct that we allocate.
    for struct in re.findall(r"^((?:struct|union) \w+) \{$", source, re.MULTILINE):
        in_arrays = struct.split()[1] in IN_ARRAYS or struct.startswith("struct ibv_flow_")
        expected[f"NUMBER(sizeof({struct}) {'==' if in_arrays else '<='} {ffi.sizeof(struct)})"] = 1
    return expected


def calls(source, functions):
    ffi = declared(source + functions)
    prototypes = re.findall(r"^(.*) (_?(?:ibv|mlx5dv)_\w+)(\(.*\));$", functions, re.MULTILINE)
    assert len(prototypes) == functions.count(");")
    return {
        f"signature(decltype(&{name}){{}})": signature(ffi, ffi.typeof(f"{result} (*){parameters}"))
        for result, name, parameters in prototypes
    }


@pytest.fixture
def differences(tmp_path, missing_tool):
    if not Path("/usr/include", HEADER).exists():
        missing_tool("rdma-core's headers are missing: apt install libibverbs-dev")

    def compare(header, expected):
        lines = "".join(f"    std::puts({expression}.c_str());\n" for expression in expected)
        program = f'#include "{header}"\n{PRELUDE}\nint main() {{\n{lines}}}\n'
        command = ["c++", "-std=c++17", "-x", "c++", "-", "-o", tmp_path / "abi"]
        subprocess.run(command, input=program, text=True, check=True, timeout=200)
        found = subprocess.check_output(tmp_path / "abi", text=True, timeout=60).splitlines()
        pairs = zip(expected.items(), found, strict=True)
        return {expression: (ours, theirs) for (expression, ours), theirs in pairs if str(ours) != theirs}

    return compare


def test_cffis_layouts_constants_and_calls_are_rdma_cores(differences):
    source = library.ABI.read_text()
    expected = layouts(source) | calls(source, library.FUNCTIONS)
    assert len(expected) > 400
    header = subprocess.check_output(["c++", "-E", "-x", "c++", "-include", HEADER, "/dev/null"], text=True, timeout=60)
    if "__mlx5dv_create_flow" in header:  # it takes a longer action; the symbol that we call keeps the first layout
        del expected["NUMBER(sizeof(struct mlx5dv_flow_action_attr) == 16)"]
        del expected["signature(decltype(&mlx5dv_create_flow){})"]
    assert differences(HEADER, expected) == {}


def test_the_devx_declarations_are_rdma_cores(differences):
    source = library.DEVX_ABI.read_text()
    structs, functions = source.split("struct mlx5dv_devx_umem* mlx5dv_devx_umem_reg_ex")
    functions = "struct mlx5dv_devx_umem* mlx5dv_devx_umem_reg_ex" + functions.replace(",\n", ",")
    expected = layouts(structs) | calls(library.ABI.read_text() + structs, functions)
    assert len(expected) > 40
    assert differences(HEADER, expected) == {}


def test_native_code_lays_them_out_as_cffi_does(differences):
    assert differences(library.ABI, layouts(library.ABI.read_text())) == {}


def test_each_kind_of_slip_is_caught(differences):
    source = """
enum { IBV_QPT_RC = 3 };
struct ibv_sge {
    uint64_t addr;
    uint32_t lkey;
    uint16_t length;
};
struct ibv_port_attr {
    int state;
};
"""
    expected = layouts(source) | calls(source, "int ibv_dealloc_pd(int);")
    assert set(differences(HEADER, expected)) == {
        "NUMBER(IBV_QPT_RC)",
        "NUMBER(offsetof(struct ibv_sge, lkey))",
        "NUMBER(offsetof(struct ibv_sge, length))",
        "shape<FIELD(struct ibv_sge, length)>()",
        "NUMBER(sizeof(struct ibv_port_attr) <= 4)",
        "signature(decltype(&ibv_dealloc_pd){})",
    }
