"""Results against NumPy, for ranks in one process."""

import dataclasses
import functools
import itertools
from types import SimpleNamespace

import numpy
import pytest

from gpunetio._native import ffi, lib
from gpunetio.team import _geometry

from .support import OK, filled, finish, from_bfloat16, kernels, local, numbers, to_bfloat16, with_lanes

TYPES = ["float16", "bfloat16", "float32", "float64", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64))]
COMBINE = {"sum": numpy.add, "min": numpy.minimum, "max": numpy.maximum, "prod": numpy.multiply}


def draw(random, count, dtype):
    if "float" not in dtype:
        return numpy.frombuffer(random.bytes(count * numpy.dtype(dtype).itemsize), dtype)
    values = random.normal(size=count) * 10.0 ** random.integers(-3, 4, count)
    return to_bfloat16(values.astype("float32")) if dtype == "bfloat16" else values.astype(dtype)


@numpy.errstate(all="ignore")
def reference(operands, op, dtype):
    if dtype == "bfloat16":
        return to_bfloat16(functools.reduce(COMBINE[op], map(from_bfloat16, operands)))
    wide = "float32" if dtype == "float16" else dtype
    return functools.reduce(COMBINE[op], (operand.astype(wide) for operand in operands)).astype(dtype)


def assert_reduces(teams, operands, op, dtype):
    buffers = [filled(team.alloc(len(own), dtype), own.tobytes()) for team, own in zip(teams, operands, strict=True)]
    finish(team.all_reduce(buffer, op) for team, buffer in zip(teams, buffers, strict=True))
    expected = reference(operands, op, dtype)
    for buffer in buffers:
        assert buffer.read().tobytes() == expected.tobytes()
        buffer.close()


@pytest.mark.parametrize("dtype", TYPES)
def test_all_reduce_gives_every_rank_the_bits_of_a_sum_in_rank_order(teams, dtype):
    random = numpy.random.default_rng(TYPES.index(dtype))
    for op, count in [("sum", 37), ("min", 101), ("max", 1), ("prod", 50), ("sum", 20_011)]:
        assert_reduces(teams, [draw(random, count, dtype) for _ in teams], op, dtype)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_long_reductions_of_every_16_bit_float(teams, dtype):
    """Those with zeros round nothing, so that subnormal and huge values come through as they are."""
    random, every = numpy.random.default_rng(0), numpy.arange(2**16, dtype="uint16")
    shuffled = [random.permutation(every) for _ in teams]
    for op, bits in [("sum", [every, every * 0, every * 0]), ("sum", shuffled), ("prod", shuffled)]:
        operands = [one if dtype == "bfloat16" else one.view(dtype) for one in bits]
        expected = reference(operands, op, dtype)
        expected = numpy.where(numpy.isnan(expected), 0x7FFF, expected.view("uint16"))
        buffers = [filled(t.device.alloc(2**16, dtype), own.tobytes()) for t, own in zip(teams, bits, strict=True)]
        finish(team.all_reduce(buffer, op) for team, buffer in zip(teams, buffers, strict=True))
        assert numpy.array_equal(buffers[0].read().view("uint16"), expected)


@pytest.mark.parametrize("op", ["and", "or", "xor"])
def test_bitwise_reductions(teams, op):
    random = numpy.random.default_rng(0)
    for dtype, count in [("int8", 37), ("uint16", 20_011), ("int64", 5), ("bool", 3001)]:
        operands = [draw(random, count, dtype) if dtype != "bool" else random.random(count) < 0.5 for _ in teams]
        arrays = [operand.copy() for operand in operands]
        finish([team.all_reduce(array, op) for team, array in zip(teams, arrays, strict=True)])
        expected = functools.reduce(getattr(numpy, f"bitwise_{op}"), operands)
        assert all(numpy.array_equal(array, expected) for array in arrays)


