"""What the mlx5 driver chooses, and says, on each kind of machine. Each helper runs in the double's process."""

import functools

import pytest
from backends.verbs_open.tests import double
from backends.verbs_open.tests.cards import gpu, memory_outlives, why_no_dmabuf

import gpunetio
from gpunetio_eth.mlx5.receiver import Mlx5Receiver
from gpunetio_eth.mlx5.sender import Mlx5Sender
from gpunetio_eth.private_network import FAR, NEAR

from .mlx5_support import carry, describe

UNUSABLE = {
    "CAP_NET_RAW": ({}, {"net_raw": False}),
    "InfiniBand link": ({"link": "infiniband"}, {}),
    "is down": ({"state": "down"}, {}),
    "flow counter": ({}, {"flow_counters": False, "devx": False}),
}


def test_auto_takes_the_card_and_its_port(card):
    card.machine({"mlx5_0": [double.Port()], "mlx5_1": [double.roce(), double.roce(interface=NEAR)]})
    driver, details, capabilities, warned, intact = card.run(carry, driver="auto")
    assert (driver, details["port"], details["timing"], warned, intact) == ("mlx5", "mlx5_1:2", "host", "", True)
    assert capabilities == {"network", "timed_send", "hw_timestamps", "gpu_doorbell", "filter_sets"}
    assert {bool(line["scatter_to_cqe"]) for line in card.double.log("create_qp")} == {False}


@pytest.mark.parametrize("doorbell", ["regular", "cpu"])
@pytest.mark.parametrize("queue_type", [Mlx5Sender, Mlx5Receiver])
def test_a_trial_queue_is_closed_before_the_memory_that_host_threads_use_is_freed(card, queue_type, doorbell):
    card.machine(having=[functools.partial(memory_outlives, queue_type)])
    assert card.run(describe, doorbell=doorbell)[0] == "mlx5"


def test_an_interface_on_no_connectx_goes_quietly_to_xdp(card):
    card.machine({"mlx5_0": [double.roce(interface=FAR)]})
    driver, _, _, warned = card.run(describe, driver="auto")
    assert (driver, warned, card.double.log()) == ("xdp", "", [])


@pytest.mark.parametrize("words", UNUSABLE)
def test_an_unusable_card_goes_to_xdp_with_a_warning_unless_it_was_named(card, words):
    port, knobs = UNUSABLE[words]
    card.machine({"mlx5_0": [double.Port(**{"link": "ethernet", "interface": NEAR} | port)]}, **knobs)
    driver, _, _, warned = card.run(describe, driver="auto")
    assert driver == "xdp"
    assert words in warned
    with pytest.raises(gpunetio.Unavailable, match=words):
        card.run(describe)


def test_a_host_thread_rings_where_kernels_cannot(card):
    card.machine(having=[functools.partial(gpu, maps_registers=False)])
    _, details, capabilities, warned, intact = card.run(carry)
    assert (details["doorbell"], "gpu_doorbell" in capabilities, intact) == ("cpu", False, True)
    assert "PeerMappingOverride" in warned
    with pytest.raises(gpunetio.Unavailable, match="PeerMappingOverride"):
        card.run(describe, doorbell="regular")


@pytest.mark.parametrize(
    ("architecture", "settings", "buffers"),
    [(90, {}, "gpu"), (90, {"buffers": "host"}, "host"), (80, {}, "host: CUDA ")],
)
def test_packets_land_in_gpu_memory_where_kernels_are_sure_to_see_them(card, architecture, settings, buffers):
    card.machine(having=[functools.partial(gpu, architecture=architecture)])
    _, details, capabilities, _, intact = card.run(carry, **settings)
    assert (details["buffers"][:11], "gpu_memory" in capabilities, intact) == (buffers, True, True)
    slots = max(card.double.log("reg_mr", "reg_dmabuf_mr"), key=lambda line: line["length"])
    assert slots["event"] == ("reg_dmabuf_mr" if buffers == "gpu" else "reg_mr")


def test_gpu_buffers_are_refused_by_name_where_they_cannot_work(card):
    card.machine(having=[functools.partial(gpu, architecture=80)])
    with pytest.raises(gpunetio.Unavailable, match="does not order a NIC's writes"):
        card.run(describe, buffers="gpu")


@pytest.mark.gpu
@pytest.mark.parametrize("timing", ["host", "card"])
@pytest.mark.parametrize(("doorbell", "reached"), [("auto", True), ("cpu", True), ("auto", False)])
def test_frames_cross_on_a_real_gpu(card, timing, doorbell, reached):
    dmabuf = reached and not card.call(why_no_dmabuf)
    card.machine(dmabuf=dmabuf, peer_memory=reached, real_time=True, wait_on_time=True)
    _, details, capabilities, _, intact = card.run(carry, executor="cuda", timing=timing, doorbell=doorbell)
    assert ("gpu_memory" in capabilities, details["rings"] == "gpu", intact) == (reached, reached, True), details


@pytest.mark.parametrize(
    ("knobs", "variables", "level", "words"),
    [
        ({}, {}, "ok", "hw_timestamps"),
        ({"net_raw": False}, {}, "ok", "CAP_NET_RAW"),
        ({"net_raw": False}, {"GPUNETIO_ETH__SOURCE": NEAR}, "warning", "CAP_NET_RAW"),
    ],
)
def test_the_doctor_tries_each_interface_on_a_connectx(card, knobs, variables, level, words):
    card.machine(**knobs)
    (finding,) = [finding for finding in card.doctor(**variables)[1] if finding.check == "eth mlx5"]
    assert finding.level == level
    assert words in finding.detail
