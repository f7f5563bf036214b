"""Who makes the mlx5 driver's queues, and where their rings lie. Each helper runs in the double's process."""

import ctypes
import functools
import gc
import itertools
import os
import time
from unittest import mock

import pytest
from backends.verbs_open.tests import double
from backends.verbs_open.tests.cards import StandInGpu, gpu
from backends.verbs_open.tests.double import ifc
from backends.verbs_open.tests.double.lab import mock_cuda
from backends.verbs_open.tests.processes import descriptors, threads

import gpunetio
from gpunetio._runtime import choice
from gpunetio.backend import Memory
from gpunetio_eth.mlx5 import commands
from gpunetio_eth.private_network import NEAR

from .mlx5_support import PLAIN, Card, carry, describe, plain

WAITS = {"real_time": True, "wait_on_time": True}
COMMANDS = [value for value in vars(commands).values() if isinstance(value, commands.Command)]


def on_gpu(card, event):
    """Whether the newest such queue's WQEs, CQEs and record are."""
    queue, cq = card.double.log(event)[-1], card.double.log("create_cq")
    (cq,) = [line for line in cq if line["cqn"] == queue["cqn"]]
    is_gpu = {line["umem"]: line["gpu"] for line in card.double.log("reg_umem") if not line["errno"]}
    return is_gpu[queue["umem"]], is_gpu[cq["umem"]], is_gpu[queue["record_umem"]]


@pytest.mark.parametrize(
    ("knobs", "settings", "rq", "sq"),
    [
        ({}, {}, (1, 1, 1), (1, 1, 0)),
        ({"dmabuf": False}, {"rings": "gpu"}, (1, 1, 1), (1, 1, 0)),
        (WAITS | {"peer_memory": False}, {"timing": "card"}, (1, 1, 1), (1, 1, 1)),
        (WAITS | {"refused_wait": 3}, {"timing": "card"}, (1, 1, 1), (1, 1, 0)),
        (WAITS, {"timing": "card", "doorbell": "cpu"}, (1, 1, 1), (1, 1, 0)),
        ({}, {"buffers": "host"}, (0, 0, 0), (1, 1, 0)),
        ({}, {"rings": "host"}, (0, 0, 0), (0, 0, 0)),
    ],
    ids=str,
)
def test_rings_lie_in_gpu_memory_but_for_a_record_that_the_host_writes(card, knobs, settings, rq, sq):
    card.machine(having=[gpu], **knobs)
    _, details, _, warned, intact = card.run(carry, **settings)
    assert (details["queues"], warned, intact) == ("devx", "", True)
    assert (on_gpu(card, "create_rq"), on_gpu(card, "create_sq")) == (rq, sq)
    assert len({line["transport_domain"] for line in card.double.log("create_tis", "create_tir")[-3:]}) == 1


@pytest.mark.parametrize(
    ("knobs", "queues", "words"),
    [
        ({"devx": False}, "verbs", "with DEVX failed"),
        ({"switchdev": True}, "verbs", "switchdev mode"),
        ({"dmabuf_umem": False, "peer_memory": False}, "devx", "nvidia-peermem"),
    ],
)
def test_rings_fall_back_to_host_memory_with_a_warning_unless_they_were_named(card, knobs, queues, words):
    card.machine(having=[gpu], **knobs)
    _, details, _, warned, intact = card.run(carry)
    assert (details["queues"], details["rings"], details["buffers"], intact) == (queues, "host", "gpu", True)
    assert "its queues lie in host memory" in warned
    assert words in warned
    with pytest.raises(gpunetio.Unavailable, match=words):
        card.run(describe, rings="gpu")


@pytest.mark.parametrize(
    ("architecture", "settings", "words"),
    [
        (90, {"rings": "gpu", "queues": "verbs"}, "need DEVX"),
        (90, {"rings": "gpu", "buffers": "host"}, "lie with its packets"),
        (80, {"rings": "gpu"}, "lie with its packets.*does not order"),
        (90, {"queues": "devx"}, "first port"),
    ],
)
def test_settings_that_cannot_be_met_are_refused(card, architecture, settings, words):
    ports = [double.roce(), double.roce(interface=NEAR)]
    card.machine({"mlx5_0": ports}, having=[functools.partial(gpu, architecture=architecture)])
    with pytest.raises(gpunetio.Unavailable, match=words):
        card.run(describe, **settings)


class UnreachableGpu(StandInGpu):
    """Its memory faults when the CPU touches it, so no kernel can run."""

    def __init__(self):
        super().__init__()
        self._cuda = ctypes.CDLL(str(mock_cuda()))

    def allocate(self, nbytes, kind):
        if kind != "gpu":
            return super().allocate(nbytes, kind)
        address = ctypes.c_uint64()
        assert not self._cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(nbytes))
        return Memory(self, address.value, nbytes, kind, lambda: None)

    def copy(self, dst, src, nbytes):
        self._cuda.cuMemcpy(*map(ctypes.c_uint64, (dst, src, nbytes)))


def unreachable_gpu():
    return mock.patch.object(choice, "cpu_executor", return_value=UnreachableGpu())


