"""Doorbells, GPU memory, and what only the SDK offers."""

import functools
import os

import pytest
from backends.verbs_open.tests import cards
from backends.verbs_open.tests.cards import gpu, put, transfer

import gpunetio

OWN = {"ordering_semantics", "congestion_groups", "no_record_doorbell"}


def values(lab, call, name):
    return {line.get(name) for line in lab.sdk.log(call)}


def many_queues(dev):
    """Whether data still moves once queues share every doorbell page."""
    queues = [dev.queue(16) for _ in range(20)]
    return transfer(dev) and len(queues)


def from_gpu_memory(dev):
    source = dev.alloc(20_000, memory="gpu")
    source.write(data := os.urandom(source.nbytes))
    return put(dev, source, dev, "gpu") == data


def why_not_with_no_record():
    with pytest.raises(gpunetio.Unavailable) as raised:
        gpunetio.open("rdma", executor="cpu", backend="doca_sdk", backends={"doca_sdk": {"doorbell": "no_record"}})
    return str(raised.value)


def through_one_module(dev):
    """What arrives on each backend, from one kernel compiled with both."""
    with gpunetio.open("rdma", executor="cpu", backend="verbs_open") as other:
        module, arrived = gpunetio.compile(cards.CARRY, dev, other), {}
        for device in (dev, other):
            source, target, queue = device.alloc(5000), device.alloc(5000), device.queue(16)
            source.write(7)
            queue.connect(queue.address)
            module.carry(1, 1, (queue, device.attach(target.descriptor), source, 5000, 1000)).wait()
            arrived[f"{device.info.backend}/{device.info.driver}"] = int(target.read().sum())
        return arrived


def test_one_kernel_serves_both_backends(lab):
    assert lab.open(through_one_module, doorbell="no_record").result == {
        "doca_sdk/mlx5": 35000,
        "verbs_open/mlx5": 35000,
    }


def test_nothing_optional_is_asked_for_unless_it_is_configured(lab):
    opened = lab.open(transfer)
    assert opened.result
    assert opened.capabilities >= OWN | {"gpu_doorbell"}
    optional = ("ordering_semantic", "send_dbr_mode", "cc_group", "doca_gpu_")
    assert [line for line in lab.sdk.log() if any(words in line["call"] for words in optional)] == []


def test_with_no_record_the_doorbell_alone_moves_data(lab):
    lab.machine(trace=True)
    opened = lab.open(transfer, doorbell="no_record")
    assert (opened.result, opened.details["doorbell"]) == (True, "no_record")
    assert values(lab, "doca_verbs_qp_create", "send_dbr_mode") == {1}
    (rung,) = lab.double.log("doorbell")
    assert (rung["record"], rung["bytes"]) == ("00000000", f"{1 << 8:08x}{rung['qpn'] << 8:08x}")


def test_a_card_that_needs_a_record_is_refused_by_name(lab):
    lab.machine(sdk={"no_record": False})
    assert "doca_verbs_qp_create failed with DOCA_ERROR_NOT_SUPPORTED" in lab.call(why_not_with_no_record)


@pytest.mark.parametrize(("ordering", "code"), [("in_order", 0), ("ooo_rw", 1)])
def test_an_ordering_reaches_every_queue(lab, ordering, code):
    opened = lab.open(transfer, ordering=ordering)
    assert (opened.result, opened.details["ordering"]) == (True, ordering)
    assert values(lab, "doca_verbs_qp_create", "ordering_semantic") == {code}


def test_an_ordering_that_lets_signals_overtake_is_refused_before_the_sdk_is_called(lab):
    with pytest.raises(gpunetio.ConfigError, match="overtake"):
        lab.open(ordering="ooo_all")
    assert lab.sdk.log() == []


def test_queues_join_their_device_s_congestion_group_as_they_connect(lab):
    opened = lab.open(transfer, congestion_hint="01 00 ff 2a")
    assert (opened.result, opened.details["congestion_group"]) == (True, "yes")
    assert values(lab, "doca_verbs_cc_group_attr_set_hint", "hint") == {"0100ff2a"}
    group = lab.sdk.log("doca_verbs_cc_group_create")[-1]["object"]
    joined = [(line["cc_group"], line["mask"]) for line in lab.sdk.log("doca_verbs_qp_modify") if "cc_group" in line]
    assert joined == 2 * [(group, 0x645A8)]


@pytest.mark.parametrize("doorbell", ["regular", "no_record", "cpu"])
def test_queues_share_a_few_doorbell_pages(lab, doorbell):
    assert lab.open(many_queues, doorbell=doorbell).result
    pages = [line["external_uar"] for line in lab.sdk.log("doca_verbs_qp_create")[-22:]]
    assert len(set(pages)) == 8
    assert values(lab, "doca_uar_create", "type") == {2}


def test_without_dedicated_pages_the_shared_one_serves(lab):
    lab.machine(sdk={"dedicated_uar": False})
    assert lab.open(many_queues).result
    assert {line["type"] for line in lab.sdk.log("doca_uar_create") if "made" in line} == {1}


def test_a_buffer_s_dma_buf_comes_from_the_sdk(lab):
    lab.machine(having=[gpu])
    opened = lab.open(from_gpu_memory)
    assert (opened.result, opened.details["gpu_memory"]) == (True, "dma-buf")
    assert len(lab.sdk.log("doca_gpu_dmabuf_fd")) == len(lab.double.log("reg_dmabuf_mr")) >= 2


def test_with_no_dma_buf_gpu_memory_is_registered_by_address(lab):
    lab.machine(having=[gpu], sdk={"dmabuf": False})
    opened = lab.open(from_gpu_memory)
    assert (opened.result, opened.details["gpu_memory"]) == (True, "peer memory")


def test_a_host_thread_rings_if_the_gpu_cannot_map_the_doorbell(lab):
    lab.machine(having=[functools.partial(gpu, maps_registers=False)])
    opened = lab.open(from_gpu_memory)
    assert (opened.result, opened.details["doorbell"]) == (True, "cpu")
    assert "a host thread will" in opened.warnings


def test_below_sm_90_a_queue_with_no_record_still_moves_data(lab):
    lab.machine(having=[functools.partial(gpu, architecture=80)])
    opened = lab.open(from_gpu_memory, doorbell="no_record")
    assert (opened.result, opened.details["flush"]) == (True, "yes")


def make_extreme_queues(dev):
    return [dev.queue(depth).depth for depth in (1, dev.info.limits["max_depth"])]


@pytest.mark.parametrize("having", [[], [gpu]], ids=["cpu", "pretend GPU"])
def test_the_shallowest_and_deepest_queues_fit_their_memory(lab, having):
    lab.machine(having=having)
    depths = lab.open(make_extreme_queues).result
    assert [line["sq_wr"] for line in lab.sdk.log("doca_verbs_qp_create")[-2:]] == depths
