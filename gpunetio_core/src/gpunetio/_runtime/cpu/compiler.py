"""Builds CUDA source into a shared library with the host's C++ compiler."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from gpunetio._errors import CompileError, Unavailable
from gpunetio._native import __file__ as EXTENSION
from gpunetio._runtime import elf
from gpunetio._runtime.cpu import checker
from gpunetio._runtime.program import (
    INCLUDE,
    NAME_EXPRESSIONS,
    SIGNATURE_HEADER,
    SIGNATURES,
    Compiler,
    Notes,
    Program,
    Search,
    describe_kernels,
)
from gpunetio._runtime.toolkit import toolkit_includes

LONGEST_COMPILE = 600  # seconds
DYNAMIC_SHARED_BYTES = 227 << 10  # an H100's
PRELUDE = "gpunetio/cpu/prelude.h"
SEARCH = ("-DGPUNETIO_CPU", f"-I{INCLUDE}/gpunetio/cpu/standard", "-iquote", ".")
BUILD = (
    *("-O1", "-fPIC", "-fno-strict-aliasing"),
    *("-gdwarf-4", "-g1"),  # for the lines of a fault, and of an undefined name
    "-fvisibility=hidden",  # or g++ shares a template's __shared__ variables with other modules that use its name
    "-fsanitize-coverage=trace-pc",  # its callback pre-empts threads
    "-fstack-clash-protection",  # or a large frame would step over its stack's guard, into another thread's
)
LINK = ("-fPIC", "-fvisibility=hidden", "-shared", "-Wl,-z,defs", "-Wl,-Bsymbolic")
WARNINGS = (  # about as NVRTC's
    *("-Wunused-variable", "-Wunused-but-set-variable", "-Wuninitialized", "-fdiagnostics-color=never"),
    *("-Wno-attributes", "-Wno-psabi", "-Wno-pass-failed", "-Wno-return-type-c-linkage"),
)
# The race checker takes the sanitizers' instrumentation, and gpunetio/check/instrumentation.h for their libraries.
COPIES = ("memcpy", "memmove", "memset")
CHECKED = ("-fsanitize=thread,alignment,float-cast-overflow", "-U_FORTIFY_SOURCE")
CHECKED_BY_GCC = ("--param=tsan-distinguish-volatile=1", *(f"-fno-builtin-{name}" for name in COPIES), "-Wno-tsan")
CHECKED_BY_CLANG = ("-mllvm", "-tsan-distinguish-volatile=1", "-mllvm", "-tsan-instrument-read-before-write=1")
CHECKED_LINK = (
    *(f"-Wl,--wrap={name}" for name in COPIES),
    "-O1",
    "-x",
    "c++",
    f"{INCLUDE}/gpunetio/check/instrumentation.h",
)
SEARCH_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH", "GCC_EXEC_PREFIX", "COMPILER_PATH")
WITHOUT_ATTRIBUTES = "#include <gpunetio/cpu/toolkit.h>\n" + "".join(
    f"#define {name}(...)\n" for name in ("__launch_bounds__", "__maxnreg__", "__cluster_dims__", "__attribute__")
)

# A GPU has no C library, so a kernel may be called `select` or `remove`. Here it then needs another name.
CLASH = r"previous declaration.*\b{0}\(|previous declaration is here\n.*\b{0} ?\(|old declaration.*\b{0}\("
C_LIBRARY = "".join(f"#include <{name}>\n" for name in ("cmath", "cstdio", "cstdlib", "cstring"))

# They tune GPU code and mean nothing here, so that one call to compile() serves both executors.
GPU_ONLY_OPTION = re.compile(
    r"--?(use_fast_math|ftz|prec-div|prec-sqrt|fmad|maxrregcount|lineinfo|generate-line-info|G$|device-debug|arch"
    r"|gpu-architecture|restrict|extra-device-vectorization|Xptxas|ptxas-options|default-device|device-int128"
    r"|device-as-default-execution-space|diag-|dopt|Ofc|Ofast-compile|minimal|split-compile)"
)

# What the compiler says, and the feature's name. PTX comes last, since the others are made of it.
REFUSED = (
    (r"\bcub/|error: .*'cub'", "CUB"),
    (r"\bthrust/", "Thrust"),
    (r"error: .*'(cuda(Texture|Surface)Object_t|(tex|surf)[123]D\w*)'", "textures or surfaces"),
    (r"error: .*(__pipeline_|__mbarrier_)|cuda_(pipeline|awbarrier)|memcpy_async\.h", "asynchronous copies"),
    (r"\bnvcuda\b|\bwmma::|\bmma\.h", "tensor cores"),
    (r"error: .*'(__cvta_\w+|__is(Global|Shared|Constant|Local))'", "address spaces"),
    (r"(error|static.assert).*tiles of several warps|error: .*block_tile_memory", "tiles of several warps"),
    (r"__cluster|clusterIdx|clusterDim|error: .*\b(this_cluster|cluster_group)\b", "clusters"),
    (
        r"impossible constraint|in .asm|no such instruction|unknown mnemonic"
        r"|invalid (register name|instruction|\w+ constraint)|inline asm",
        "inline PTX",
    ),
)
TOOLKIT_HEADER = re.compile(r"\b(cuda[_/][\w/.]+|math_constants\.h|cuComplex\.h)(: No such file|' file not found)")


class HostCompiler(Compiler):
    def __init__(self) -> None:
        try:
            named = shlex.split(os.environ.get("CXX", ""))
        except ValueError as error:
            raise Unavailable(f"CXX is not a command line: {error}. Correct or unset it.") from None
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
        installed = (str(file), file.stat().st_mtime_ns, os.uname().machine)
        flags = BUILD, LINK, WARNINGS, CHECKED, CHECKED_BY_GCC, CHECKED_BY_CLANG, CHECKED_LINK
        self.identity = repr((self._command, installed, flags, DYNAMIC_SHARED_BYTES, EXTENSION))
        self._toolkit = [f"-idirafter{folder}" for folder in toolkit_includes()]
        self.environment = repr([*map(os.environ.get, SEARCH_VARIABLES), *self._toolkit])

    def search(self, program: Program) -> Search:
        with self._workspace(program) as (folder, run):
            rule = folder / "rule"
            last = f"\n\n#include <{SIGNATURE_HEADER}>\n"
            log = run(_preamble(program), last, *BUILD, "-M", "-MF", str(rule), "-MT", "x", "-Wp,-v").stderr
            words = re.findall(r"(?:\\[ #]|\S)+", os.fsdecode(rule.read_bytes()).replace("\\\n", " "))[1:]
        files = (re.sub(r"\\([ #])|\$(\$)", r"\1\2", word) for word in words)
        listed = "".join(re.findall(r"search starts here:\n((?: .*\n)*)", log))
        folders = [line[1:] for line in listed.splitlines()] + re.findall(r'ignoring nonexistent directory "(.*)"', log)
        read = tuple(path for path in files if not path.startswith(str(folder)))
        return Search(tuple(folders), (PRELUDE, SIGNATURE_HEADER), files=read)

    def build(self, program: Program) -> bytes:
        with self._workspace(program) as (folder, run):
            names = kernel_names(run(WITHOUT_ATTRIBUTES + program.macros, "", "-E", "-P").stdout)
            first, options = _preamble(program), [*BUILD, *WARNINGS, *self._checking(program, folder)]
            entries = "".join(f"GPUNETIO_CPU_ENTRY({name})\n" for name in (*names, *program.aliases))
            last = describe_kernels(program, names) + entries

            def attempt() -> bytes:
                log = run(first, last, *options, "-c", "-o", str(folder / "kernels.o")).stderr
                return self._link(program, folder) + Notes(warnings=program.own_warnings(log)).pack()

            try:
                return attempt()
            except CompileError as error:
                if clashes := [name for name in names if re.search(CLASH.format(name), error.log)]:
                    first += C_LIBRARY + "".join(f"#define {name} gpunetio_kernel_{name}\n" for name in clashes)
                elif SIGNATURES in error.log or NAME_EXPRESSIONS in error.log:
                    run(first, "", "-fsyntax-only")  # a brace left open is then reported in the user's terms
                    raise
                else:
                    raise
            return attempt()

    def _checking(self, program: Program, folder: Path) -> tuple[str, ...]:
        if not _is_checked(program):
            return ()
        is_clang = "clang" in self._run(program, folder, ["--version"]).stdout
        return *CHECKED, *(CHECKED_BY_CLANG if is_clang else CHECKED_BY_GCC)

    @contextlib.contextmanager
    def _workspace(self, program: Program) -> Iterator[tuple[Path, Callable[..., "subprocess.CompletedProcess[str]"]]]:
        """A temporary folder, and a call that runs the compiler on the program, between two texts."""
        with tempfile.TemporaryDirectory(prefix="gpunetio-") as name:
            folder = Path(name)
            source, preamble = folder / "source" / program.name, folder / "defines"
            source.parent.mkdir()

            def run(first: str, last: str, *arguments: str) -> "subprocess.CompletedProcess[str]":
                preamble.write_text(f"#pragma GCC system_header\n{first}", encoding="utf-8")
                source.write_text(program.text + last, encoding="utf-8")
                inputs = ["-include", str(preamble), *_flags(program), f"-fmacro-prefix-map={source.parent}/="]
                inputs += [*self._toolkit, "-x", "c++", str(source)]
                return self._run(program, folder, [*SEARCH, *arguments, *inputs])

            yield folder, run

    def _link(self, program: Program, folder: Path) -> bytes:
        code, shared, library = folder / "kernels.o", folder / "shared.cpp", folder / "kernels.so"
        inputs = [code]
        if arrays := _dynamic_shared_arrays(code.read_bytes()):
            shared.write_text(_define_dynamic_shared(arrays))
            inputs.append(shared)
        # Linking to the extension by path finds the loaded copy.
        paths = [*map(str, inputs), EXTENSION, "-o", str(library)]
        hooks = CHECKED_LINK if _is_checked(program) else ()
        self._run(program, folder, [*LINK, *paths, *_flags(program), "-w", *hooks])
        return library.read_bytes()

    def _run(self, program: Program, folder: Path, arguments: list[str]) -> "subprocess.CompletedProcess[str]":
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
        except OSError as error:
            raise Unavailable(f"{self._command[0]} cannot be run: {error.strerror}. Set CXX to a compiler.") from None
        result.stderr = result.stderr.replace(f"{folder}/source/", "")
        if result.returncode:
            log = result.stderr.rpartition("End of search list.\n")[2]
            raise program.error(log, _refusal(log))
        return result


def _flags(program: Program) -> list[str]:
    flags = ("-w" if flag == "--disable-warnings" else flag for flag in program.flags())
    return [flag for flag in flags if not GPU_ONLY_OPTION.match(flag)]


def _is_checked(program: Program) -> bool:
    return f"-D{checker.MACRO}=1" in program.options


def _preamble(program: Program) -> str:
    # So that the hooks' source is among the module's inputs, and the prelude knows too.
    checked = f"#define {checker.MACRO} 1\n#include <gpunetio/check/instrumentation.h>\n" * _is_checked(program)
    return f"{checked}#include <{PRELUDE}>\n{program.macros}"


def _dynamic_shared_arrays(code: bytes) -> list[str]:
    """`extern __shared__` leaves a thread-local symbol undefined. So may the standard library, for its own."""
    symbols = elf.symbols(code) if code.startswith(b"\x7fELF") else ()  # with -flto, clang writes bitcode
    return [one.name for one in symbols if one.type == elf.STT_TLS and not one.defined and one.name[:4] != "_ZSt"]


def _define_dynamic_shared(arrays: Sequence[str]) -> str:
    """Source that gives them all one region. A block has its OS thread to itself, and so this region too."""
    size = DYNAMIC_SHARED_BYTES
    lines = [f'extern "C" {{ alignas(1024) __thread char gpunetio_shared[{size}]; void __tls_init() {{}} }}']
    for index, name in enumerate(arrays):
        array = f'extern __thread char gpunetio_array_{index}[{size}] __asm__("{name}")'
        lines.append(f'{array} __attribute__((alias("gpunetio_shared")));')
        # g++ calls the initialiser of an array that is declared in a function, without asking whether it has one.
        initialiser = "_ZTH" + (name[2:] if name.startswith("_Z") else f"{len(name.encode())}{name}")
        lines.append(f'void gpunetio_init_{index}() __asm__("{initialiser}") __attribute__((alias("__tls_init")));')
    return "\n".join(lines) + "\n"


def kernel_names(preprocessed: str) -> list[str]:
    """The kernels that have C linkage, as NVRTC would list them."""
    text = re.sub(r'"(?!C")(\\.|[^"\\\n])*"|\'(\\.|[^\'\\\n])\'|"C"', lambda m: "@" * (m[0] == '"C"'), preprocessed)
    text = re.sub(r"^\s*#.*|\[\[.*?\]\]", " ", text, flags=re.MULTILINE)  # pragmas and attributes
    names: dict[str, bool] = {}  # whether each has a body
    in_c = [False]
    for statement, end in re.findall(r"([^{};]*)([{};])", text):
        has_c_linkage = in_c[-1] or "@" in statement
        if "__global__" in statement and (name := re.search(r"(\w+)\s*\(", statement.partition("__global__")[2])):
            if has_c_linkage:
                names[name[1]] = names.get(name[1], False) or end == "{"
            elif end == "{" and name[1] in names:  # declared with C linkage earlier
                names[name[1]] = True
        if end == "{":
            inherits = in_c[-1] and re.search(r"\bnamespace\b", statement)
            in_c.append(bool(inherits or re.search(r"extern\s*@\s*$", statement)))
        elif end == "}" and len(in_c) > 1:
            in_c.pop()
    return [name for name, defined in names.items() if defined]


def _refusal(log: str) -> str:
    if missing := TOOLKIT_HEADER.search(log):
        return f"The cpu executor takes {missing[1]} from NVIDIA's headers: pip install 'gpunetio[headers]'."
    for pattern, feature in REFUSED:
        if re.search(pattern, log, re.IGNORECASE):
            return f"The cpu executor has no {feature}: put that code under #ifndef GPUNETIO_CPU, or run it on a GPU."
    return ""
