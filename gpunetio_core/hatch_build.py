"""Builds each csrc/ folder into its package's `_native` extension."""

import re
import runpy
import shutil
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from cffi import FFI
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

CORE_INCLUDE = Path(__file__).parent / "src/gpunetio/include"
FLAGS = ["-std=c++17", "-O2", "-g0", "-Wall", "-Wextra", "-Wno-missing-field-initializers", "-pthread"]


def declarations(header: Path) -> str:
    """A plain C header, less the lines that cffi's parser does not take."""
    text = header.read_text().split("/* cffi stops here */")[0]
    text = re.sub(r"#ifdef __cplusplus.*?#endif", "", text, flags=re.DOTALL)
    return re.sub(r"^#.*$", "", text, flags=re.MULTILINE)


def build(csrc: Path, scratch: str) -> tuple[str, str]:
    """Returns the extension's package and the file that was built."""
    spec = runpy.run_path(str(csrc / "build_ffi.py"))
    headers = [csrc / name for name in spec["HEADERS"]]
    ffi = FFI()
    ffi.cdef("\n".join(map(declarations, headers)))
    ffi.set_source(
        spec["MODULE"],
        "".join(f'#include "{header.resolve()}"\n' for header in headers),
        sources=sorted(map(str, csrc.rglob("*.cpp"))),
        include_dirs=[str(CORE_INCLUDE), *(str(csrc / name) for name in spec["INCLUDE_DIRS"])],
        source_extension=".cpp",
        extra_compile_args=FLAGS,
        extra_link_args=["-pthread"],
        py_limited_api=True,
    )
    return spec["MODULE"].split(".")[0], ffi.compile(tmpdir=scratch)


class NativeBuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.scratch = tempfile.TemporaryDirectory()
        for folder in self.config["folders"]:
            source = Path(self.root, folder)
            package, built = build(source / "csrc", self.scratch.name)
            if version == "editable":
                target = source / "src" / package / Path(built).name
                target.unlink(missing_ok=True)  # a running process may have the old file mapped
                shutil.copy(built, target)
            else:
                build_data["force_include"][built] = f"{package}/{Path(built).name}"
        build_data["pure_python"] = False
        build_data["tag"] = "cp311-abi3-" + re.sub(r"[-.]", "_", sysconfig.get_platform())

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()
