"""The mlx5 driver's choices that depend on the GPU and the system: where rings go, who makes and rings them, and the
flush. The GPU is a stand-in, whose memory the double takes for a GPU's."""

import functools
import os
import random

import pytest

import gpunetio
from gpunetio_verbs_open.devx import commands
from gpunetio_verbs_open.wqe import formats

from .cards import gpu
from .processes import eventually

DUMP = 0x23
SOURCE = r"""
#include <gpunetio/rdma.cuh>
using namespace gpunetio;

extern "C" __global__ void there_and_back(rdma::Queue q, rdma::Remote far, Buffer out, Buffer back) {
    for (size_t at = 8 * threadIdx.x; at < out.size(); at += 8 * blockDim.x) {
        q.put(far + at, out + at, 8);
        q.wait(q.get(back + at, far + at, 8));
    }
}

extern "C" __global__ void put_only(rdma::Queue q, rdma::Remote far, Buffer out) { q.put(far, out, 8); }

extern "C" __global__ void await_signal(rdma::Queue q, Signal signal) { q.wait_signal(signal, 1); }
"""


def connected(dev):
    a, b = dev.queue(64), dev.queue(64)
    a.connect(b.address)
    b.connect(a.address)
    return a, b


def there_and_back(dev):
    """Whether the bytes came back, before and after a reset."""
    out, far, back = (dev.alloc(128, "uint64") for _ in range(3))
    a, b = dev.queue(64), dev.queue(64)
    matches = []
    for _ in range(2):
        out.write(os.urandom(out.nbytes))
        a.connect(b.address)
        b.connect(a.address)
        gpunetio.compile(SOURCE, dev).there_and_back(1, 32, (a, dev.attach(far.descriptor), out, back)).wait()
        matches.append(out.read().tolist() == far.read().tolist() == back.read().tolist())
        a.reset()
        b.reset()
    return all(matches)


def with_gpu(lab, knobs=None, **traits):
    lab.machine(having=[functools.partial(gpu, **traits)], **(knobs or {}))


def chosen(opened):
    assert opened.result
    return tuple(opened.details[key] for key in ("doorbell", "queues", "rings"))


@pytest.mark.parametrize("knobs", [{"peer_memory": False}, {"dmabuf_umem": False}], ids=["dma-buf", "peer memory"])
def test_rings_and_records_lie_in_gpu_memory(lab, knobs):
    with_gpu(lab, knobs)
    opened = lab.open(there_and_back)
    assert (chosen(opened), opened.details["flush"], opened.warnings) == (("regular", "devx", "gpu"), "no", "")
    assert {line["gpu"] for line in lab.double.log("reg_umem") if not line["errno"]} == {True}
    assert not lab.double.leaks()


@pytest.mark.parametrize(
    ("knobs", "maker", "why"),
    [
        ({"dmabuf_umem": False, "peer_memory": False}, "devx", "nvidia-peermem"),
        ({"devx": False}, "verbs", "DEVX"),
    ],
)
def test_where_the_system_refuses_they_lie_in_host_memory_with_a_warning_unless_gpu_is_named(lab, knobs, maker, why):
    with_gpu(lab, knobs)
    opened = lab.open(there_and_back)
    assert chosen(opened) == ("regular", maker, "host")
    assert "host memory" in opened.warnings
    assert why in opened.warnings
    assert not lab.double.leaks()
    with pytest.raises(gpunetio.Unavailable, match=why):
        lab.open(rings="gpu")
    assert not lab.double.leaks()


@pytest.mark.parametrize("command", ["CREATE_CQ", "CREATE_QP", "RST2INIT_QP"])
def test_a_firmware_command_that_fails_is_named_with_its_syndrome(lab, command):
    with_gpu(lab, {"fail": f"{command}:1"})
    with pytest.raises(gpunetio.Unavailable, match=f"refused {command}, with status .* and syndrome"):
        lab.open(rings="gpu", doorbell="regular")


def test_a_named_maker_never_falls_back(lab):
    with_gpu(lab, {"devx": False})
    with pytest.raises(gpunetio.Unavailable, match="DEVX"):
        lab.open(queues="devx")
    with_gpu(lab)
    with pytest.raises(gpunetio.Unavailable, match="GPU memory need DEVX"):
        lab.open(queues="verbs", rings="gpu")
    opened = lab.open(there_and_back, queues="verbs")
    assert (chosen(opened), opened.warnings) == (("regular", "verbs", "host"), "")


