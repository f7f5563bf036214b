"""What a user sees after `pip install`, and after `pip uninstall`."""

import json
import shutil
import sys
import tarfile
from pathlib import Path

import pytest
from backends.libfabric.tests.installed import PROJECT, files_of, run, succeeds

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

SCENES = Path(__file__).with_name("scenes.py")


def rdma_info(python, *prefix, **keywords):
    return json.loads(succeeds(*prefix, python, "-m", "gpunetio", "info", "--json", **keywords))["rdma"]


def ours(info):
    return [one for one in info["candidates"] if one["backend"] == "libfabric"]


def test_info_lists_it_and_auto_does_not_take_its_software(libfabric_python):
    info = rdma_info(libfabric_python)
    usable = [(one["nic"], one["tier"]) for one in ours(info) if one["available"] and one["driver"] == "tcp"]
    assert usable == [("lo", "host_only")]
    assert (info["chosen"]["backend"], info["chosen"]["driver"]) != ("libfabric", "tcp")


def test_a_config_file_chooses_it(libfabric_python, tmp_path):
    (tmp_path / "gpunetio.toml").write_text('[rdma]\nbackend = "libfabric"\n[backends.libfabric]\ndriver = "tcp"\n')
    chosen = rdma_info(libfabric_python, cwd=tmp_path)["chosen"]
    assert (chosen["backend"], chosen["driver"], chosen["nic"]) == ("libfabric", "tcp", "lo")
    assert "network" not in chosen["capabilities"]


def test_doctor_says_how_to_get_a_missing_library(libfabric_python):
    missing = {"GPUNETIO_BACKENDS__LIBFABRIC__LIBRARY": "/no/libfabric.so"}
    output = run(libfabric_python, "-m", "gpunetio", "doctor", "--json", **missing).stdout
    assert "/no/libfabric.so" in output
    assert "apt install libfabric1" in output


@pytest.mark.parametrize(
    "scene",
    [
        "bad_settings",
        "bad_addresses",
        "lost_peers",
        "suspended_while_connecting",
        "frozen_before_connecting",
        "closing_under_fire",
        "flat_memory",
        "steady_puts",
        "blocked_copies",
        "overlapping_send",
    ],
)
def test_scene(libfabric_python, scene):
    succeeds(libfabric_python, SCENES, scene)


@pytest.mark.parametrize("scene", ["lost_write", "needs_cuda", "older_library"])
def test_scene_on_a_provider_like_efa_or_cxi(libfabric_python, shim, scene):
    succeeds(libfabric_python, SCENES, scene, shim)


def test_an_interface_is_used_only_when_named_and_never_passes_for_a_card(libfabric_python, missing_tool):
    if not shutil.which("ip") or run("unshare", "-rn", "ip", "link", "add", "type", "veth").returncode:
        missing_tool("needs iproute2, and the right to make network namespaces")
    network = "ip link add near type veth peer name far && ip address add 192.0.2.1/24 dev near"
    network += ' && for name in lo near far; do ip link set $name up; done && exec "$@"'
    private = "unshare", "-rn", "sh", "-c", network, "-"
    succeeds(*private, libfabric_python, SCENES, "named_interface")
    strict = "-m", "gpunetio_conformance", "--backend", "libfabric", "--strict", "-k", "test_an_empty_put_still"
    result = run(*private, libfabric_python, *strict, GPUNETIO_BACKENDS__LIBFABRIC__INTERFACE="near")
    assert result.returncode == 1
    assert "software stood in for a NIC, as tcp on near uses none" in " ".join(result.stdout.split())


def test_its_header_builds_under_nvrtc(libfabric_python, missing_tool):
    result = run(libfabric_python, SCENES, "nvrtc")
    if "NVRTC is missing" in result.stderr.splitlines():
        missing_tool("NVRTC is missing: pip install --group nvrtc")
    assert result.returncode == 0, result.stderr


def test_uninstalling_leaves_nothing(libfabric_python, tmp_path):
    original = libfabric_python.parents[1]
    python = shutil.copytree(original, tmp_path / "copy", symlinks=True) / "bin/python"
    assert ours(rdma_info(python))
    succeeds(python, "-m", "pip", "uninstall", "--yes", "gpunetio-libfabric")
    assert files_of(tmp_path / "copy") == original.with_suffix(".before").read_text().splitlines()
    assert ours(rdma_info(python)) == []


def test_its_sdist_holds_the_build_hook_itself(tmp_path):
    pytest.importorskip("hatchling")
    succeeds(sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", tmp_path, cwd=PROJECT)
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as sdist:
        (hook,) = (member for member in sdist if member.name.endswith("/build_hook.py"))
        assert hook.isfile()
        assert sdist.extractfile(hook).read() == (PROJECT / "build_hook.py").read_bytes()
