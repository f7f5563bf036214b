"""A ConnectX-8's second PCI function carries GPU memory, where it is on the GPU's switch."""

import functools
import mmap
from unittest import mock

import pytest

from gpunetio._runtime import choice
from gpunetio._runtime.executor import Memory

from .cards import StandInGpu, transfer
from .machines import BESIDE_THE_GPU, OTHER_ROOT_PORT


def gpu_on_pcie(exports=True):
    executor = StandInGpu()
    if exports:
        executor.export_pcie_dmabuf = executor.export_dmabuf
    return mock.patch.object(choice, "cpu_executor", return_value=executor)


def machine(lab, slot=BESIDE_THE_GPU, **traits):
    lab.machine(having=[functools.partial(gpu_on_pcie, **traits)], data_direct=f"/devices/{slot}")
    lab.sysfs.pci(slot)


def direct_lengths(lab):
    return [line["length"] for line in lab.double.log("reg_dmabuf_mr") if line.get("data_direct") and not line["errno"]]


@pytest.mark.parametrize("driver", ["mlx5", "proxy"])
def test_buffers_and_the_flush_go_by_data_direct(lab, driver):
    machine(lab)
    opened = lab.open(transfer, driver=driver)
    chosen = {"data_direct": "0000:04:00.0", "gpu_memory": "Data Direct", "flush": "yes"}
    assert opened.result
    assert opened.details.items() >= chosen.items()
    assert direct_lengths(lab).count(20_000) == 2
    assert {line.get("data_direct") for line in lab.double.log("reg_dmabuf_mr")} == {1}


@pytest.mark.parametrize(
    ("place", "config", "words"),
    [
        ({"slot": OTHER_ROOT_PORT}, {}, "not used. Its function 0000:17:00.0 is not on this GPU's PCIe switch."),
        ({"exports": False}, {}, "not used. The executor has no GPU on PCIe."),
        ({}, {"data_direct": "never"}, None),
    ],
)
def test_otherwise_the_ordinary_link_serves_with_no_flush(lab, place, config, words):
    machine(lab, **place)
    opened = lab.open(transfer, **config)
    assert (opened.result, direct_lengths(lab)) == (True, [])
    assert [opened.details.get(key) for key in ("data_direct", "gpu_memory", "flush")] == [words, "dma-buf", "no"]


def routes_within_a_page(dev):
    executor, driver = dev._executor, dev._ports[0].driver
    whole = executor.allocate(2 * mmap.PAGESIZE, "gpu")
    part = Memory(executor, whole.address + 512, 1000, "gpu", lambda: whole)
    mrs = [driver.register(part, access) for access in ("none", "read", "write")]
    for mr in mrs:
        mr.close()
    return [mr.route for mr in mrs]


def test_peers_never_get_the_start_of_a_page_that_is_not_the_buffers(lab):
    machine(lab)
    assert lab.open(routes_within_a_page).result == ["Data Direct", "dma-buf", "dma-buf"]
    assert direct_lengths(lab).count(1512) == 1
