"""Guarantee 5: send, recv and exchange, on every driver."""

import itertools

import pytest

from gpunetio_conformance.team.forming import NETWORK, SHORT_DEADLINE, MakeGroup
from gpunetio_conformance.team.group import Group, require_failure
from gpunetio_conformance.team.tensors import PLACES
from gpunetio_conformance.team.trials import Transfer, Trial

pytestmark = pytest.mark.guarantee(5)


def exchange(group: Group, transfers: list[Transfer], recv_order: list[Transfer] | None = None) -> None:
    for rank in group.living:
        sends = [one.as_send for one in transfers if one.source.rank == rank]
        recvs = [one.as_recv for one in recv_order or transfers if one.target.rank == rank]
        group.call(rank, "exchange", sends=sends, recvs=recvs)
    group.finish(what="an exchange")
    for transfer in transfers:
        transfer.expect_arrival()


def test_any_number_of_bytes_between_any_memory(group: Group) -> None:
    pairs = itertools.cycle(itertools.permutations(group.living, 2))
    for step, nbytes in enumerate((0, 1, 7, 9, 4097, 16_385, 70_001, 524_289, 1_000_003, (9 << 20) + 1)):
        places = PLACES[step % len(PLACES)], PLACES[(3 * step + 1) % len(PLACES)]
        Transfer(group, *next(pairs), nbytes, "uint8", places).recv(stream=0).send(stream=0).succeeds()


@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "float8_e4m3fn", "float64"])
def test_any_type(group: Group, dtype: str) -> None:
    Transfer(group, 2, 1, 1001, dtype).send().recv().succeeds()


def test_sends_of_one_tag_arrive_in_order(group: Group) -> None:
    transfers = [Transfer(group, 1, 2, count) for count in (100, 100, 200_000, 100, 200_000, 100)]
    for transfer in transfers:
        transfer.send()
    for transfer in transfers:
        transfer.recv()
    for _ in transfers:
        group.finish([1, 2])
    for transfer in transfers:
        transfer.expect_arrival()


@pytest.mark.parametrize("count", [10, 300_000], ids=["short", "long"])
def test_a_recv_takes_its_own_tag_and_peer(group: Group, count: int) -> None:
    senders_and_tags = (0, 7), (0, 0), (2, 7), (0, 7), (0, 2**31 - 1), (2, 0)
    transfers = [Transfer(group, sender, 1, count, tag=tag) for sender, tag in senders_and_tags]
    exchange(group, transfers, [transfers[index] for index in (5, 4, 2, 1, 0, 3)])


def test_a_send_that_waits_on_one_stream_holds_up_no_other_tag(group: Group) -> None:
    first, second = (Transfer(group, 1, 2, 200_000, tag=tag) for tag in (1, 2))
    first.send(stream=0)
    second.send(stream=1).recv()
    group.finish([2])
    first.recv().succeeds()
    group.finish([1])
    second.expect_arrival()


@pytest.mark.parametrize("count", [3, 1_500_001], ids=["short", "long"])
def test_a_ring_that_goes_both_ways_does_not_deadlock(group: Group, count: int) -> None:
    steps = itertools.product(group.living, (1, -1))
    exchange(group, [Transfer(group, r, (r + step) % group.size, count, places=("array", "view")) for r, step in steps])


def test_an_exchange_may_be_empty_or_with_the_rank_itself(group: Group) -> None:
    exchange(group, [Transfer(group, 0, 0, 70_001), Transfer(group, 0, 1)])


def test_a_transfer_uses_no_collective_s_turn(group: Group) -> None:
    transfer, trial = Transfer(group, 0, 1), Trial(group, "all_reduce", 100)
    trial.start([rank for rank in group.living if rank > 1])
    transfer.send().recv()
    group.finish([0, 1])
    trial.start([0, 1]).succeeds()
    transfer.expect_arrival()


@pytest.mark.guarantee(6)
@pytest.mark.parametrize(("count", "dtype"), [(99, "float32"), (200_000, "float32"), (100, "int32")])
def test_a_recv_of_another_size_or_type_fails_both_and_changes_no_byte(group: Group, count: int, dtype: str) -> None:
    sent, awaited, later = Transfer(group, 1, 2), Transfer(group, 1, 2, count, dtype), Transfer(group, 1, 2)
    sent.send()
    awaited.recv()
    require_failure(group.outcomes([1, 2]))
    awaited.target.expect(what="After a refused recv, the target")
    later.send().recv().succeeds()


@pytest.mark.guarantee(4)
def test_a_recv_that_times_out_breaks_only_that_pair_until_a_shrink(make_group: MakeGroup) -> None:
    group = make_group(NETWORK, timeout=SHORT_DEADLINE)
    missed, refused = Transfer(group, 1, 0).recv(), Transfer(group, 1, 0)
    require_failure(group.outcomes([0]), "timeout", [1])
    refused.recv()
    assert group.outcomes([0])[0].error, "A recv succeeded that nobody had sent to."
    Transfer(group, 2, 0).send().recv().succeeds()
    Trial(group, "all_reduce", 100).run()
    group.shrink(group.living)
    missed.send().recv().succeeds()
