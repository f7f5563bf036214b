"""Builds csrc/ into the package's `_native` extension."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from cffi import FFI
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

HERE = Path(__file__).resolve().parent
PACKAGE = HERE / "src/gpunetio_libfabric"
HEADERS = [PACKAGE / "include/gpunetio_libfabric/layout.h", HERE / "csrc/api.h"]
FLAGS = ["-std=c++17", "-O2", "-g0", "-Wall", "-Wextra", "-Wno-missing-field-initializers", "-pthread"]


def core_headers() -> str:
    """Those of the gpunetio that this package will be installed beside, or else of the checkout around it."""
    if not (folder := os.environ.get("GPUNETIO_INCLUDE")):
        # pip isolates a build through PYTHONPATH, which -I ignores.
        ask = [sys.executable, "-I", "-c", "import gpunetio; print(gpunetio.get_include())"]
        folder = subprocess.run(ask, capture_output=True, text=True).stdout.strip()
    folder = folder or str(HERE.parent.parent / "gpunetio_core/src/gpunetio/include")
    if not Path(folder, "gpunetio/host.h").is_file():
        raise SystemExit(
            f"gpunetio/host.h is not in {folder}. Install gpunetio first, or set GPUNETIO_INCLUDE to the folder that "
            "gpunetio.get_include() names."
        )
    return folder


def check_libfabric_headers() -> None:
    compiler = shlex.split(f"{os.environ.get('CXX', 'c++')} {os.environ.get('CPPFLAGS', '')}")
    if not shutil.which(compiler[0]):
        raise SystemExit(f"There is no C++ compiler '{compiler[0]}'. Install one (apt install g++), or set CXX.")
    if subprocess.run([*compiler, "-fsyntax-only", "-xc++", "-"], input=b"#include <rdma/fabric.h>").returncode:
        raise SystemExit(
            "libfabric's headers are missing. Install them (apt install libfabric-dev), or name their folder: "
            "CPPFLAGS=-I/opt/amazon/efa/include"
        )


def declarations(header: Path) -> str:
    """A plain C header, less the lines that cffi's parser does not take."""
    return re.sub(r"^#.*$", "", header.read_text(), flags=re.MULTILINE)


class NativeBuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        check_libfabric_headers()
        self.scratch = tempfile.TemporaryDirectory()
        ffi = FFI()
        ffi.cdef("\n".join(map(declarations, HEADERS)))
        ffi.set_source(
            "gpunetio_libfabric._native",
            '#include "api.h"',
            sources=sorted(map(str, HERE.glob("csrc/*.cpp"))),
            include_dirs=[core_headers(), str(PACKAGE / "include"), str(HERE / "csrc")],
            source_extension=".cpp",
            extra_compile_args=FLAGS,
            extra_link_args=["-pthread", "-ldl"],
            py_limited_api=True,
        )
        built = Path(ffi.compile(tmpdir=self.scratch.name))
        if version == "editable":
            (PACKAGE / built.name).unlink(missing_ok=True)  # a running process may have the old file mapped
            shutil.copy(built, PACKAGE)
        else:
            build_data["force_include"][str(built)] = f"{PACKAGE.name}/{built.name}"
        build_data["pure_python"] = False
        build_data["tag"] = "cp311-abi3-" + re.sub(r"[-.]", "_", sysconfig.get_platform())

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()
