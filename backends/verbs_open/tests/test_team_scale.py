"""What one rank of a large team takes from its NIC, on the ConnectX double. `pytest -s` prints the figures."""

import mmap
import time
from unittest import mock

import pytest

import gpunetio
from gpunetio.team import _bootstrap

MIB = 1 << 20


class Echo(_bootstrap.Bootstrap):
    """Every peer says what this rank has said to it, so each queue connects to itself."""

    rank = 0

    def __init__(self, size):
        self.size = size

    def enter(self, timeout):
        return _bootstrap.Entry(team=1, ranks=tuple(range(self.size)))

    def subset(self, ranks, name):
        return Echo(len(ranks))

    def post(self, topic, to, common, personal):
        self._common, self._personal = common, personal

    def have_posted(self, topic, senders):
        return True

    def read(self, topic, senders):
        return [self._common] * len(senders)

    def read_personal(self, topic, senders):
        return [self._personal[sender] for sender in senders]

    def finish(self, topic, senders):
        pass


def make_team(size, keywords):
    """The depth of its queues, and the seconds that it took."""
    with (
        gpunetio.open("rdma", executor="cpu", also="dma", backends={"verbs_open": {"driver": "mlx5"}}) as dev,
        mock.patch.object(_bootstrap, "bootstrap_for", return_value=Echo(size)),
    ):
        start = time.perf_counter()
        with gpunetio.Team(dev, None, p2p=False, **keywords) as team:
            return team.queue(size - 1).depth, time.perf_counter() - start


def pinned_bytes(lab):
    """A page that is registered twice counts twice, as it does against the locked-memory limit."""
    lines = [line for line in lab.double.log() if "address" in line and "length" in line]
    ends = (line["address"] % mmap.PAGESIZE + line["length"] for line in lines)
    return sum(end + -end % mmap.PAGESIZE for end in ends)


@pytest.mark.parametrize(
    ("size", "keywords", "depth"), [(8, {}, 1024), (8, {"queues": 8}, 512), (40, {"depth": 1024}, 1024)]
)
def test_rings_shrink_as_a_team_grows_unless_the_depth_is_named(lab, size, keywords, depth):
    assert lab.call(make_team, size, keywords)[0] == depth


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("size", "keywords", "depth"),
    [(65, {}, 256), (641, {}, 64), (1024, {}, 64), (1024, {"sum_order": "host"}, 64)],
)
def test_a_rank_of_a_large_team_pins_under_32_mib(lab, size, keywords, depth):
    lab.call(make_team, 2, {})  # compiles the kernels
    lab.machine()
    chosen, seconds = lab.call(make_team, size, keywords)
    counted = [line for line in lab.double.log() if "qps" in line]
    qps, cqs = (max(line[kind] for line in counted) for kind in ("qps", "cqs"))
    pinned = pinned_bytes(lab)
    print(f"\n{size - 1} peers: depth {chosen}, {pinned / MIB:.1f} MiB, {qps} QPs, {cqs} CQs, {seconds:.1f} s")
    assert (chosen, qps) == (depth, size + 1)  # its link to itself has two ends
    assert cqs <= 2 * qps
    assert qps * chosen * 64 < pinned < 32 * MIB
