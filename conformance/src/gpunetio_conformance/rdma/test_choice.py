"""Guarantee 8: what was named works or raises, and an automatic choice explains itself."""

import warnings

import pytest

import gpunetio
from gpunetio.rdma import Device
from gpunetio_conformance.fixtures import OpenDevice
from gpunetio_conformance.link import Link
from gpunetio_conformance.steps import Call

pytestmark = pytest.mark.guarantee(8)

CAPABILITIES = ("get", "atomics", "send", "network", "gpu_memory", "gpu_doorbell", "fault_injection", "seeded_indices")


def test_a_named_backend_is_the_one_that_moves_the_bytes(dev: Device, open_device: OpenDevice) -> None:
    link = Link(open_device(backend=dev.info.backend), open_device(backend=dev.info.backend))
    assert link.near.dev.info.backend == link.near.queue.backend == dev.info.backend
    link.near.run(Call.put(bytes=8), Call.wait())
    link.far.expect((0, link.near.before[:8]))


def test_a_misspelt_backend_raises_with_the_nearest_name(dev: Device, open_device: OpenDevice) -> None:
    with pytest.raises(gpunetio.ConfigError, match=f"Did you mean '{dev.info.backend}'"):
        open_device(backend=dev.info.backend + "x")


def test_each_named_driver_opens_or_raises(dev: Device, open_device: OpenDevice) -> None:
    backend = dev.info.backend
    candidates = [one for one in dev.info.candidates if one.backend == backend]
    for driver in sorted({one.driver for one in candidates}):
        try:
            named = open_device(backend=backend, backends={backend: {"driver": driver}})
        except gpunetio.ConfigError:
            pytest.skip(f"needs a 'driver' key in the config of {backend}")
        except gpunetio.Unavailable:
            assert not any(one.available and not one.untried for one in candidates if one.driver == driver)
        else:
            assert named.info.driver == driver


def test_a_named_nic_is_never_replaced(open_device: OpenDevice) -> None:
    with pytest.raises(gpunetio.Error, match="no_such_nic"):
        open_device(nic="no_such_nic")


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_a_required_capability_is_there_or_open_raises(dev: Device, open_device: OpenDevice, capability: str) -> None:
    usable = [one for one in dev.info.candidates if one.available]
    is_offered = any(capability in one.capabilities and not one.untried for one in usable)
    try:
        opened = open_device(require=[capability])
    except gpunetio.Unavailable:
        assert not is_offered
    else:
        assert capability in opened.info.capabilities
        assert is_offered or any(one.untried for one in usable)


def test_the_choice_has_a_reason_for_each_candidate_passed_over(open_device: OpenDevice) -> None:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        info = open_device().info
    names = [(one.backend, one.driver, one.nic) for one in info.candidates]
    passed_over = info.candidates[: names.index((info.backend, info.driver, info.nic))]
    assert [one.label for one in passed_over if not one.reason] == []
    warned = "\n".join(str(one.message) for one in caught if one.category is gpunetio.FallbackWarning)
    assert [one.label for one in passed_over if one.label in warned] == [
        one.label for one in passed_over if one.hardware_present
    ]


@pytest.mark.parametrize(("call", "capability"), [(Call.get, "get"), (Call.fetch_add, "atomics"), (Call.send, "send")])
def test_a_call_works_if_claimed_and_is_an_error_if_not(link: Link, call: Call, capability: str) -> None:
    outcome = Call.status() if call == Call.send else Call.flush()  # a send would wait for a receive
    run = link.near.start(call(bytes=8), outcome)
    if capability in link.near.dev.info.capabilities:
        run.succeeds()
    else:
        run.fails("error")
