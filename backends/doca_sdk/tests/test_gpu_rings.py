"""Where a queue's WQEs, CQEs and doorbell record lie. The stand-in GPU's memory is a GPU's to the double."""

import functools
from unittest import mock

import pytest
from backends.verbs_open.tests import test_gpu_rings as shared
from backends.verbs_open.tests.cards import gpu
from backends.verbs_open.tests.machines import GPU

import gpunetio

from .sdk_lab import SdkLab

APART = "doca_verbs_cq_attr_set_external_dbr_umem"  # from SDK 3.5


@pytest.fixture(scope="module")
def shared_old_lab(tmp_path_factory):
    lab = SdkLab(tmp_path_factory.mktemp("old"), version="3.1.0105", without=[APART, "doca_verbs_qp_query"])
    yield lab
    lab.process.kill()


@pytest.fixture
def old_lab(request, needs_double):
    """Its SDK keeps a CQ's record after the CQEs, and cannot ask a QP's state."""
    lab = request.getfixturevalue("shared_old_lab")
    yield lab
    assert lab.faults() == []


@pytest.fixture(params=["lab", "old_lab"])
def either_lab(request):
    return request.getfixturevalue(request.param)


def places(lab):
    """By the firmware's own commands: each part of a queue, and how its memory was pinned."""
    route = {
        line["umem"]: "dma-buf" if line["dmabuf"] else "peer memory" if line["gpu"] else "host"
        for line in lab.double.log("reg_umem")
        if not line["errno"]
    }
    parts = {"WQEs": ("create_qp", "umem"), "CQEs": ("create_cq", "umem"), "record": ("create_qp", "record_umem")}
    return {part: {route[line[key]] for line in lab.double.log(event)} for part, (event, key) in parts.items()}


def all_in(route):
    return {part: {route} for part in ("WQEs", "CQEs", "record")}


@pytest.mark.parametrize(
    ("knobs", "route"), [({"peer_memory": False}, "dma-buf"), ({"dmabuf_umem": False}, "peer memory")]
)
def test_wqes_cqes_and_the_record_lie_in_gpu_memory(either_lab, knobs, route):
    either_lab.machine(having=[gpu], **knobs)
    opened = either_lab.open(shared.there_and_back)
    assert (shared.chosen(opened), opened.warnings) == (("regular", "sdk", "gpu"), "")
    assert places(either_lab) == all_in(route)
    assert {line["bus_id"] for line in either_lab.sdk.log("doca_gpu_create")} == {GPU}


def test_a_host_thread_that_rings_has_the_record_in_host_memory(lab):
    lab.machine(having=[gpu])
    assert shared.chosen(lab.open(shared.there_and_back, doorbell="cpu")) == ("cpu", "sdk", "gpu")
    assert places(lab) == all_in("dma-buf") | {"record": {"host"}}


def test_they_stay_in_host_memory_if_the_config_says_so(lab):
    lab.machine(having=[gpu])
    opened = lab.open(shared.there_and_back, rings="host")
    assert (shared.chosen(opened), opened.warnings) == (("regular", "sdk", "host"), "")
    assert (places(lab), lab.sdk.log("doca_gpu_mem_alloc")) == (all_in("host"), [])


@pytest.mark.parametrize(
    ("knobs", "why"),
    [
        ({"dmabuf_umem": False, "peer_memory": False}, "nvidia-peermem"),
        ({"sdk": {"fail": "doca_gpu_mem_alloc"}}, "doca_gpu_mem_alloc failed"),
    ],
)
def test_where_the_system_refuses_they_lie_in_host_memory_with_a_warning_unless_gpu_is_named(lab, knobs, why):
    lab.machine(having=[gpu], **knobs)
    opened = lab.open(shared.there_and_back)
    assert (shared.chosen(opened), places(lab)) == (("regular", "sdk", "host"), all_in("host"))
    assert "host memory" in opened.warnings
    assert why in opened.warnings
    lab.double.log_path.unlink()
    with pytest.raises(gpunetio.Unavailable, match=why):
        lab.open(rings="gpu")
    assert lab.double.log("create_qp") == []


@pytest.mark.parametrize(
    ("command", "call"),
    [("CREATE_CQ:2", "cq_create"), ("CREATE_QP:1", "qp_create"), ("RST2INIT_QP:1", "qp_modify")],
)
def test_a_firmware_command_that_fails_half_way_through_a_queue_leaks_nothing(lab, command, call):
    lab.machine(having=[gpu], fail=command)
    with pytest.raises(gpunetio.Unavailable, match=f"doca_verbs_{call} failed with DOCA_ERROR_DRIVER"):
        lab.open(rings="gpu", doorbell="regular")
    assert lab.double.log("reg_umem")
    assert lab.faults() == []