def test_an_unmappable_doorbell_falls_back_to_a_host_thread_unless_it_is_named(lab):
    with_gpu(lab, maps_registers=False)
    opened = lab.open(there_and_back)
    assert chosen(opened) == ("cpu", "devx", "gpu")
    assert "PeerMappingOverride" in opened.warnings
    with pytest.raises(gpunetio.Unavailable, match="PeerMappingOverride"):
        lab.open(doorbell="regular")


def test_blueflame_is_refused_where_a_kernel_cannot_copy_a_wqe_in_one_write(lab):
    with_gpu(lab, architecture=80)
    with pytest.raises(gpunetio.Unavailable, match="Below sm_90"):
        lab.open(doorbell="blueflame")


@pytest.mark.parametrize(("architecture", "flush", "dumps"), [(80, "auto", 256), (90, "always", 256), (90, "auto", 0)])
def test_each_get_is_followed_by_a_flush_where_one_is_needed_or_named(lab, architecture, flush, dumps):
    with_gpu(lab, {"trace": True}, architecture=architecture)
    opened = lab.open(there_and_back, flush=flush)
    assert (opened.result, opened.details["flush"]) == (True, "yes" if dumps else "no")
    assert sum(line["opcode"] == DUMP for line in lab.double.log("entry")) == dumps


def placements(dev):
    """What a kernel would find, before and after the device has a buffer in host memory."""
    constants = dev.queue(64)._driver._constants

    def placement():
        return int(dev._ports[0].driver.placement.read().view("<u4")[0]) if constants.get("placement") else None

    dev.alloc(8), dev.signals(1)
    before = placement()
    dev.alloc(8, memory="host")
    return before, placement()


def test_kernels_fence_for_the_system_unless_all_that_the_nic_reads_is_in_gpu_memory(lab):
    with_gpu(lab)
    assert lab.open(placements).result == (formats.ALL_IN_GPU, formats.RINGS_IN_GPU)
    assert lab.open(placements, rings="host").result == (None, None)


def fail_a_post_that_nobody_awaits(dev):
    """Gives the error that the host finds beside a waiting kernel, and whether a sound queue was copied from then."""
    module, buffer, signals = gpunetio.compile(SOURCE, dev), dev.alloc(8), dev.signals(1)
    (sound, _), (failing, _) = connected(dev), connected(dev)
    bad_key = buffer.descriptor.replace(b'"key":', b'"key":1')
    waiting = module.await_signal(1, 1, (sound, signals), dev.stream())
    module.put_only(1, 1, (failing, dev.attach(bad_key), buffer)).wait()
    copies = []
    sound._driver._rings.first_error = lambda: copies.append(1)
    assert eventually(lambda: failing.error)
    assert (sound.error, copies) == (None, [])
    sound.reset()
    with pytest.raises(gpunetio.QueueError, match="abort"):
        waiting.wait()
    return str(failing.error)


def test_the_host_finds_a_failure_in_gpu_memory_and_makes_no_cuda_call_for_a_sound_queue_beside_a_kernel(lab):
    with_gpu(lab)
    assert "remote access" in lab.open(fail_a_post_that_nobody_awaits).result


def test_a_queue_of_64_slots_pins_16_kib(lab):
    with_gpu(lab)
    pinned = []
    for count in (1, 101):
        lab.double.log_path.unlink(missing_ok=True)
        lab.open(functools.partial(make_queues, count))
        pinned.append(sum(line["length"] for line in lab.double.log() if line["event"] in ("reg_umem", "reg_mr")))
    assert pinned[1] - pinned[0] == 100 * 16 * 1024
    assert lab.double.log("create_qp")[-1]["uars"] <= 10


def make_queues(count, dev):
    for _ in range(count):
        dev.queue(64)


@pytest.mark.parametrize(
    "command", [one for one in vars(commands).values() if isinstance(one, commands.Command)], ids=lambda one: one.name
)
def test_no_two_fields_of_a_command_overlap(command):
    draws = random.Random(command.opcode)
    echo = commands.Command("", 0, command.nbytes, {}, command.fields)
    for _ in range(20):
        values = {name: draws.getrandbits(width) for name, (_, width) in command.fields.items()}
        encoded = command.encode(**values)
        assert int.from_bytes(encoded[:2]) == command.opcode
        assert echo.decode(encoded).items() >= values.items()
    name, (_, width) = draws.choice(list(command.fields.items()))
    with pytest.raises(ValueError, match=name):
        command.encode(**{name: 1 << width})
