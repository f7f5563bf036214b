"""Builds CUDA source into a cubin. It needs no GPU, so CI checks all device code through it."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from cuda.bindings import nvrtc

from gpunetio._errors import CompileError, Unavailable
from gpunetio._runtime.cuda.ptx import REGISTERS, Ptx
from gpunetio._runtime.program import (
    SIGNATURE_HEADER,
    SIGNATURE_TEXT,
    Compiler,
    Notes,
    Program,
    Search,
    describe_kernels,
)
from gpunetio._runtime.toolkit import toolkit_includes

WARM_PRINTF = "gpunetio_warm_printf"

# NVRTC has no standard headers. With these, the includes that a host compiler accepts work here too.
_INTEGERS_HEADER = "gpunetio/core/integers.h"
_INTEGERS = f"#include <{_INTEGERS_HEADER}>\n"
STANDARD_HEADERS = dict.fromkeys(("stdint.h", "cstdint"), _INTEGERS) | dict.fromkeys(
    ("stddef.h", "cstddef", "stdio.h", "cstdio", "string.h", "cstring", "math.h", "cmath", "assert.h", "cassert"), ""
)

# Turns kernels into functions that nothing calls, so that asking for their types generates no code.
_DECLARATIONS_ONLY = """\
#undef __global__
#define __global__ __device__ inline
#undef __launch_bounds__
#define __launch_bounds__(...)
#undef __maxnreg__
#define __maxnreg__(...)
#undef __cluster_dims__
#define __cluster_dims__(...)
#undef __grid_constant__
#define __grid_constant__
#line 1
"""


_VERSION_HEADERS = ("cuda_runtime_api.h", "cuda/std/__cccl/version.h")


@dataclass(frozen=True)
class _Output:
    cubin: bytes
    ptx: str
    log: str
    symbols: list[str]  # of the name expressions


class Nvrtc(Compiler):
    def __init__(self, architecture: str) -> None:
        try:
            _, *version = nvrtc.nvrtcVersion()
        except (RuntimeError, OSError) as error:
            raise Unavailable(
                f"NVRTC did not load: {str(error).splitlines()[0]}. Install it: pip install nvidia-cuda-nvrtc."
            ) from None
        oldest = min(nvrtc.nvrtcGetSupportedArchs()[1])
        if int(re.sub(r"\D", "", architecture)) < oldest:
            raise Unavailable(
                f"NVRTC {version[0]} builds for sm_{oldest} and later, and this GPU is {architecture}. "
                'Install the "cuda12" extra in place of "cuda": pip install "gpunetio[cuda12]".'
            )
        self._architecture = architecture
        self._toolkit = toolkit_includes()
        headers = [folder / name for folder in self._toolkit for name in _VERSION_HEADERS]
        versions = [hashlib.sha256(path.read_bytes()).hexdigest() for path in headers if path.is_file()]
        self.identity = repr(
            (type(self).__name__, version, architecture, versions, STANDARD_HEADERS, _DECLARATIONS_ONLY)
        )
        self.environment = repr(self._toolkit)

    def search(self, program: Program) -> Search:
        """NVRTC has no option that lists the files it reads, and no variable such as CPATH."""
        toolkit = tuple(map(str, self._toolkit))
        given = (re.fullmatch(r"(?:-I=?|--include-path[= ])\s*(.+)", flag) for flag in program.flags())
        return Search(
            (*(found[1] for found in given if found), *toolkit), (_INTEGERS_HEADER, SIGNATURE_HEADER), toolkit
        )

    def build(self, program: Program) -> bytes:
        source = program.source
        if re.search(r"\b(printf|assert)\b", source):
            source += f'\nextern "C" __global__ void {WARM_PRINTF}(int n) {{ if (n) printf("%d", n); }}\n'
        output = self._compile(program, source, program.flags(), program.name_expressions)
        ptx = Ptx(output.ptx)
        for text, symbol in zip(program.name_expressions, output.symbols, strict=True):
            if symbol not in ptx.kernels:
                raise CompileError(f"name_expressions= has {text!r}, which is no __global__ function with a body.")
        names = [name for name in ptx.kernels if name[:2] != "_Z"]
        declarations = _DECLARATIONS_ONLY + source + describe_kernels(program, names)
        described = self._compile(program, declarations, [*program.flags(), "-w"]).cubin
        notes = Notes(
            warnings=program.own_warnings(output.log, self._toolkit),
            symbols=dict(zip(program.aliases, output.symbols, strict=True)),
            capped=[] if any("maxrregcount" in flag for flag in program.options) else ptx.needing_a_cap(output.cubin),
            dynamic_shared=ptx.using_dynamic_shared_memory(),
        )
        if notes.capped:
            try:
                output = self._compile(program, ptx.source_with_capped(notes.capped), _assembler_flags(program))
            except CompileError:  # as with -G, whose debug sections cannot describe two forms
                flags = [*program.flags(), f"-maxrregcount={REGISTERS}"]
                output = self._compile(program, source, flags, program.name_expressions)
                limited = (
                    f"{program.name}: kernels are limited to {REGISTERS} registers, so that blocks of 1,024 threads "
                    "launch. __launch_bounds__ or -maxrregcount lifts that."
                )
                notes = replace(notes, capped=[], warnings=[*notes.warnings, limited])
        return output.cubin + b"".join(b"\0" + found[0] for found in SIGNATURE_TEXT.finditer(described)) + notes.pack()

    def _compile(self, program: Program, source: str, flags: Sequence[str], expressions: Sequence[str] = ()) -> _Output:
        names = [name.encode() for name in STANDARD_HEADERS]
        texts = [text.encode() for text in STANDARD_HEADERS.values()]
        _, handle = nvrtc.nvrtcCreateProgram(
            (_INTEGERS + "#line 1\n" + source).encode(), program.name.encode(), len(names), texts, names
        )
        try:
            for expression in expressions:
                nvrtc.nvrtcAddNameExpression(handle, expression.encode())
            flags = [f"-arch={self._architecture}", "-default-device", *flags, *(f"-I{path}" for path in self._toolkit)]
            (status,) = nvrtc.nvrtcCompileProgram(handle, len(flags), [flag.encode() for flag in flags])
            log = _fetch_text(handle, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
                raise program.error(log or status.name)
            return _Output(
                _fetch(handle, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN),
                _fetch_text(handle, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX),
                log,
                [(nvrtc.nvrtcGetLoweredName(handle, one.encode())[1] or b"").decode() for one in expressions],
            )
        finally:
            nvrtc.nvrtcDestroyProgram(handle)


class NvrtcForLinking(Nvrtc):
    """Builds device functions for another compiler's kernels: a bare, relocatable cubin."""

    def build(self, program: Program) -> bytes:
        return self._compile(program, program.source, [*program.flags(), "-rdc=true"]).cubin


def _assembler_flags(program: Program) -> list[str]:
    """For PTX that has been through the front end already. Its line tables must not be numbered a second time."""
    flags = (flag for flag in program.flags() if not re.match(r"--?(pre-)?include\b(?!-path)", flag))
    return [re.sub(r"^--?(lineinfo|generate-line-info)$", "-Xptxas=--generate-line-info", flag) for flag in flags]


def _fetch(handle: Any, get_size: Any, get: Any) -> bytes:
    result = bytearray(get_size(handle)[1])
    get(handle, result)
    return bytes(result)


def _fetch_text(handle: Any, get_size: Any, get: Any) -> str:
    return _fetch(handle, get_size, get).rstrip(b"\0").decode(errors="replace")
