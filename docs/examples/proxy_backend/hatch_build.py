"""Compiles the host thread's side into the wheel."""

import subprocess
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

import gpunetio


class Hook(BuildHookInterface):
    def initialize(self, version, build_data):
        self.folder = tempfile.TemporaryDirectory()
        source, library = Path(self.root, "gpunetio_relay/relay.c"), Path(self.folder.name, "relay.so")
        subprocess.run(
            ["cc", "-O2", "-shared", "-fPIC", f"-I{gpunetio.get_include()}", source, "-o", library], check=True
        )
        build_data.update(pure_python=False, infer_tag=True, force_include={str(library): "gpunetio_relay/relay.so"})
