"""Which packets make which blocks. The conformance suite has each driver feed an assembler."""

import gc
import os
import random
import signal
import socket
import threading
import time

import pytest
from gpunetio_core.tests.eth.streams import PAYLOAD_BYTES, assemble, capture, datagram, on_host, payload, rows_of

import gpunetio
from gpunetio import UsageError, eth


def numbers(folder, arrivals, width=8, **options):
    datagrams = [one if isinstance(one, bytes) else datagram(one, width) for one in arrivals]
    rows, stats = assemble(folder, datagrams, sequence=(0, f">u{width}"), **options)
    assert all(data == payload(number % 256**width) for number, data in rows)
    return [number for number, _ in rows], {
        name: count for name, count in vars(stats).items() if count and name != "placed"
    }


def spans(*ends):
    return [n for first, end in zip(ends[::2], ends[1::2], strict=True) for n in range(first, end)]


@pytest.mark.parametrize("depth", [64, None])
@pytest.mark.parametrize(
    ("arrivals", "expected", "counts"),
    [
        pytest.param([], [], {}, id="nothing"),
        pytest.param([21], [21], {"lost": 15}, id="one packet"),
        pytest.param(spans(16, 32, 0, 16), spans(0, 32), {}, id="the first block overtaken"),
        pytest.param(spans(0, 32, 48, 64), spans(0, 32, 48, 64), {"lost": 16}, id="a block wholly lost"),
        pytest.param(spans(0, 32, 800, 832), spans(0, 32, 800, 832), {"lost": 768}, id="a jump"),
        pytest.param(spans(0, 32, 2**60, 2**60 + 32), spans(0, 32, 2**60, 2**60 + 32), {"restarts": 1}, id="a leap"),
        pytest.param(spans(9600, 9632, 0, 32), spans(9600, 9632, 0, 32), {"restarts": 1}, id="a restart"),
        pytest.param(spans(0, 96, 0, 96), spans(0, 96, 0, 96), {"restarts": 1}, id="an early restart"),
        pytest.param(spans(2**64 - 32, 2**64, 0, 32), spans(2**64 - 32, 2**64, 0, 32), {"restarts": 1}, id="2**64"),
        pytest.param([*range(20), 10**9, *range(20, 48)], spans(0, 48), {"stray": 1}, id="a stray"),
        pytest.param([*range(20), 70, 71, 72, *range(20, 48)], spans(0, 48), {"stray": 3}, id="near strays"),
        pytest.param([10**9, *range(32), 10**12], spans(0, 32), {"stray": 2}, id="strays first and last"),
        pytest.param([*range(16), 900, 10**9, *range(901, 912)], spans(0, 16, 900, 912), {"stray": 1, "lost": 884}),
        pytest.param([*range(1, 49), 0, *range(49, 64)], spans(1, 64), {"late": 1, "lost": 1}, id="late"),
        pytest.param(spans(16, 160, 0, 16, 160, 176), spans(16, 176), {"late": 16}, id="a late burst"),
        pytest.param(spans(0, 48, 16, 64), spans(0, 64), {"repeated": 32}, id="blocks repeated"),
        pytest.param([0, 100, 200], [0, 100, 200], {"lost": 205}, id="sparse"),
        pytest.param(
            [*range(8), b"", b"short", datagram(8) + b"!", datagram(8)[:-1], *range(8, 16)],
            spans(0, 16),
            {"malformed": 4},
        ),
    ],
)
def test_each_kind_of_disorder(tmp_path, arrivals, expected, counts, depth):
    assert numbers(tmp_path, arrivals, depth=depth) == (expected, counts)


def test_the_first_of_two_packets_with_one_number_counts(tmp_path):
    arrivals = [one for n in range(320) for one in (datagram(n), datagram(n)[:8] + bytes(PAYLOAD_BYTES))]
    assert numbers(tmp_path, arrivals) == (spans(0, 320), {"repeated": 320})


