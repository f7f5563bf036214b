"""Fixtures for the core's tests. None is automatic."""

import importlib
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import gpunetio
from gpunetio import hooks
from gpunetio._runtime.cpu.compiler import HostCompiler

PLUGINS = Path(__file__).parent / "plugins"

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMPI_MCA_btl": "self,vader", "OMPI_MCA_oob_tcp_if_include": "lo"}
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}


@pytest.fixture
def no_config(monkeypatch, tmp_path):
    """No variable, no file and no card, in an empty current folder."""
    for name in list(os.environ):
        if name.upper().startswith("GPUNETIO_") and name != "GPUNETIO_CACHE_DIR":
            monkeypatch.delenv(name)
    monkeypatch.setenv("SYSFS_PATH", str(tmp_path / "sys"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def install(monkeypatch, tmp_path_factory):
    """Installs a package as pip would: files, and a dist-info folder with its entry points."""
    monkeypatch.syspath_prepend(PLUGINS)
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "docs/examples/tiny_backend")
    written = []

    def install_package(*, backends=(), add_ons=(), files=()):
        site = tmp_path_factory.mktemp("site")
        info = site / f"{site.name}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {site.name}\nVersion: 1.0\n")
        lines = []
        for group, entries in (("gpunetio.backends", backends), ("gpunetio.hooks", add_ons)):
            lines += [f"[{group}]", *(f"{name} = {target}" for name, target in dict(entries).items())]
        (info / "entry_points.txt").write_text("\n".join(lines))
        for name, text in dict(files).items():
            (site / name).write_text(textwrap.dedent(text))
            written.append(Path(name).stem)
        monkeypatch.syspath_prepend(site)
        hooks.manager.cache_clear()
        return site

    yield install_package
    hooks.manager.cache_clear()
    for name in written:
        sys.modules.pop(name, None)


@pytest.fixture
def stub(install):
    """Installs the lax backend under another name, with other candidates or attributes."""
    lax = importlib.import_module("lax_backend").Lax

    def install_stub(name, /, *candidates, **attributes):
        if candidates:
            attributes["probe"] = lambda self, request: candidates
        install(backends={name: f"stub_{name}:Stub"}, files={f"stub_{name}.py": ""})
        importlib.import_module(f"stub_{name}").Stub = type("Stub", (lax,), {"name": name} | attributes)

    return install_stub


@pytest.fixture(scope="module")
def any_device():
    """On a GPU where there is one."""
    with gpunetio.open("rdma") as device:
        yield device


@pytest.fixture(scope="module")
def cpu_device():
    with gpunetio.open("rdma", executor="cpu") as device:
        yield device


@pytest.fixture(params=["g++", "clang++"])
def each_cxx(request, monkeypatch, missing_tool):
    if not shutil.which(request.param):
        missing_tool(f"Install {request.param}.")
    monkeypatch.setenv("CXX", request.param)
    return request.param


@pytest.fixture(params=["g++", "clang++", "nvrtc"])
def each_compiler(request, monkeypatch, missing_tool):
    if request.param == "nvrtc":
        return request.getfixturevalue("nvrtc")
    if not shutil.which(request.param):
        missing_tool(f"Install {request.param}.")
    monkeypatch.setenv("CXX", request.param)
    return HostCompiler()


@pytest.fixture
def run_python():
    """Runs a program in a new interpreter, with more variables."""

    def run(program, *arguments, **variables):
        command = [sys.executable, "-c", textwrap.dedent(program), *map(str, arguments)]
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120, check=False)

    return run


@pytest.fixture
def nvrtc(missing_tool):
    """It needs no GPU."""
    try:
        from gpunetio._runtime.cuda.nvrtc import Nvrtc

        return Nvrtc("sm_90")
    except (ImportError, gpunetio.Unavailable) as error:
        return missing_tool(f"Install NVRTC, with pip install --group nvrtc: {error}")


@pytest.fixture
def launch(missing_tool):
    """Runs a command in a network namespace of its own, since launchers and stores ask DNS for names."""
    private = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"], capture_output=True).returncode:
        missing_tool("apt install iproute2 util-linux, and allow user namespaces")

    def run(*command, **variables):
        environment = os.environ | LOOPBACK | AS_ROOT | variables
        result = subprocess.run([*private, *command], env=environment, capture_output=True, text=True, timeout=280)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run
