"""Builds CUDA source into a shared library with the host's C++ compiler."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from gpunetio import _native
from gpunetio.errors import CompileError, Unavailable
from gpunetio.executors.program import Compiler, Program, describe_kernels

LONGEST_COMPILE = 600  # seconds
PRELUDE = "gpunetio/cpu/prelude.h"

# They tune GPU code and mean nothing here, so that one call to compile() serves both executors.
GPU_ONLY_OPTION = re.compile(
    r"--?(use_fast_math|ftz|prec-div|prec-sqrt|fmad|maxrregcount|lineinfo|generate-line-info|G$|device-debug|arch"
    r"|gpu-architecture|restrict|extra-device-vectorization|Xptxas|ptxas-options|default-device|device-int128"
    r"|device-as-default-execution-space|diag-|dopt|Ofc|Ofast-compile|minimal)"
)

# What the compiler says, what the source must also show, and the feature's name.
REFUSED = (
    (
        r"poisoned.*(asm|identifier)|impossible constraint|in .asm|no such instruction|unknown mnemonic",
        "",
        "inline PTX",
    ),
    (r"cub/", "", "CUB"),
    (r"cooperative_groups", "", "cooperative groups"),
    (
        r"cuda_(fp16|bf16|fp8)\.h|\b(__half2?|__nv_bfloat162?|half2?)\b. (does not name|was not|has not)",
        "",
        "half types",
    ),
    (r"__cluster|clusterIdx|clusterDim", "", "clusters"),
    (r"undefined (reference|symbol)", r"extern\s+(\w+\s+)*?__shared__", "extern __shared__"),
)


class HostCompiler(Compiler):
    prelude = f"#include <{PRELUDE}>"

    def __init__(self) -> None:
        named = shlex.split(os.environ.get("CXX", ""))
        found = next(filter(None, map(shutil.which, named[:1] or ["c++", "g++", "clang++"])), None)
        if found is None:
            missing = (
                f"CXX names '{named[0]}', which was not found" if named else "none of c++, g++, clang++ is on PATH"
            )
            raise Unavailable(
                f"The cpu executor needs a C++ compiler, and {missing}. Install one (apt install g++), or set CXX."
            )
        self._command = [found, *named[1:]]
        file = Path(found).resolve()
        self.identity = repr((self._command, str(file), file.stat().st_mtime_ns, os.uname().machine, _native.__file__))

    def build(self, program: Program) -> bytes:
        flags = ["-DGPUNETIO_CPU", *(flag for flag in program.flags() if not GPU_ONLY_OPTION.match(flag))]
        with tempfile.TemporaryDirectory(prefix="gpunetio-") as folder:
            source, library = Path(folder, program.name), Path(folder, "kernels.so")
            source.write_text(program.source, encoding="utf-8")
            expanded = self._run(program, source, ["-E", "-P", *flags, "-x", "c++", str(source)])
            names = kernel_names(expanded)
            entries = "".join(f"GPUNETIO_CPU_ENTRY({name})\n" for name in names)
            source.write_text(program.source + describe_kernels(names) + entries, encoding="utf-8")
            # The coverage callback pre-empts threads. Linking to the extension by path finds the loaded copy.
            build = ["-O1", "-fPIC", "-shared", "-fsanitize-coverage=trace-pc", "-fno-strict-aliasing", "-include"]
            build += [PRELUDE, f"-fmacro-prefix-map={folder}/=", *flags, "-x", "c++", str(source), "-x", "none"]
            build += [str(_native.__file__), "-Wl,-z,defs", "-Wl,-Bsymbolic", "-o", str(library)]
            self._run(program, source, build)
            return library.read_bytes()

    def _run(self, program: Program, source: Path, arguments: list[str]) -> str:
        try:
            result = subprocess.run(
                [*self._command, *arguments],
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=LONGEST_COMPILE,
                env=os.environ | {"LC_ALL": "C"},
                stdin=subprocess.DEVNULL,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise CompileError(f"{program.name} took over {LONGEST_COMPILE} s to compile. Split it up.") from None
        if result.returncode:
            log = result.stderr.replace(f"{source.parent}/", "")
            raise program.error(log, _refusal(log, program.source))
        return result.stdout


def kernel_names(preprocessed: str) -> list[str]:
    """The kernels that have C linkage, as NVRTC would list them."""
    text = re.sub(r'"(?!C")(\\.|[^"\\\n])*"|\'(\\.|[^\'\\\n])\'|"C"', lambda m: "@" * (m[0] == '"C"'), preprocessed)
    attribute = r"(?:__launch_bounds__|__maxnreg__|__cluster_dims__|__attribute__)\s*\((?:[^()]|\([^()]*\))*\)"
    text = re.sub(attribute, " ", text)
    names: dict[str, bool] = {}  # whether each has a body
    in_c = [False]
    for statement, end in re.findall(r"([^{};]*)([{};])", text):
        has_c_linkage = in_c[-1] or "@" in statement
        if "__global__" in statement and (name := re.search(r"(\w+)\s*\(", statement)):
            if has_c_linkage:
                names[name[1]] = names.get(name[1], False) or end == "{"
            elif end == "{" and name[1] in names:  # declared with C linkage earlier
                names[name[1]] = True
        if end == "{":
            in_c.append(bool(re.search(r"extern\s*@\s*$", statement)))
        elif end == "}" and len(in_c) > 1:
            in_c.pop()
    return [name for name, defined in names.items() if defined]


def _refusal(log: str, source: str) -> str:
    for in_log, in_source, feature in REFUSED:
        if re.search(in_log, log, re.IGNORECASE) and re.search(in_source, source):
            return f"The cpu executor has no {feature}: put that code under #ifndef GPUNETIO_CPU, or run it on a GPU."
    return ""