@pytest.mark.parametrize(("width", "packets"), [(1, 16), (2, 100), (4, 1), (8, 1000)])
@pytest.mark.parametrize("seed", range(3))
def test_blocks_are_right_through_wraps_loss_repeats_reordering_and_junk(tmp_path, width, packets, seed):
    chance, first = random.Random(seed), 256 ** min(width, 7) - 100
    kept = [n for n in range(first, first + 6000) if chance.random() > 0.1]
    arrivals = sorted(kept + (again := kept[::7]), key=lambda n: n + chance.uniform(0, 12))
    junk = [b"junk"] * 30 + [first ^ 1 << (8 * width - 2)] * (10 if width > 1 else 0)
    for at, one in enumerate(junk):
        arrivals.insert(50 + 140 * at, one)
    found, counts = numbers(tmp_path, arrivals, width, packets=packets, depth=chance.choice([64, 4096]))
    assert found == kept
    assert (counts["repeated"], counts["malformed"], counts.get("stray", 0)) == (len(again), 30, len(junk) - 30)


@pytest.mark.parametrize("nbytes", [1, 4099, 8192, 60001])
def test_payloads_of_any_size_fill_their_rows(tmp_path, nbytes):
    kept = [n for n in range(min(3000, 20_000_000 // nbytes)) if n % 50 != 7]
    rows, _ = assemble(tmp_path, [datagram(n, nbytes=nbytes) for n in kept], 512, nbytes)
    assert rows == [(n, payload(n, nbytes)) for n in kept]


def test_a_little_endian_counter_may_lie_anywhere_in_the_header(tmp_path):
    datagrams = [b"abc" + n.to_bytes(4, "little") + b"d" + payload(n) for n in range(250, 290)]
    assert assemble(tmp_path, datagrams, sequence=(3, "<u4"))[0] == [(n, payload(n)) for n in range(250, 290)]


def test_a_placement_of_ones_own_chooses_numbers_and_bytes(tmp_path):
    place = """__device__ eth::Place place(eth::Packet p) {
        const uint64_t number = p.udp_payload().be<uint64_t>(0);
        if (number % 2) return {};
        return {number / 2, p.udp_payload().slice(10, PAYLOAD_BYTES)};
    }"""
    rows, stats = assemble(tmp_path, [*map(datagram, range(64))], payload_bytes=5, place=place)
    assert (rows, stats.ignored) == ([(n, payload(2 * n)[2:7]) for n in range(32)], 32)


def test_a_stream_of_which_nothing_fits_says_what_came(tmp_path):
    with pytest.warns(RuntimeWarning, match="a payload has 40 bytes, and payload_bytes is 48"):
        assert assemble(tmp_path, [datagram(n, nbytes=40) for n in range(9)])[0] == []


def test_a_cut_file_gives_its_blocks_and_then_its_error(tmp_path):
    path = capture(tmp_path, map(datagram, range(21)))
    path.write_bytes(path.read_bytes()[:-3])
    with gpunetio.open("eth", source=path) as dev:
        assembler = eth.Assembler(dev.receiver(), 16, PAYLOAD_BYTES, 8)
        assert [next(assembler).missing for _ in range(2)] == [0, 12]
        with pytest.raises(gpunetio.QueueError, match="cut off after packet 20"):
            next(assembler)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"packets": 0}, UsageError, "packets must be 1 to"),
        ({"payload_bytes": 2000}, UsageError, "mtu is 1,500"),
        ({"packets": 2**20, "payload_bytes": 2**16}, UsageError, "over 64 GiB"),
        ({"sequence": (0, "float32")}, UsageError, "type of integer"),
        ({"sequence": 0}, UsageError, "an offset and a type"),
        ({"sequence": (-1, "u2")}, UsageError, "offset"),
        ({"linger": float("nan")}, UsageError, "linger"),
        ({"window": 4, "blocks": 4}, UsageError, "blocks must be 5"),
        ({"place": eth.placements.rtp}, TypeError, "takes source"),
        ({"place": eth.placements.spead(1001)}, UsageError, "no whole number of payloads"),
        ({"place": "\n__device__ int place() { nonsense; }"}, gpunetio.CompileError, r"(?s)[:(]2\b.*nonsense"),
    ],
)
def test_bad_arguments_are_named(tmp_path, options, error, words):
    with gpunetio.open("eth", source=capture(tmp_path, [])) as dev, pytest.raises(error, match=words):
        eth.Assembler(dev.receiver(mtu=1500), **{"payload_bytes": 100} | options)


class Live:
    def __init__(self, dev, port, peer):
        self.dev, self.rx, self._port, self._peer = dev, dev.receiver(), port, peer

    def assembler(self, **options):
        return eth.Assembler(self.rx, 16, PAYLOAD_BYTES, 8, **options)

    def send(self, arrivals):
        for number in arrivals:
            self._peer.sendto(datagram(number), ("127.0.0.1", self._port))