def test_a_launch_holds_the_stream_that_joins_it(teams):
    buffers = [filled(team.alloc(3, "int32"), 1) for team in teams]
    first, later = (teams[0].device.stream() for _ in range(2))
    launches = [teams[0].all_reduce(buffers[0], stream=first)]
    launches[0].join(later)
    launches.append(teams[0].all_reduce(buffers[0], stream=later))  # unjoined, it would meet the first, and fail
    for _ in range(2):
        launches += [team.all_reduce(x, stream=None) for team, x in zip(teams[1:], buffers[1:], strict=True)]
    finish(launches)
    assert buffers[0].read().tolist() == [9] * 3


@pytest.mark.parametrize("op", COMBINE)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_nan_spreads_from_any_rank(teams, op, dtype):
    buffers = [filled(t.alloc(4, dtype), [numpy.nan if i == t.rank else 1 for i in range(4)]) for t in teams]
    finish(team.all_reduce(buffer, op) for team, buffer in zip(teams, buffers, strict=True))
    assert len({buffer.read().tobytes() for buffer in buffers}) == 1
    assert numpy.isnan(buffers[0].read()).tolist() == [True, True, True, False]


@pytest.mark.parametrize(
    ("size", "route"),
    [(1, "p2p"), (2, "p2p"), (5, "p2p"), (2, "own"), (3, "own"), (5, "hosts"), (5, [[0, 3, 4]])],
    ids=str,
)
@pytest.mark.slow
def test_random_calls_with_several_lanes_and_many_chunks(size, route, monkeypatch):
    with_lanes(monkeypatch, 3)
    random = numpy.random.default_rng(size)
    with local(size, route) as teams:
        for count in [0, 511, 512, 513, 2048, 2049, random.integers(9000), 4 * random.integers(9000, 12_000)]:
            assert_reduces(teams, [draw(random, count, "float32") for _ in teams], "sum", "float32")
            assert_reduces_anywhere(teams, random, count)
            assert_gathers_and_broadcasts(teams, random, count)
            assert_exchanges(teams, random, count // size // 3)


@pytest.mark.parametrize("size", [1, 2, 3, 4, 6, 8])
def test_long_sums_of_floats_among_any_few_ranks(size, monkeypatch):
    """Each thread takes several positions of a piece where ranks are few."""
    with_lanes(monkeypatch, 2)
    monkeypatch.setitem(_geometry.TUNINGS, "cpu", dataclasses.replace(_geometry.TUNINGS["cpu"], slot_bytes=7168))
    random = numpy.random.default_rng(size)
    with local(size) as teams:
        for dtype, count in [("float32", 4 * random.integers(9000, 12_000)), ("bfloat16", 65_544)]:
            operands = [draw(random, count, dtype) for _ in teams]
            buffers = [filled(t.device.alloc(count, dtype), x.tobytes()) for t, x in zip(teams, operands, strict=True)]
            launches = [team.all_reduce(buffer) for team, buffer in zip(teams, buffers, strict=True)]
            finish(launches)
            assert launches[0]._kernel.name == "long_all_reduce"
            assert {buffer.read().tobytes() for buffer in buffers} == {reference(operands, "sum", dtype).tobytes()}


def assert_reduces_anywhere(teams, random, count):
    """Each rank has its operands in shared memory, a view of it, or a host array at any address."""
    size, part = len(teams), count // len(teams)
    operands = [draw(random, size * part, "float32") for _ in teams]
    shared = [team.alloc(size * part + 4, "float32") for team in teams]
    sources = []
    for own, operand in zip(shared, operands, strict=True):
        choice = random.integers(6)
        start = 0 if choice < 3 else 1 if choice == 3 else 4
        unaligned = numpy.frombuffer(bytearray(b"." + operand.tobytes()), "float32", offset=1)
        sources.append(unaligned if choice == 5 else filled(own[start : start + size * part], operand))
    wholes, parts = ([team.device.alloc(length, "float32") for team in teams] for length in (size * part, part))
    finish(team.all_reduce(sources[team.rank], out=wholes[team.rank]) for team in teams)
    finish(team.reduce_scatter(sources[team.rank], out=parts[team.rank]) for team in teams)
    expected = reference(operands, "sum", "float32").tobytes()
    assert {whole.read().tobytes() for whole in wholes} == {expected}
    assert b"".join(one.read().tobytes() for one in parts) == expected
    finish(team.all_to_all(wholes[team.rank], sources[team.rank]) for team in teams)
    swapped = numpy.reshape(operands, (size, size, part)).transpose(1, 0, 2)
    assert [whole.read().tobytes() for whole in wholes] == [rows.tobytes() for rows in swapped]
    for own in shared:
        own.close()


@pytest.mark.parametrize("hosts", [[[0, 1], [2, 3]], [[0, 2, 3], [1]], [[1, 4], [0, 2]]], ids=str)
def test_sums_by_host_add_each_host_s_ranks_first(hosts, monkeypatch):
    with_lanes(monkeypatch, 2)
    size, random = max(map(max, hosts)) + 1, numpy.random.default_rng(0)
    groups = sorted([*hosts, *([rank] for rank in range(size) if not any(rank in host for host in hosts))])
    with local(size, hosts, sum_order="host") as teams:
        for count in [3, 20_001]:
            operands = [draw(random, count, "float32") for _ in teams]
            partials = [reference([operands[rank] for rank in group], "sum", "float32") for group in groups]
            expected = reference(partials, "sum", "float32") / numpy.float32(size)
            finish(team.all_reduce(operands[team.rank], "avg") for team in teams)
            assert {operand.tobytes() for operand in operands} == {expected.tobytes()}


@pytest.mark.parametrize("route", ["p2p", "hosts"])
def test_a_kernel_s_one_block_meets_launches_of_several(route, monkeypatch):
    with_lanes(monkeypatch, 3)
    with local(3, route) as teams:
        for count in [400, 1500, 30_000]:
            buffers, status = [filled(t.alloc(count, "int32"), t.rank + 1) for t in teams], numbers(teams[1], [-1])
            reduce_part = kernels(teams[1]).reduce_part
            launches = [teams[0].all_reduce(buffers[0]), teams[2].all_reduce(buffers[2])]
            finish([*launches, reduce_part(1, 40, (teams[1], buffers[1], 0, count, status))])
            assert {int(value) for buffer in buffers for value in buffer.read()} == {6}


def test_a_packet_is_never_taken_for_one_from_two_billion_calls_later():
    def set_calls(count):
        for team in teams:
            turn = count << lib.GPUNETIO_TEAM_MOST_LANES
            team._workspace.state.write(turn.to_bytes(8, "little"), ffi.offsetof("gpunetio_team_state", "turn"))

    def flags():
        staging = teams[0]._workspace.staging
        return set(staging.slots.read()[: staging.layout["first_pair_slot"]].view("uint32")[1::2].tolist())

    with local(2) as teams:
        assert_reduces(teams, [numpy.full(64, 7, "int32")] * 2, "sum", "int32")
        assert flags() == {0, 2**31 + 1}
        set_calls(2**31 - 1)
        assert_reduces(teams, [numpy.ones(1, "int32")] * 2, "sum", "int32")
        assert flags() == {0}
        assert_reduces(teams, [numpy.full(64, 9, "int32")] * 2, "sum", "int32")


def test_staging_is_bounded_whatever_the_size():
    executor = SimpleNamespace(name="cuda")
    for size, spans_hosts in itertools.product([1, 2, 8, 9, 80, 1024], [False, True]):
        lanes = _geometry.Lanes.choose(executor, [16] * size, spans_hosts=spans_hosts)
        assert (
            _geometry.staging_layout(executor, lanes, size, spans_hosts=spans_hosts)[1]
            <= (21 if spans_hosts else 52) << 20
        )


def assert_gathers_and_broadcasts(teams, random, count):
    before = [draw(random, len(teams) * count, "uint8").reshape(len(teams), count) for _ in teams]
    buffers = [filled(team.alloc((len(teams), count)), own) for team, own in zip(teams, before, strict=True)]
    finish(team.all_gather(buffer) for team, buffer in zip(teams, buffers, strict=True))
    for buffer, own in zip(buffers, before, strict=True):
        assert numpy.array_equal(buffer.read(), [theirs[rank] for rank, theirs in enumerate(before)])
        buffer.write(own)
    root = int(random.integers(len(teams)))
    finish(team.broadcast(buffer, root) for team, buffer in zip(teams, buffers, strict=True))
    for buffer in buffers:
        assert numpy.array_equal(buffer.read(), before[root])
        buffer.close()


def assert_exchanges(teams, random, most):
    size = len(teams)
    counts = random.integers(most + 1, size=(size, size)) * random.integers(2, size=(size, size))
    rows = [draw(random, 3 * size * most, "int16").reshape(-1, 3) for _ in teams]
    targets = [filled(team.alloc((size * most + 1, 3), "int16"), -1) for team in teams]
    received = [numbers(team, [-1] * size, "int64") for team in teams]
    calls = [
        (targets[r], numbers(t, rows[r], "int16"), numbers(t, counts[r]), received[r]) for r, t in enumerate(teams)
    ]
    finish(team.all_to_all(*arguments) for team, arguments in zip(teams, calls, strict=True))
    for rank in range(size):
        parts = [rows[peer][counts[peer, :rank].sum() :][: counts[peer, rank]] for peer in range(size)]
        arrived, rest = numpy.split(targets[rank].read(), [counts[:, rank].sum()])
        assert numpy.array_equal(arrived, numpy.concatenate(parts))
        assert (rest == -1).all()
        assert received[rank].read().tolist() == counts[:, rank].tolist()
        targets[rank].close()


@pytest.mark.parametrize(("sender", "receiver"), [(0, 1), (2, 0), (1, 1)])
def test_results_are_right_when_one_queue_reads_its_sources_late(sender, receiver):
    """Its rank hears from every peer, and goes on, while its own puts still wait."""
    random = numpy.random.default_rng(sender)
    with local(3, "own") as teams:
        teams[sender].queue(receiver).inject(delay=0.02)
        for count in [37, 4096, 20_011]:
            assert_reduces(teams, [draw(random, count, "float32") for _ in teams], "sum", "float32")
            assert_gathers_and_broadcasts(teams, random, count)
            assert_exchanges(teams, random, count // 9)


def test_calls_queue_up_with_no_wait_between(teams):
    buffers = [filled(team.alloc(5000, "int64"), 1) for team in teams]
    for _ in range(10):
        last = [team.all_reduce(buffer) for team, buffer in zip(teams, buffers, strict=True)]
    finish(last)
    assert {int(value) for buffer in buffers for value in buffer.read()} == {3**10}


@pytest.mark.parametrize("threads", [1, 40, 128])
def test_one_block_calls_each_from_a_kernel(teams, threads):
    parts = [filled(team.alloc((3, 2000), "int32"), team.rank + 1) for team in teams]
    targets = [team.alloc(6, "int32") for team in teams]
    outputs = [(numbers(team, [0] * 3), numbers(team, [-1] * 4)) for team in teams]
    calls = []
    for team, (received, statuses) in zip(teams, outputs, strict=True):
        table = team.device.table([parts[team.rank], targets[team.rank]])
        rows, sent = numbers(team, numpy.arange(3) + 10 * team.rank), numbers(team, [2, 0, 1])
        calls.append((kernels(team).all_in_turn, (team, table, rows, sent, received, 2, statuses)))
    finish(kernel(1, threads, arguments) for kernel, arguments in calls)
    expected = numpy.repeat([3, 6, 9], 2000)
    expected[0] = 2
    for buffer, (_, statuses) in zip(parts, outputs, strict=True):
        assert statuses.read().tolist() == [OK] * 4
        assert numpy.array_equal(buffer.read().ravel(), expected)
    assert [t.read().tolist() for t in targets] == [[0, 1, 10, 11, 20, 21], [0] * 6, [2, 12, 22, 0, 0, 0]]
    assert [received.read().tolist() for received, _ in outputs] == [[2, 2, 2], [0, 0, 0], [1, 1, 1]]


@pytest.mark.parametrize("count", [7, 6000])
def test_a_kernel_reduces_a_part_that_is_not_aligned_to_16_bytes(teams, count):
    buffers = [filled(team.alloc(count + 2, "int32"), 5) for team in teams]
    calls = [(kernels(t).reduce_part, (t, buffers[t.rank], 4, count, numbers(t, [-1]))) for t in teams]
    finish(kernel(1, 64, arguments) for kernel, arguments in calls)
    for buffer in buffers:
        assert buffer.read().tolist() == [5, *[15] * count, 5]


@pytest.mark.parametrize("writer", [0, 127])
@pytest.mark.parametrize("count", [1000, 6000])
def test_a_kernel_reduces_what_any_thread_of_its_block_has_just_written(teams, count, writer):
    buffers, statuses = [team.alloc(count, "int32") for team in teams], [numbers(team, [-1]) for team in teams]
    calls = [(kernels(t).write_and_reduce, (t, buffers[t.rank], writer, statuses[t.rank])) for t in teams]
    finish(kernel(1, 128, arguments) for kernel, arguments in calls)
    assert [int(status.read()[0]) for status in statuses] == [OK] * 3
    assert {int(value) for buffer in buffers for value in buffer.read()} == {6}


@pytest.mark.parametrize("threads", [[33], [32, 32], [1, 3, 64], [32] * 8, [32] * 9], ids=str)
def test_short_sums_are_right_with_blocks_of_any_size(threads):
    with local(len(threads)) as teams:
        buffers, wrong = [team.alloc(128) for team in teams], [numbers(team, [0]) for team in teams]
        calls = [(kernels(t).short_sums, threads[t.rank], (t, buffers[t.rank], 100, wrong[t.rank])) for t in teams]
        finish(kernel(1, block, arguments) for kernel, block, arguments in calls)
        assert [int(count.read()[0]) for count in wrong] == [0] * len(teams)
        assert [int(buffer.read()[1]) for buffer in buffers] == [sum(101 + t.rank for t in teams) % 256] * len(teams)


def test_16_bit_floats_convert_as_numpy_does():
    every = numpy.arange(65536, dtype="uint16")
    exact = every.view("float16").astype("float32")
    with numpy.errstate(all="ignore"), local(1) as (team,):
        ties = ((exact.astype("float64") + numpy.roll(exact, -1)) / 2).astype("float32")
        anything = numpy.random.default_rng(1).integers(2**32, size=65536, dtype="uint32").view("float32")
        brain_ties = (every.astype("uint32") << 16 | 0x8000).view("float32")
        floats = numpy.concatenate([exact, ties, numpy.nextafter(ties, 0), anything, brain_ties, [65519.9, 65520]])
        floats = floats.astype("float32")
        halves, brains = (numbers(team, numpy.resize(every, floats.size), "uint16") for _ in range(2))
        widened = numbers(team, floats, "float32")
        kernels(team).convert(1, 1, (numbers(team, floats, "float32"), halves, brains, widened, floats.size)).wait()
        assert numpy.array_equal(widened.read()[:65536], exact, equal_nan=True)
        expected = numpy.where(numpy.isnan(floats), 0x7FFF, floats.astype("float16").view("uint16"))
        assert numpy.array_equal(halves.read(), expected)
        assert numpy.array_equal(brains.read(), to_bfloat16(floats))