def count_without_kernels(end):
    rx, tx = end.dev.receiver(ethertype=PLAIN, depth=64), end.dev.sender(64)
    end.offer(plain() for _ in range(70))
    return rx.stats().waiting, rx.stats().ring_full, tx.stats().sent, tx.error


def test_the_host_reaches_gpu_memory_only_by_copies(card, tmp_path):
    own = Card(tmp_path)  # the library stays in its process
    try:
        own.machine(having=[unreachable_gpu], **WAITS)
        assert own.run(count_without_kernels, rings="gpu", timing="card") == (64, 6, 0, None)
    finally:
        own.process.kill()


def check_beside_a_kernel(end):
    """The copies that a check makes while a kernel runs, and the error that it finds once an unawaited send fails."""
    rx, tx, data = end.dev.receiver(ethertype=0xFFFE, depth=64), end.dev.sender(64), end.dev.alloc(64)
    waiting = end.kernels.count_in_order(1, 1, (rx, 1, end.dev.alloc(1, "uint64")), end.dev.stream())
    try:
        with mock.patch.object(StandInGpu, "copy", autospec=True, side_effect=StandInGpu.copy) as copy:
            assert tx.error is None
        data._registration._deregistrations.close()
        end.kernels.send_and_leave(1, 1, (tx, data), end.dev.stream()).wait()
        deadline = time.monotonic() + 10
        while not tx.error and time.monotonic() < deadline:
            time.sleep(0.001)
        return copy.call_count, str(tx.error)
    finally:
        rx.stop()
        waiting.wait()


def test_the_host_finds_a_failure_in_gpu_memory_and_copies_nothing_beside_a_kernel_until_then(card):
    card.machine(having=[gpu])
    copies, error = card.run(check_beside_a_kernel)
    assert copies == 0
    assert "local protection error" in error


def check_after_a_failed_reset(end):
    rx, tx = end.dev.receiver(ethertype=0xFFFE, depth=64), end.dev.sender(64)
    os.environ["DOUBLE_FAIL"] = "CREATE_SQ:1"
    with pytest.raises(gpunetio.Unavailable, match="CREATE_SQ"):
        tx.reset()
    waiting = end.kernels.count_in_order(1, 1, (rx, 1, end.dev.alloc(1, "uint64")), end.dev.stream())
    code = tx._driver.check()
    rx.stop()
    waiting.wait()
    return code


def test_the_firmware_is_not_asked_about_a_queue_that_has_gone(card):
    card.machine(having=[gpu], fail=0)
    assert card.run(check_after_a_failed_reset) == 0
    assert card.double.log("query_sq") == []


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.name)
def test_a_command_s_fields_are_where_mlx5_ifc_has_them(command):
    name = command.name.lower()
    assert (command.opcode, command.nbytes) == (ifc.OPCODES[name], ifc.size(f"{name}_in"))
    assert command.answer_nbytes >= ifc.size(f"{name}_out")
    known = {field: (0x80 + at, bits) for field, (at, bits) in ifc.fields("cmd_hca_cap").items()}
    known["packets"] = 0x80, 64  # the first counter follows the answer
    for ours, struct in ((command.fields, f"{name}_in"), (command.answer_fields, f"{name}_out")):
        assert ours.items() <= (known | ifc.leaves(struct)).items()


def make_queues(end):
    end.dev.receiver(udp_port=4991, group="239.1.2.3", depth=64)
    end.dev.receiver(udp_port=4992, vlan=5, depth=64).stats()
    end.dev.sender(64)


@pytest.mark.parametrize("command", ["CREATE_TIS", "MODIFY_RQ", "CREATE_TIR", "MODIFY_SQ"])
def test_a_refused_command_is_named_and_leaks_nothing(card, command):
    card.machine(having=[gpu], fail=f"{command}:1")
    with pytest.raises(gpunetio.Unavailable, match=f"refused {command}, with status"):
        card.run(describe, rings="gpu", doorbell="regular")


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("queues", "events"),
    [
        ("devx", "reg_umem create_cq create_rq modify_rq create_tir create_sq modify_sq create_tis"),
        ("verbs", "create_qp create_flow create_counters read_counters"),
    ],
)
def test_a_failure_in_any_command_leaks_nothing(card, queues, events):
    card.machine(having=[gpu])
    card.run(make_queues, queues=queues)
    card.process.call(gc.collect)  # or descriptors of earlier tests' garbage may close during the count
    before, outcomes = (len(descriptors(card.process.pid)), len(threads(card.process.pid))), set()
    for failing in itertools.count(1):
        card.double.log_path.unlink()
        card.knobs(fail=failing)
        try:
            card.run(make_queues, queues=queues)
        except gpunetio.Unavailable:
            outcomes.add("refused")
        failed = [line["event"] for line in card.double.log() if line.get("why") == "chosen to fail"]
        assert card.double.leaks() == [], failed
        outcomes.update(failed)
        if not failed:
            break
    assert {"refused", "reg_dmabuf_mr", *events.split()} <= outcomes
    assert {"create_devx_counter", "read_devx_counter", "create_matcher", "create_matched_flow"} <= outcomes
    assert (len(descriptors(card.process.pid)), len(threads(card.process.pid))) == before
