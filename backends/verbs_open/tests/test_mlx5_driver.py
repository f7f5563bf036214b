"""The mlx5 and proxy drivers on the ConnectX double: what they ask of the card, byte for byte."""

import contextlib
import itertools
import os
import struct

import numpy
import pytest

import gpunetio

from .double import EMPTY, UNREADABLE, Double, Port, missing, roce
from .ends import OK, End, connect
from .processes import Process, descriptors, eventually, threads

WRITE, READ, FETCH_ADD, DUMP = 0x08, 0x10, 0x12, 0x23
RTR = 2

MLX5, PROXY = {"driver": "mlx5"}, {"driver": "proxy"}
WAYS = {name: MLX5 | {"doorbell": name} for name in ("regular", "blueflame", "cpu")} | {"proxy": PROXY}
WAYS["libmlx5"] = WAYS["regular"] | {"queues": "verbs"}
each_way = pytest.mark.parametrize("config", WAYS.values(), ids=WAYS)
each_driver = pytest.mark.parametrize("config", [MLX5, PROXY], ids=["mlx5", "proxy"])


@pytest.fixture
def machine(tmp_path, missing_tool):
    """Starts a process on a new double, and returns both. All of a test's doubles are on one fabric."""
    if remedy := missing():
        missing_tool(remedy)
    numbers = itertools.count()
    with contextlib.ExitStack() as processes:

        def start(*ports, variables=None, trace=True, **knobs):
            devices = {"mlx5_0": ports or [Port()]}
            double = Double(tmp_path / str(next(numbers)), devices, fabric=tmp_path / "fabric", trace=trace, **knobs)
            process = Process(environment=double.env | (variables or {}))
            processes.callback(process.kill)
            return double, process

        yield start


def pair(process, config, *arguments, **keywords):
    return connect(*(process.end(*arguments, config=config, **keywords) for _ in range(2)))


def open_device(config):
    return gpunetio.open("rdma", backend="verbs_open", executor="cpu", backends={"verbs_open": config})


def chosen(config):
    with open_device(config) as device:
        return {"driver": device.info.driver, **device.info.details}


def opcodes(double):
    return [line["opcode"] for line in double.log("entry")]


@pytest.mark.parametrize(
    "port", [pytest.param(Port(), marks=pytest.mark.slow), roce("10.0.0.1")], ids=["infiniband", "roce"]
)
def test_a_proxy_end_and_an_mlx5_end_exchange_data(machine, port):
    half = 300_000
    ends = connect(*(machine(port)[1].end(2 * half, config=config) for config in (MLX5, PROXY)))
    for count, (source, sink) in enumerate([ends, ends[::-1]]):
        source.write(data := os.urandom(2 * half))
        assert source.run("put_signal", half, 2) == [OK, OK]
        assert sink.signal(2) == 2
        assert sink.read() == data

        sink.write(data := os.urandom(2 * half))
        assert source.run("get", half, 2) == [OK, OK]
        assert source.read() == data

        source.write(data := os.urandom(2 * half))
        sink.start("receive", 20 + count, 2)
        assert source.run("send", 20 + count, 2) == [OK, OK]
        assert sink.wait() == [20 + count] * 2
        assert sink.read()[: 40 + 2 * count] == data[: 40 + 2 * count]


@pytest.mark.parametrize("doorbell", ["regular", "blueflame", "cpu"])
def test_the_record_and_the_doorbell_hold_what_a_card_expects(machine, doorbell):
    double, process = machine()
    near, _ = pair(process, WAYS[doorbell])
    for _ in range(3):
        assert near.run("put", 100, 1) == [OK]
    near.close_queue()

    entries, rings = double.log("entry"), double.log("doorbell")
    qpn = entries[0]["qpn"]
    ends = [struct.pack(">II", end << 8, qpn << 8).hex() for end in (1, 2, 3)]
    # The double polls its register, so it may see the early doorbell too.
    early = {line["bytes"][:16] for line in entries} if doorbell == "blueflame" else set()
    assert list(dict.fromkeys(line["bytes"] for line in rings if line["bytes"] not in early)) == ends
    assert [line["record"] for line in rings if line["bytes"] == ends[-1]][-1] == "00000003"
    assert not double.log("stray_doorbell")

    # The double takes the first 8 bytes of the register, and leaves the rest.
    registers = bytes.fromhex(double.log("destroy_qp")[-1]["registers"])
    expected = bytearray(len(registers))
    if doorbell == "blueflame":
        start = rings[0]["offset"] - 0x800
        expected[start + 8 : start + 64] = bytes.fromhex(entries[-1]["bytes"])[8:]
    assert registers == expected


