"""Signals as writes with immediate, from one Soft-RoCE device to the other."""

import numpy
import pytest

import gpunetio
from gpunetio_conformance.link import Link
from gpunetio_conformance.steps import Call

from .wires import packets_on_the_wire

WITHHELD = {"verbs_open": {"atomics": "never"}}
COUNT = 80  # more than a mailbox holds


@pytest.mark.parametrize("far_config", [WITHHELD, {}], ids=["at both ends", "at one end"])
def test_signals_and_messages_cross_with_atomics_withheld(far_config):
    with (
        gpunetio.open("rdma", nic="rxe0:1", timeout=120, backends=WITHHELD) as near,
        gpunetio.open("rdma", nic="rxe1:1", timeout=120, backends=far_config) as far,
    ):
        assert "atomics" not in near.info.capabilities
        link, at, before = Link(near, far), 64 * numpy.arange(COUNT).reshape(-1, 1), packets_on_the_wire()
        end, load = 64 * COUNT, Call.load(local=64 * COUNT - 8)
        reading = link.far.start(
            Call.wait_signal(value=COUNT), load, Call.recv(local=end, bytes=64), Call.wait_receipt()
        )
        link.near.run(Call.put_signal(remote=at, local=at, bytes=64), Call.send(local=end, bytes=64), Call.flush())
        assert reading.succeeds().values(load).item() == link.near.words[8 * COUNT - 1]
        link.far.expect((0, link.near.before[: end + 64]))
        link.far.expect_signals(COUNT)
        link.far.run(Call.signal(value=5), Call.wait())
        link.near.expect_signals(5)
        assert packets_on_the_wire() - before > 2 * COUNT