def test_the_host_finds_a_failure_in_gpu_memory_and_makes_no_cuda_call_for_a_sound_queue_beside_a_kernel(lab):
    lab.machine(having=[gpu])
    assert "remote access" in lab.open(shared.fail_a_post_that_nobody_awaits).result
    assert lab.double.log("query_qp")


def fail_a_post_beside_a_kernel(dev):
    """The failing queue's error while another's kernel waits, and once that has ended."""
    module, buffer, signals = gpunetio.compile(shared.SOURCE, dev), dev.alloc(8), dev.signals(1)
    (sound, _), (failing, _) = shared.connected(dev), shared.connected(dev)
    bad_key = buffer.descriptor.replace(b'"key":', b'"key":1')
    waiting = module.await_signal(1, 1, (sound, signals), dev.stream())
    module.put_only(1, 1, (failing, dev.attach(bad_key), buffer)).wait()
    assert shared.eventually(failing._driver._rings.first_error)
    beside = failing.error and str(failing.error)
    sound.reset()
    with pytest.raises(gpunetio.QueueError, match="abort"):
        waiting.wait()
    return beside, str(failing.error)


def test_an_sdk_that_cannot_ask_a_qp_s_state_finds_the_failure_once_no_kernel_waits(old_lab):
    old_lab.machine(having=[gpu])
    beside, after = old_lab.open(fail_a_post_beside_a_kernel).result
    assert beside is None
    assert "remote access" in after


@pytest.mark.parametrize(("which", "kib"), [("lab", 16), ("old_lab", 24)])
def test_what_a_queue_of_64_slots_pins(request, which, kib):
    lab, pinned = request.getfixturevalue(which), []
    for count in (1, 11):
        lab.machine(having=[gpu])
        lab.open(functools.partial(shared.make_queues, count))
        pinned.append(sum(line["length"] for line in lab.double.log("reg_umem", "reg_mr", "reg_dmabuf_mr")))
    assert pinned[1] - pinned[0] == 10 * kib * 1024


def replace_queues_beside_a_kernel(dev):
    """The SDK's allocations and frees while a kernel waits, and after it has ended."""
    module, signals, (queue, _) = gpunetio.compile(shared.SOURCE, dev), dev.signals(1), shared.connected(dev)
    owner = dev._ports[0].driver.gpu
    dev._executor.tidy()  # the trial queue's rings go now
    waiting = module.await_signal(1, 1, (queue, signals), dev.stream())
    with mock.patch.object(owner, "call", wraps=owner.call) as call:
        for _ in range(5):
            dev.queue(256).close()
        beside = [made.args[0] for made in call.call_args_list]
        call.reset_mock()
        queue.reset()
        with pytest.raises(gpunetio.QueueError, match="abort"):
            waiting.wait()
        dev._executor.tidy()
        return beside, [made.args[0] for made in call.call_args_list]


def test_beside_a_waiting_kernel_a_closed_queue_s_rings_are_reused_and_not_freed(lab):
    lab.machine(having=[gpu])
    assert lab.open(replace_queues_beside_a_kernel).result == (["doca_gpu_mem_alloc"], ["doca_gpu_mem_free"])


@pytest.mark.gpu
@pytest.mark.parametrize("doorbell", ["regular", "no_record", "cpu"])
def test_a_real_gpu_s_kernels_post_to_rings_in_its_memory(new_lab, doorbell):
    lab = new_lab()  # a CUDA context would make the shared process's stand-in GPU real
    opened = lab.open(shared.there_and_back, executor="cuda", doorbell=doorbell)
    assert shared.chosen(opened) == (doorbell, "sdk", "gpu")
    in_host_memory = [part for part, routes in places(lab).items() if "host" in routes]
    assert in_host_memory == ["record"] * (doorbell == "cpu")
    assert {line["real"] for line in lab.sdk.log("doca_gpu_create")} == {1}
    assert lab.faults() == []


@pytest.mark.gpu
def test_nothing_waits_for_a_real_gpu_s_waiting_kernel(new_lab):
    lab = new_lab()
    assert "remote access" in lab.open(shared.fail_a_post_that_nobody_awaits, executor="cuda").result
    assert lab.open(replace_queues_beside_a_kernel, executor="cuda").result[0] == ["doca_gpu_mem_alloc"]
    assert lab.faults() == []