def test_auto_takes_the_regular_doorbell_though_blueflame_is_there(machine):
    _, process = machine()
    assert process.call(chosen, WAYS["blueflame"])["doorbell"] == "blueflame"
    assert process.call(chosen, {}).items() >= {"driver": "mlx5", "doorbell": "regular", "flush": "no"}.items()


@pytest.mark.slow
def test_a_card_without_blueflame_refuses_only_that_doorbell(machine):
    _, process = machine(blueflame=False)
    with pytest.raises(gpunetio.Unavailable, match="no BlueFlame"):
        process.call(chosen, WAYS["libmlx5"] | WAYS["blueflame"])
    near, far = pair(process, MLX5)
    assert near.run("put", 4096, 1) == [OK]
    assert near.read() == far.read()


@pytest.mark.parametrize("flush", ["auto", "always"])
def test_a_flush_follows_each_fetch_and_each_wait_for_a_signal(machine, flush):
    double, process = machine()
    near, far = pair(process, MLX5 | {"flush": flush})
    assert near.run("get", 64, 1) == near.run("fetch_add", 8, 1) == near.run("put_signal", 64, 1) == [OK]
    far.run("watch", 64, 1)
    assert far.error() is None
    with_flushes = [READ, DUMP, FETCH_ADD, DUMP, WRITE, FETCH_ADD, DUMP]
    assert opcodes(double) == [code for code in with_flushes if flush == "always" or code != DUMP]


def share_one_buffer(config):
    with open_device(config) as device:
        buffer = device.alloc(12_345)
        for _ in range(3):
            a, b = device.queue(), device.queue()
            a.connect(b.address)
            b.connect(a.address)
            device.attach(buffer.descriptor)
            a.reset()


@each_driver
def test_a_buffer_is_registered_once_for_all_queues(machine, config):
    double, process = machine()
    process.call(share_one_buffer, config)
    assert [line["length"] for line in double.log("reg_mr")].count(12_345) == 1
    assert not double.leaks()


def live(config, failing):
    """Returns whether it ended in an error, and which kinds of descriptor the process then has."""
    os.environ["DOUBLE_FAIL"] = str(failing)
    failed = False
    try:
        with open_device(config) as device:
            device.alloc(4096), device.signals(1)
            queue = device.queue(64)
            queue.connect(queue.address)
            queue.reset()
    except gpunetio.Error:
        failed = True
    return failed, sorted(target.partition("[")[0] for target in descriptors())


def count_threads():
    return len(threads())


@pytest.mark.slow
@each_way
def test_closing_frees_every_object_whichever_command_fails(machine, config):
    double, process = machine()
    failed, held = process.call(live, config, "")
    thread_count = process.call(count_threads)
    assert not failed
    assert not double.leaks()
    commands = [line for line in double.log() if "errno" in line and not line["event"].startswith("de")]
    assert {"alloc_pd", "reg_mr", "create_cq", "create_qp", "modify_qp"} <= {line["event"] for line in commands}

    for failing, command in enumerate(commands, 1):
        double.log_path.unlink()
        failed, now_held = process.call(live, config, failing)
        assert [line["event"] for line in double.log() if line.get("why") == "chosen to fail"] == [command["event"]]
        assert not double.leaks(), command
        assert now_held == held, command
        assert eventually(lambda: process.call(count_threads) <= thread_count), command
    assert failed  # nothing can make up for the last command


@pytest.mark.parametrize(("pages", "doorbell"), [(0, "auto"), (1, "blueflame")])
def test_a_denied_doorbell_page_is_named_and_the_proxy_offered(machine, pages, doorbell):
    double, process = machine(doorbell_pages=pages)
    with pytest.raises(gpunetio.Unavailable, match=r"(?s)doorbell page.*driver = 'proxy'"):
        process.call(chosen, MLX5 | {"doorbell": doorbell})
    assert not double.leaks()


def test_signed_entries_are_refused(machine):
    _, process = machine(variables={"MLX5_QP_SIGNATURE": "1"})
    with pytest.raises(gpunetio.Unavailable, match=r"(?s)MLX5_QP_SIGNATURE.*Unset"):
        process.call(chosen, MLX5)


@pytest.mark.slow
@pytest.mark.parametrize(("config", "entry_bytes"), [(MLX5, 64), (PROXY, 128)], ids=["mlx5", "proxy"])
def test_asking_libmlx5_for_long_completions_is_harmless(machine, config, entry_bytes):
    double, process = machine(variables={"MLX5_CQE_SIZE": "128"})
    near, far = pair(process, config)
    assert near.run("put", 16, 256) == [OK] * 256
    assert near.read() == far.read()
    assert {line["entry_bytes"] for line in double.log("create_cq")} == {entry_bytes}


