"""GPU memory is registered by dma-buf, else by peer memory, else refused with both reasons.

Most tests run twice: with host memory standing in for the GPU's, and on a real GPU.
"""

import functools
import gc
import re

import pytest

import gpunetio

from .cards import gpu, transfer, why_no_dmabuf
from .processes import descriptors

LOCAL_WRITE, REMOTE_WRITE, REMOTE_READ, REMOTE_ATOMIC = 1, 2, 4, 8


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def open_with(request, lab):
    def open_(work=None, *, dmabuf, peer_memory, **config):
        if request.param == "stand-in":
            lab.machine(having=[functools.partial(gpu, pinnable=dmabuf or peer_memory)], dmabuf=dmabuf)
            return lab.open(work, **config)
        lab.machine(dmabuf=dmabuf, peer_memory=peer_memory)
        if dmabuf and (reason := lab.call(why_no_dmabuf)):
            pytest.skip(f"This GPU exports no dma-buf: {reason}")
        return lab.open(work, executor="cuda", **config)

    return open_


@pytest.mark.parametrize("driver", ["mlx5", "proxy"])
def test_no_payload_is_left_in_a_completion_for_the_cpu_to_copy(lab, driver):
    lab.machine()
    assert lab.open(transfer, driver=driver).result
    assert {bool(line["scatter_to_cqe"]) for line in lab.double.log("create_qp")} == {False}


def transfer_in_default_memory(dev):
    return dev.alloc(8).memory, transfer(dev)


@pytest.mark.parametrize("driver", ["mlx5", "proxy"])
@pytest.mark.parametrize(("dmabuf", "route"), [(True, "dma-buf"), (False, "peer memory")])
def test_dmabuf_is_tried_first_and_then_peer_memory(lab, open_with, driver, dmabuf, route):
    opened = open_with(transfer_in_default_memory, dmabuf=dmabuf, peer_memory=True, driver=driver)
    assert (opened.details["gpu_memory"], opened.result) == (route, ("gpu", True))
    buffers = [line for line in lab.double.log("reg_mr", "reg_dmabuf_mr") if line.get("length") == 20_000]
    assert [line["event"] for line in buffers if not line["errno"]] == 2 * ["reg_dmabuf_mr" if dmabuf else "reg_mr"]


def ask_for_gpu_memory(dev):
    with pytest.raises(gpunetio.Unavailable) as raised:
        dev.alloc(4096, memory="gpu")
    return dev.alloc(8).memory, str(raised.value)


def test_with_neither_route_both_reasons_are_given_and_buffers_go_to_the_host(open_with):
    opened = open_with(ask_for_gpu_memory, dmabuf=False, peer_memory=False)
    default, message = opened.result
    assert (default, opened.details["rings"]) == ("host", "host")
    assert "gpu_memory" not in opened.capabilities
    for text in (message, opened.details["gpu_memory"]):
        assert re.search("By dma-buf: .+ By peer memory: Bad address.*nvidia-peermem", text)


def test_a_gpu_that_exports_no_dmabuf_uses_peer_memory(lab):
    lab.machine(having=[functools.partial(gpu, exports=False)])
    assert lab.open().details["gpu_memory"] == "peer memory"
    assert lab.double.log("reg_dmabuf_mr") == []


def descriptors_kept(dev):
    gc.collect()  # or descriptors of earlier tests' garbage may close during the count
    before = len(descriptors())
    buffers = [dev.alloc(4096) for _ in range(20)]
    return {buffer.memory for buffer in buffers}, len(descriptors()) - before


@pytest.mark.parametrize("dmabuf", [True, False])
def test_no_exported_descriptor_is_kept(lab, dmabuf):
    lab.machine(having=[gpu], dmabuf=dmabuf)
    assert lab.open(descriptors_kept).result == ({"gpu"}, 0)


def one_of_each(dev):
    queues = [dev.queue(16) for _ in range(3)]
    buffers = [dev.alloc(1001, access="none"), dev.alloc(1002, access="read"), dev.alloc(1003), dev.signals(126)]
    return len(queues + buffers)


def test_each_buffer_is_registered_once_and_with_only_its_rights(lab):
    lab.machine(having=[gpu])
    lab.open(one_of_each, pcie_ordering="strict")
    lines = [line for line in lab.double.log("reg_mr", "reg_dmabuf_mr") if 1000 < line["length"] < 1010]
    every = LOCAL_WRITE | REMOTE_WRITE | REMOTE_READ | REMOTE_ATOMIC
    expected = [(1001, LOCAL_WRITE), (1002, LOCAL_WRITE | REMOTE_READ), (1003, every), (1008, every)]
    assert [(line["length"], line["access"]) for line in lines] == expected
