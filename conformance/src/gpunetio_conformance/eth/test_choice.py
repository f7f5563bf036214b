"""Guarantee 8: what was named works or raises, and what is claimed is there."""

import pytest

import gpunetio
from gpunetio_conformance.eth.child import takes_all
from gpunetio_conformance.eth.launches import send
from gpunetio_conformance.eth.traffic import SMALL_RING, Feed, expect
from gpunetio_conformance.eth.wires import Wire

pytestmark = pytest.mark.guarantee(8)

CAPABILITIES = ("network", "timed_send", "hw_timestamps", "gpu_memory", "gpu_doorbell", "seeded_indices", "filter_sets")


def opened_info(wire: Wire) -> gpunetio.DeviceInfo:
    with wire.open() as dev:
        return dev.info


def test_a_misspelt_backend_raises_with_the_nearest_name(wire: Wire) -> None:
    backend = opened_info(wire).backend
    with pytest.raises(gpunetio.ConfigError, match=f"Did you mean '{backend}'"):
        wire.open(backend=backend + "x")


def test_each_named_driver_takes_packets_or_raises(wire: Wire) -> None:
    info = opened_info(wire)
    backend = info.backend
    candidates = [one for one in info.candidates if one.backend == backend]
    for driver in sorted({one.driver for one in candidates}):
        try:
            feed = Feed(wire, wire.frames(10), backend=backend, backends={backend: {"driver": driver}})
        except gpunetio.ConfigError:
            pytest.skip(f"needs a 'driver' key in the config of {backend}")
        except gpunetio.Unavailable:
            assert not any(one.available for one in candidates if one.driver == driver)
        else:
            with feed.dev:
                assert (feed.dev.info.backend, feed.dev.info.driver) == (backend, driver)
                if driver == info.driver:
                    takes_all(feed, feed.receiver(depth=SMALL_RING))


def test_a_capability_that_no_driver_offers_raises(wire: Wire) -> None:
    offered = {name for one in opened_info(wire).candidates if one.available for name in one.capabilities}
    for capability in CAPABILITIES:
        if capability in offered:
            with wire.open(require=[capability]) as dev:
                assert capability in dev.info.capabilities
        else:
            with pytest.raises(gpunetio.Unavailable):
                wire.open(require=[capability])


@pytest.mark.parametrize(
    "capability",
    [pytest.param(name, marks=pytest.mark.requires(name)) for name in ("network", "gpu_memory", "gpu_doorbell")],
)
def test_a_device_with_a_required_capability_moves_frames_both_ways(wire: Wire, capability: str) -> None:
    feed = Feed(wire, wire.frames(20), require=[capability])
    with feed.dev:
        takes_all(feed, feed.receiver(depth=SMALL_RING))
    dev = wire.open(receives=False, sends=True, require=[capability])
    send(dev.sender(SMALL_RING), feed.frames, memory="gpu" if dev.info.executor == "cuda" else "host").ends()
    expect(wire, feed.frames)