@pytest.fixture
def live():
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with (
        socket.socket(type=socket.SOCK_DGRAM) as peer,
        gpunetio.open("eth", source=f"udp://127.0.0.1:{port}", timeout=0.3) as dev,
    ):
        yield Live(dev, port, peer)


def test_a_loop_outlasts_silence_and_gives_no_partial_block_before_the_stop(live):
    assembler = live.assembler()
    live.send(range(20))
    assert next(assembler).missing == 0
    (later := threading.Timer(1, lambda: (live.send(range(20, 40)), live.rx.stop()))).start()
    assert [(block.index, block.missing) for block in assembler] == [(1, 0), (2, 8)]
    later.join()


def test_silence_brings_out_a_whole_block_that_follows_a_gap_or_a_restart(live):
    assembler = live.assembler()
    for first in (160, 192, 800, 640):
        live.send(range(first, first + 16))
        assert rows_of(next(assembler)) == [(n, payload(n)) for n in range(first, first + 16)]


def test_a_receiver_has_one_reader_at_a_time_and_dropping_that_ends_its_thread(live):
    assembler = live.assembler()
    with pytest.raises(UsageError, match="being read by an Assembler"):
        live.assembler()
    with pytest.raises(UsageError, match="being read by an Assembler"):
        next(live.rx.batches())
    del assembler
    gc.collect()
    batches = live.rx.batches(packets=1)
    (later := threading.Timer(0.2, live.send, [[5]])).start()
    assert on_host(next(batches).payloads).tobytes() == datagram(5)
    later.join()
    assert "gpunetio-assembler" not in [thread.name for thread in threading.enumerate()]


def test_a_reset_ends_an_assembler(live):
    assembler = live.assembler()
    live.rx.reset()
    with pytest.raises(gpunetio.Error, match=r"reset"):
        next(assembler)


def test_a_block_is_reused_only_after_the_consumers_stream_has_passed_it(tmp_path):
    source = """#include <gpunetio/eth.cuh>
    extern "C" __global__ void dawdle(const uint8_t* block, uint8_t* kept) {
        using gpunetio::platform::now_ns;
        for (uint64_t end = now_ns() + 5000000; now_ns() < end;) __nanosleep(50000);
        for (int i = 0; i < 48; ++i) kept[i] = block[i];
    }"""
    with gpunetio.open("eth", source=capture(tmp_path, map(datagram, range(320)))) as dev:
        dawdle, kept = gpunetio.compile(source, dev).dawdle, dev.alloc((20, PAYLOAD_BYTES))
        for block in eth.Assembler(dev.receiver(), 16, PAYLOAD_BYTES, 8, window=2, blocks=3):
            dawdle(1, 1, (block.data, kept[block.index : block.index + 1]))
        assert [row.tobytes() for row in kept.read()] == [payload(n) for n in range(0, 320, 16)]


@pytest.mark.gpu
def test_the_consumer_may_compile_free_and_synchronise_while_reception_goes_on(live):
    xp, assembler = live.dev.xp, live.assembler()
    for index, name in enumerate(["sin", "cumsum", "sort", "tanh", "flip"]):
        live.send(range(16 * index, 16 * index + 16))
        getattr(xp, name)(xp.ones(1000 + index, "float16"))
        xp.get_default_memory_pool().free_all_blocks()
        xp.cuda.Device().synchronize()
        gpunetio.compile(f'extern "C" __global__ void fresh_{time.time_ns()}() {{}}', live.dev)
        with xp.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture(xp.cuda.runtime.streamCaptureModeGlobal)
            time.sleep(0.02)
            stream.end_capture()
        assert rows_of(next(assembler)) == [(n, payload(n)) for n in range(16 * index, 16 * index + 16)]


def test_a_signal_handler_may_close_an_assembler_that_is_waiting(live):
    assembler = live.assembler()
    before = signal.signal(signal.SIGUSR1, lambda *_: assembler.close())
    try:
        (later := threading.Timer(0.03, os.kill, [os.getpid(), signal.SIGUSR1])).start()
        assert list(assembler) == []
        later.join()
    finally:
        signal.signal(signal.SIGUSR1, before)
