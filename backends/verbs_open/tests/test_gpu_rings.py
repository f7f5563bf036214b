"""The mlx5 driver's choices that depend on the GPU: where rings go, GDRCopy, and the flush below sm_90."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from .double import Double, missing

HERE = Path(__file__).parent / "pretend_gpu"
DUMP = 0x23


@pytest.fixture(scope="module")
def gdrcopy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gdrcopy")
    subprocess.run(["c++", "-xc", "-shared", "-fPIC", HERE / "gdrapi.c", "-o", folder / "libgdrapi.so.2"], check=True)
    return {"LD_LIBRARY_PATH": str(folder)}


@pytest.fixture
def double(tmp_path, missing_tool):
    if remedy := missing():
        missing_tool(remedy)
    return Double(tmp_path, trace=True)


def transfer(double, *arguments, variables=None, **config):
    settings = {f"GPUNETIO_BACKENDS__VERBS_OPEN__{key.upper()}": value for key, value in config.items()}
    command = [sys.executable, "-m", "tests.pretend_gpu.transfer", *arguments]
    return double.run(command, settings | (variables or {}), cwd=HERE.parents[1])


def chosen(result, *keys):
    assert result.returncode == 0, result.stderr
    return tuple(json.loads(result.stdout)[key] for key in keys)


def dumps(double):
    return sum(line.get("opcode") == DUMP for line in double.log())


def test_entries_go_in_gpu_memory_where_the_system_allows(double):
    result = transfer(double, "90")
    assert chosen(result, "doorbell", "rings", "memory", "flush") == ("regular", "gpu", "gpu", "no")
    assert not result.stderr
    assert not dumps(double)
    assert not double.leaks()


def test_below_sm_90_each_get_is_followed_by_a_flush(double):
    assert chosen(transfer(double, "80"), "flush") == ("yes",)
    assert dumps(double) == 2 * 256


def test_below_sm_90_the_proxy_keeps_to_host_memory(double):
    memory, why = chosen(transfer(double, "80", driver="proxy"), "memory", "gpu_memory")
    assert memory == "host"
    assert "Below sm_90" in why


def test_an_unmappable_doorbell_falls_back_to_the_cpu_through_gdrcopy_and_warns(double, gdrcopy):
    result = transfer(double, "90", "unmappable", variables=gdrcopy)
    assert chosen(result, "driver", "doorbell", "rings", "gdrcopy") == ("mlx5", "cpu", "gpu", "used")
    assert "FallbackWarning" in result.stderr
    assert "PeerMappingOverride" in result.stderr
    assert "gdrcopy: 8 mapped, 0 left, 0 misuses" in result.stderr  # a word and a ring for two trials and two queues


def test_without_gdrcopy_the_cpu_doorbell_keeps_its_rings_in_host_memory(double, gdrcopy):
    result = transfer(double, "90", doorbell="cpu", variables=gdrcopy | {"NO_GDRDRV": "1"})
    assert chosen(result, "doorbell", "rings", "gdrcopy") == ("cpu", "host", "not used")
    assert "FallbackWarning" not in result.stderr


def test_a_named_doorbell_or_ring_memory_never_falls_back(double, gdrcopy):
    result = transfer(double, "90", "unmappable", doorbell="regular")
    assert "No rdma device can be opened" in result.stderr
    assert "PeerMappingOverride" in result.stderr
    result = transfer(double, "90", doorbell="cpu", rings="gpu", variables=gdrcopy | {"NO_GDRDRV": "1"})
    assert "No rdma device can be opened" in result.stderr
    assert "gdrdrv" in result.stderr
