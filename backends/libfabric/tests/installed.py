"""The package, installed by pip into a throwaway environment that also sees this one's packages.

In the project's own environment it would change what other tests find. A test file anywhere gets the fixture with
`from backends.libfabric.tests.installed import libfabric_python`.
"""

import os
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[1]


def run(*command, timeout=600, cwd=None, **variables):
    """With none of the caller's settings, so that nothing can name an interface but loopback."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.upper().startswith(("GPUNETIO_", "FI_", "PYTEST_")) or name == "GPUNETIO_CACHE_DIR"
    }
    words = list(map(str, command))
    return subprocess.run(words, env=kept | variables, cwd=cwd or "/", capture_output=True, text=True, timeout=timeout)


def succeeds(*command, **keywords):
    result = run(*command, **keywords)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def files_of(environment):
    return sorted(str(path.relative_to(environment)) for path in environment.rglob("*"))


@pytest.fixture(scope="session")
def libfabric_python(tmp_path_factory):
    """The environment's interpreter. Run the command line as `python -m gpunetio`."""
    folder = tmp_path_factory.getbasetemp() / "libfabric"
    python, record = folder / "bin/python", folder.with_suffix(".before")
    if record.exists():  # by the same fixture in another file
        return python
    probe = [os.environ.get("CXX", "c++"), "-fsyntax-only", "-xc++", "-"]
    if subprocess.run(probe, input=b"#include <rdma/fabric.h>", capture_output=True).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("libfabric is missing: apt install libfabric-dev")
    venv.create(folder, symlinks=True, clear=True)
    packages = folder / f"lib/python{sys.version_info[0]}.{sys.version_info[1]}/site-packages"
    (packages / "project.pth").write_text(f"import site; list(map(site.addsitedir, {site.getsitepackages()}))\n")
    for nvidia in (Path(place, "nvidia") for place in site.getsitepackages()):
        if nvidia.exists() and not (packages / "nvidia").exists():  # NVRTC is looked for there, not on sys.path
            (packages / "nvidia").symlink_to(nvidia)
    before = files_of(folder)
    succeeds(python, "-m", "pip", "install", "--quiet", PROJECT)
    record.write_text("\n".join(before))
    return python
