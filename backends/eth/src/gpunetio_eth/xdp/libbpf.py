"""The few calls of libbpf that the driver makes. Each raises OSError, and the caller closes what it returns."""

import functools
import os
from typing import Any

import cffi

from gpunetio.backend import load_library

SONAME = "libbpf.so.1"
INSTALL = "Install it: apt install libbpf1, or dnf install libbpf."

ARRAY, LRU_HASH, ARRAY_OF_MAPS, XSKMAP = 2, 9, 12, 17
XDP_HAS_FRAGS = 1 << 5
MAPPABLE = 1 << 10
ATTACH_FLAGS = {"generic": 1 << 1, "native": 1 << 2}
PROGRAM_TYPE_XDP, ATTACH_TYPE_XDP = 6, 37
NAME = b"gpunetio"  # as `ip link` and bpftool show it
LOG_BYTES = 1 << 16

# Each struct of options starts with its own size, so it may stop after the last field that we set.
DECLARATIONS = """
struct map_options { size_t size; uint32_t btf[4]; uint32_t inner_map, flags; };
struct load_options {
    size_t size; int attempts, attach_type; uint32_t btf, flags, unused[5]; const int* fds;
    const void* functions; uint32_t function_sizes[2]; const void* lines; uint32_t line_sizes[2];
    uint32_t log_level, log_bytes; char* log;
};
struct link_options { size_t size; uint32_t flags, unused; };
int bpf_map_create(int type, const char* name, uint32_t key, uint32_t value, uint32_t entries, struct map_options*);
int bpf_map_update_elem(int map, const void* key, const void* value, uint64_t flags);
int bpf_prog_load(int type, const char* name, const char* licence, const void* code, size_t, struct load_options*);
int bpf_link_create(int program, int interface, int type, struct link_options*);
int bpf_link_update(int link, int program, void* options);
int bpf_link_detach(int link);
"""


@functools.cache
def _open(soname: str) -> tuple[Any, Any]:
    ffi = cffi.FFI()
    ffi.cdef(DECLARATIONS)
    return ffi, load_library(soname, remedy=INSTALL).bind(ffi)


def load() -> tuple[Any, Any]:
    return _open(SONAME)


def create_map(
    kind: int, value_bytes: int, entries: int, *, key_bytes: int = 4, flags: int = 0, inner_map: int = 0
) -> int:
    options = _options("map_options", flags=flags, inner_map=inner_map)
    return _call("bpf_map_create", kind, NAME, key_bytes, value_bytes, entries, options)


def put_descriptor(into: int, index: int, descriptor: int) -> None:
    ffi, _ = load()
    _call("bpf_map_update_elem", into, ffi.new("uint32_t*", index), ffi.new("int*", descriptor), 0)


def load_program(code: bytes, flags: int) -> int:
    """A refusal's text ends with the verifier's last words."""
    log = load()[0].new("char[]", LOG_BYTES)
    options = _options("load_options", attach_type=ATTACH_TYPE_XDP, flags=flags, log=log, log_bytes=LOG_BYTES)
    try:
        return _call("bpf_prog_load", PROGRAM_TYPE_XDP, NAME, b"", code, len(code) // 8, options)
    except OSError as error:
        words = load()[0].string(log).decode(errors="replace").splitlines()[-3:-1]
        raise OSError(error.errno, "; ".join([str(error.strerror), *words])) from None


def attach(program: int, interface: int, mode: str) -> int:
    """A link, which holds the program there for as long as it is open."""
    options = _options("link_options", flags=ATTACH_FLAGS[mode])
    return _call("bpf_link_create", program, interface, ATTACH_TYPE_XDP, options)


def replace(link: int, program: int) -> None:
    """Each packet meets either the old program or the new."""
    _call("bpf_link_update", link, program, load()[0].NULL)


def detach(link: int) -> None:
    _call("bpf_link_detach", link)


def _options(kind: str, **fields: object) -> Any:
    ffi, _ = load()
    return ffi.new(f"struct {kind}*", {"size": ffi.sizeof(f"struct {kind}"), **fields})


def _call(name: str, *arguments: object) -> int:
    result: int = getattr(load()[1], name)(*arguments)
    if result < 0:
        raise OSError(-result, os.strerror(-result))
    return result
