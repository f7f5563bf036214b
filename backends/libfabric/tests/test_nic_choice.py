"""The probe's candidates for NICs that no test machine has, on a made-up sysfs."""

import importlib
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from backends.verbs_open.tests.machines import GPU, GPU_SLOT, OTHER_ROOT_PORT, Sysfs, below_switch

from gpunetio.backend import rank_nics


@pytest.fixture
def probe(monkeypatch):
    """From the source, with no extension built."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "src")
    before = set(sys.modules)
    sys.modules["gpunetio_libfabric._native"] = mock.MagicMock()
    yield importlib.import_module("gpunetio_libfabric.probe")
    for name in set(sys.modules) - before:
        if name.startswith("gpunetio_libfabric"):
            del sys.modules[name]


@pytest.mark.parametrize(("provider", "folder", "suffix"), [("efa", "infiniband", "-rdm"), ("cxi", "cxi", "")])
def test_each_gpu_gets_a_near_nic_of_its_own(probe, tmp_path, monkeypatch, provider, folder, suffix):
    monkeypatch.setenv("SYSFS_PATH", str(tmp_path))
    sysfs, slots = Sysfs(tmp_path), {"far": OTHER_ROOT_PORT, "one": below_switch(0), "two": below_switch(1)}
    for slot in (GPU_SLOT, other := below_switch(17)):
        sysfs.gpu(slot)
    for name, slot in slots.items():
        sysfs.pci(slot)
        sysfs.link(f"class/{folder}/{name}/device", f"devices/{slot}")
    ports = [probe.Port(provider, name + suffix, None, True, None, None) for name in slots]
    monkeypatch.setattr(probe, "library", SimpleNamespace(load=str, ports=lambda *_: ports))
    request = SimpleNamespace(config=probe.Config(driver=provider), nic=None)
    names = {one.link: one.nic for one in probe.candidates(request)}
    best = [names[rank_nics(gpu, list(names)).order[0]] for gpu in (GPU, other.rpartition("/")[2])]
    assert best == [f"one{suffix}", f"two{suffix}"]