@pytest.mark.slow
def test_the_fabric_choices_reach_the_card(machine):
    gids = (("fe80::1", "v2"), UNREADABLE, ("10.0.0.1", "v1"), EMPTY, ("10.0.0.1", "v2"))
    double, process = machine(Port("ethernet", gids=gids, pkeys=(0xFFFF, 0, 0x8005)))
    _, narrow = machine(roce("10.0.0.2", mtu=1024, pkeys=(0x0005,)))
    config = MLX5 | {"pkey": 5, "service_level": 3, "traffic_class": 104}
    near, far = connect(process.end(config=config), narrow.end(config=MLX5))
    assert near.run("put", 4096, 1) == [OK]
    assert near.read() == far.read()
    joined, routed, _ = double.log("modify_qp")[-3:]
    assert joined["pkey_index"] == 2
    wanted = {"state": RTR, "gid_index": 4, "dgid": "::ffff:10.0.0.2", "path_mtu": 3, "sl": 3, "traffic_class": 104}
    assert routed.items() >= wanted.items()


@pytest.mark.slow
@each_way
def test_a_lost_link_fails_the_queue_and_reset_connects_it_again(machine, config):
    double, process = machine()
    near, far = pair(process, config | {"ack_timeout": 8})
    double.set_state("down")
    with pytest.raises(gpunetio.QueueError, match="syndrome 0x15"):
        near.run("stream", "put")

    double.set_state("active")
    near.write(os.urandom(4096))

    def works_again():
        near.reset(), far.reset()
        with contextlib.suppress(gpunetio.QueueError):  # until the double has noticed
            return connect(near, far)[0].run("put", 4096, 1) == [OK]

    assert eventually(works_again)
    assert near.read() == far.read()


@pytest.mark.slow
@each_driver
def test_a_bad_key_fails_both_ends(machine, config):
    _, process = machine()
    near, far = pair(process, config)
    card = far.card()
    near.attach(card._replace(buffer=card.buffer.replace(b'"key":', b'"key":1')))
    before = far.read()
    with pytest.raises(gpunetio.QueueError, match="syndrome 0x13"):
        near.run("put", 64, 1)
    assert eventually(far.error), "the responder learns of it only by an event"
    assert far.read() == before


def close_after_refusing_a_request(config, posts):
    """Raises what `close` does."""
    near, far = connect(End(config=config, executor="cpu"), End(config=config, executor="cpu"))
    for _ in range(posts // 64):
        assert far.run("put", 8, 64) == [OK] * 64
    card = far.card()
    near.attach(card._replace(buffer=card.buffer.replace(b'"key":', b'"key":1')))
    with pytest.raises(gpunetio.QueueError, match="syndrome 0x13"):
        near.run("put", 64, 1)
    assert eventually(far.queue._look)  # unlike `error`, it collects nothing
    far.device.close()
    return far.device.closed


@pytest.mark.slow
@each_way
def test_a_failure_that_cost_no_post_is_not_raised_by_close(machine, config):
    _, process = machine(trace=False)
    for posts in (0, 192):
        assert process.call(close_after_refusing_a_request, config, posts)


NUMBERED_MESSAGES = """
#include <gpunetio/rdma.cuh>
using namespace gpunetio;

extern "C" __global__ void exchange(rdma::Queue from, rdma::Queue to, Buffer sent, Buffer got) {
    rdma::Receipt receipts[200];
    for (size_t at = 0; at < sent.size(); at += 8 * 200) {
        for (int i = 0; i < 200; ++i) receipts[i] = to.recv(got + (at + 8 * i), 8);
        for (int i = 0; i < 200; ++i) from.send(sent + (at + 8 * i), 8);
        for (auto receipt : receipts) to.wait(receipt);
    }
}
"""


def exchange_numbers(config, count):
    with open_device(config) as device:
        a, b = device.queue(256), device.queue(256)
        a.connect(b.address)
        b.connect(a.address)
        sent, got = device.register(numpy.arange(count, dtype="uint64")), device.alloc(count, "uint64")
        gpunetio.compile(NUMBERED_MESSAGES, device)["exchange"]((1,), (1,), (a, b, sent, got)).wait()
        return got.read()


@pytest.mark.slow
@each_driver
def test_receives_outlast_a_16_bit_counter(machine, config):
    """The suite reaches that wrap only by seeding the indices, which a card does not allow."""
    _, process = machine(trace=False)
    assert numpy.array_equal(process.call(exchange_numbers, config, 70_000), numpy.arange(70_000))
