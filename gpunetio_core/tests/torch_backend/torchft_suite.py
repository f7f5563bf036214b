"""torchft's own tests of a process group, from its wheel, and its Manager. test_witnesses.py gives them a network."""

import os
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torchft
from torchft import process_group_test as theirs
from torchft.coordination import LighthouseServer

from gpunetio.torch.ft import ProcessGroup

TIMEOUT = timedelta(seconds=60)


@pytest.fixture(scope="module")
def three_ranks():
    class Ranks(theirs.MultiPgBaseTest):
        WORLD_SIZE = 3

        @classmethod
        def _create_pg(cls, backend):
            return ProcessGroup(TIMEOUT)

    with mock.patch("torch.accelerator.set_device_idx", create=True):  # the ranks may share a GPU
        Ranks.setUpClass()
    yield Ranks()
    Ranks.tearDownClass()


@pytest.mark.parametrize("collective", theirs._ALL_COLLECTIVES)
def test_collective(three_ranks, collective):
    three_ranks._run_parallel(collective)


@pytest.mark.parametrize("collective", theirs._ALL_COLLECTIVES)
def test_collective_with_resiliency(three_ranks, collective):
    three_ranks._run_with_resiliency(collective)


@pytest.mark.parametrize("name", ["0_cpu", pytest.param("1_cuda", marks=pytest.mark.gpu)])
def test_every_method_and_ddp(name):
    with mock.patch.object(theirs, "ProcessGroupGloo", ProcessGroup):
        getattr(theirs.ProcessGroupTest(), f"test_gloo_apis_{name}")()


def replica(lighthouse, device):
    """Gives the sum of each step that it committed."""
    number, store = int(os.environ["RANK"]), dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    place = {"store_addr": "127.0.0.1", "store_port": store.port, "hostname": "127.0.0.1", "rank": 0, "world_size": 1}
    group, totals = ProcessGroup(TIMEOUT), []
    dist.barrier()  # so that all are in the first quorum
    manager = torchft.Manager(
        group, None, None, 2, lighthouse_addr=lighthouse, replica_id=str(number), init_sync=False, **place
    )
    dist.barrier()
    while len(totals) < 4:
        manager.start_quorum()
        manager.wait_quorum()
        if number == 1 and len(totals) == 2:  # the others' call is under way, and must not be committed
            group.abort()
            break
        x = torch.full((1000,), 10.0**number, device=device)
        manager.allreduce(x, reduce_op=dist.ReduceOp.SUM).wait()
        if manager.should_commit():
            totals.append(x.unique().item())
    manager.shutdown()
    group.shutdown()
    return totals


def test_a_manager_trains_on_when_a_replica_goes(ranks, device):
    lighthouse = LighthouseServer(bind="127.0.0.1:0", min_replicas=2, join_timeout_ms=5000, heartbeat_timeout_ms=2000)
    arguments = {"lighthouse": f"http://127.0.0.1:{lighthouse.address().rpartition(':')[2]}", "device": device}
    try:
        totals = ranks.run("torchft_suite", "replica", arguments, timeout=60)
    finally:
        lighthouse.shutdown()
    assert totals == [[111, 111, 101, 101], [111, 111], [111, 111, 101, 101]]
