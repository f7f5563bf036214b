"""Kernels and the soft driver against the bytes of libmlx5."""

import random
import re
import tomllib
from pathlib import Path

import pytest

import gpunetio
from gpunetio_verbs_open._native import lib
from gpunetio_verbs_open.soft.nic import Nic
from gpunetio_verbs_open.wqe import syndromes

from .ends import VERBS, connect, edited, field, open_soft
from .processes import eventually

HERE = Path(__file__).parent
VECTORS = tomllib.loads((HERE / "libmlx5.toml").read_text())
LOCAL, REMOTE = VECTORS["local"], VECTORS["remote"]
DEPTH = 64
PENDING, DONE, FAILED = range(3)
STATUSES = {
    "LOC_LEN_ERR": "local length",
    "LOC_QP_OP_ERR": "local operation",
    "LOC_PROT_ERR": "local protection",
    "WR_FLUSH_ERR": "flushed",
    "MW_BIND_ERR": "window bind",
    "BAD_RESP_ERR": "bad response",
    "LOC_ACCESS_ERR": "local access",
    "REM_INV_REQ_ERR": "remote invalid request",
    "REM_ACCESS_ERR": "remote access",
    "REM_OP_ERR": "remote operation",
    "RETRY_EXC_ERR": "retries exceeded",
    "RNR_RETRY_EXC_ERR": "rnr retries exceeded",
    "REM_ABORT_ERR": "remote abort",
    "GENERAL_ERR": "general",
}


def vectors(table):
    return pytest.mark.parametrize("vector", VECTORS[table].values(), ids=VECTORS[table].keys())


def ring_part(queue, part, index=0, size=64):
    rings = queue._driver._rings
    return rings.memory.read(rings.address(part) - rings.memory.address + index % queue.depth * size, size).tobytes()


def assert_entry(entry, segments):
    assert re.match("".join(segments), entry.hex()), f"{entry.hex(' ', 16)} is not {' '.join(segments)}"


@pytest.fixture(scope="module")
def device():
    with open_soft() as device:
        yield device


@pytest.fixture(scope="module")
def module(device):
    defines = {"LOCAL_ADDRESS": f"{LOCAL['address']}ull", "LOCAL_KEY": LOCAL["key"]}
    return gpunetio.compile(HERE / "mlx5.cu", device, defines=defines)


@pytest.fixture
def post(device, module, monkeypatch):
    """Posts on a queue that rings a register, as on a card, so the soft driver executes nothing."""
    register, buffer, signals = device.alloc(8, memory="host"), device.alloc(1 << 22), device.signals(1)
    monkeypatch.setattr(Nic, "next_queue_number", lambda _: VECTORS["number"])
    queues = []

    def post(verb, bytes, index, threads=1, queue=None):
        if not queue:
            queues.append(queue := device.queue(DEPTH, first_index=index))
            doorbell = {"doorbell": register._memory.address, "doorbell_kind": lib.GPUNETIO_MLX5_DOORBELL_REGISTER}
            queue._driver._constants |= doorbell
            queue.connect(queue.address)
        theirs, tell = (device.attach(edited(memory.descriptor, **REMOTE)) for memory in (buffer, signals))
        number = -1 if verb == "recv" else VERBS.index(verb)
        module.post_only((1,), (threads,), (queue, buffer, theirs, tell, number, bytes)).wait()
        record = ring_part(queue, "record", size=8)
        rung = {"record": (record[:4] if verb == "recv" else record[4:]).hex(), "register": register.read().data.hex()}
        return queue, rung

    yield post
    for queue in queues:
        queue.close()


def doorbell(end):
    """libmlx5 stores the last WQE's start. NVIDIA's kernels, and ours, store only the end and the QP's number."""
    return f"00{end & 0xFFFF:04x}00{VECTORS['number']:06x}00"


def unsignalled(control):
    return control[:22] + "00" + control[24:]


@vectors("send")
def test_a_post_writes_libmlx5_s_entry_and_record_and_rings(post, vector):
    queue, rung = post(**vector["post"])
    assert_entry(ring_part(queue, "send_wqes", vector["post"]["index"]), vector["entry"])
    assert rung == {"record": vector["rung"]["record"], "register": doorbell(vector["post"]["index"] + 1)}


@vectors("receive")
def test_a_receive_writes_libmlx5_s_entry_and_record_and_no_register(post, vector):
    queue, rung = post("recv", vector["bytes"], vector["index"])
    assert ring_part(queue, "receive_wqes", vector["index"], 16).hex() == vector["entry"]
    assert rung == {"record": vector["record"], "register": "00" * 8}


def test_put_signal_is_a_write_and_an_add_under_one_doorbell(post):
    write, add = VECTORS["send"]["write_at_index_65535"], VECTORS["send"]["fetch_add"]
    queue, rung = post("put_signal", 64, 65535)
    control = "000000" + add["entry"][0][6:]
    assert_entry(ring_part(queue, "send_wqes", 65535), [unsignalled(write["entry"][0]), *write["entry"][1:]])
    assert_entry(ring_part(queue, "send_wqes", 65536), [control, add["entry"][1], f"{1:016x}" + ".." * 8, "00000008"])
    assert rung == {"record": "00000001", "register": doorbell(1)}


def lane_entry(index, lane):
    """The vector of a 64-byte write, moved to another index and to a lane's message."""
    control, remote, data = VECTORS["send"]["write_at_index_65535"]["entry"]
    remote_at, local_at = REMOTE["address"] + 64 * lane, LOCAL["address"] + 64 * lane
    return f"00{index & 0xFFFF:04x}{control[6:]}{remote_at:016x}{remote[16:]}{data[:16]}{local_at:016x}"


@pytest.mark.parametrize("first", [0, 65535 - 13, 2**32 - 2])
@pytest.mark.parametrize("threads", [32, 7, 64])
def test_each_lane_s_post_has_an_entry_of_its_own(post, threads, first):
    queue, rung = post("put", 64, first, threads)
    entries = [ring_part(queue, "send_wqes", first + i) for i in range(threads)]
    lanes = [(int.from_bytes(entry[16:24]) - REMOTE["address"]) // 64 for entry in entries]
    assert sorted(lanes) == list(range(threads))
    expected = [unsignalled(lane_entry(first + i, lane)) for i, lane in enumerate(lanes)]
    assert [unsignalled(entry[:48].hex()) for entry in entries] == expected
    assert entries[-1][11] == lib.GPUNETIO_MLX5_WANT_CQE
    assert rung == {"record": f"{(first + threads) & 0xFFFF:08x}", "register": doorbell(first + threads)}


@pytest.mark.parametrize(("verb", "nbytes", "each"), [("put", 64, False), ("send", 64, True), ("put", 65537, True)])
def test_a_warp_asks_for_one_cqe_unless_a_lane_could_hold_up_another(post, verb, nbytes, each):
    queue, _ = post(verb, nbytes, 0, 32)
    cqes = sum(bool(ring_part(queue, "send_wqes", index)[11]) for index in range(32))
    assert cqes == 32 if each else 0 < cqes < 16  # the cpu executor splits warps at random


class SparseNic:
    """Writes CQEs in sequence, for only the WQEs that ask or fail."""

    def __init__(self, queue, first):
        self.queue, self.wqes, self.cqes = queue, first, first

    def execute(self, syndrome=0):
        """Whether the next WQE got a CQE."""
        index, self.wqes = self.wqes, self.wqes + 1
        if not (syndrome or ring_part(self.queue, "send_wqes", index)[11]):
            return False
        kind = lib.GPUNETIO_MLX5_REQUESTER_ERROR if syndrome else lib.GPUNETIO_MLX5_REQUESTER
        tail = bytes([syndrome, 0, 0, 0, 0, *(index & 0xFFFF).to_bytes(2), 0, kind << 4 | self.cqes // DEPTH % 2])
        rings = self.queue._driver._rings
        rings.memory.write(tail, rings.address("send_cqes") - rings.memory.address + self.cqes % DEPTH * 64 + 55)
        self.cqes += 1
        return True


@pytest.mark.parametrize("first", [0, 2**16 - 300, 2**24 - 100, 2**32 - 300])
def test_tickets_are_done_just_when_a_cqe_covers_them_and_a_failure_has_its_cause(device, module, post, first):
    draws, (queue, _) = random.Random(first), post("put", 64, first)
    nic, posted, done = SparseNic(queue, first), first + 1, first
    count = device.alloc(1, "uint64")

    def count_done(start):
        module.count_done(1, 1, (queue, start, posted, count)).wait()
        return start + int(count.read()[0])

    for _ in range(200):
        if room := DEPTH - (posted - done):
            threads = min(room, draws.choice([1, 1, 3, 16, 32]))
            post("put", 64, None, threads, queue)
            posted += threads
        start = done
        for _ in range(draws.randint(0, posted - nic.wqes)):
            done = nic.wqes if nic.execute() else done
        assert count_done(start) == done

    while nic.wqes < posted:
        nic.execute()
    start, posted = count_done(done), posted + 32
    post("put", 64, None, 32, queue)
    for lane in range(32):
        nic.execute(0 if lane < 9 else lib.GPUNETIO_MLX5_REMOTE_ACCESS if lane == 9 else lib.GPUNETIO_MLX5_FLUSHED)
    with pytest.raises(gpunetio.QueueError, match="remote access"):
        count_done(start)
    assert count.read()[0] == 9


def read_completion(device, module, vector, receives, moved=0):
    """libmlx5 polled a shared ring, whose laps are not the queue's. At depth 2**16, any counter suits either owner."""
    slot, results = device.alloc(64, memory="host"), device.alloc(3, "uint64")
    slot.write(bytes.fromhex(vector.get("starts", "00" * 32) + vector["ends"]))
    index = (vector["poll"]["index"] & 0xFFFF | vector["poll"]["owner"] << 16) + moved
    module.read_completion((1,), (1,), (slot, index, 2**16, receives, results)).wait()
    return results.read().tolist()


@vectors("completion")
def test_kernels_read_a_completion_as_libmlx5_does(device, module, vector, request):
    read = vector["read"]
    state, length, code = read_completion(device, module, vector, "[resp_" in request.node.name)
    if not read:
        assert state == PENDING
    elif read["status"] != "SUCCESS":
        assert (state, code >> 8) == (FAILED, read["vendor"])
        assert syndromes.describe(code).startswith(STATUSES[read["status"]] + " error")
    elif "immediate" in read or "scattered" in read:  # our queues never ask for either
        assert (state, code) == (FAILED, lib.GPUNETIO_MLX5_UNEXPECTED_CQE)
    else:
        assert (state, length) == (DONE, read.get("bytes", length))


@pytest.mark.parametrize("moved", [2**16, 128], ids=["owner", "counter"])
def test_a_completion_of_another_lap_is_pending(device, module, moved):
    assert read_completion(device, module, VECTORS["completion"]["req_write"], False, moved)[0] == PENDING


def expected_tail(name, end, index):
    """A vector's last 8 bytes, with this queue's number, counter and owner bit."""
    tail = bytes.fromhex(VECTORS["completion"][name]["ends"])[24:]
    number, owner = field(end.queue.address, "number"), index // DEPTH % 2
    return tail[:1] + number.to_bytes(3) + (index & 0xFFFF).to_bytes(2) + bytes([0, tail[7] & 0xFE | owner])


@pytest.mark.parametrize("index", [0, 65535, 65536])
@pytest.mark.parametrize(
    ("verb", "name"),
    [("put", "req_write"), ("get", "req_read"), ("fetch_add", "req_fetch_add"), ("compare_swap", "req_cmp_swap")],
)
def test_the_soft_driver_completes_an_entry_as_the_vectors_do(near, verb, name, index):
    a, _ = connect(near(first_index=index), near())
    a.run(verb, 64, 1)
    completion = ring_part(a.queue, "send_cqes", index)
    assert completion[56:] == expected_tail(name, a, index)
    assert int.from_bytes(completion[44:48]) == VECTORS["completion"][name]["read"].get("bytes", 0)
    assert ring_part(a.queue, "send_cqes", index + 1).hex()[64:] == VECTORS["completion"]["fresh_slot_is_empty"]["ends"]


def test_the_soft_driver_completes_messages_and_errors_as_the_vectors_do(near):
    a, b = connect(near(), near(first_index=65535))
    b.start("receive", 64, 1)
    a.run("send", 48, 1)
    b.wait()
    received = ring_part(b.queue, "receive_cqes", 65535)
    assert (received[44:48], received[56:]) == ((48).to_bytes(4), expected_tail("resp_send", b, 65535))
    assert ring_part(a.queue, "send_cqes")[56:] == expected_tail("req_send", a, 0)

    b.start("receive", 8, 1)
    with pytest.raises(gpunetio.QueueError, match="remote invalid request"):
        a.run("send", 48, 1)
    assert ring_part(b.queue, "receive_cqes", 65536)[55:] == b"\x01" + expected_tail("resp_err_0x01", b, 65536)

    c, _ = connect(near(), near(access="none"))
    with pytest.raises(gpunetio.QueueError, match="remote access"):
        c.run("put_signal", 8, 1)
    assert eventually(lambda: ring_part(c.queue, "send_cqes", 1)[63] != 0xF0)
    assert ring_part(c.queue, "send_cqes")[55:] == b"\x13" + expected_tail("req_err_0x13", c, 0)
    assert ring_part(c.queue, "send_cqes", 1)[55:] == b"\x05\x12" + expected_tail("req_err_0x05", c, 1)[1:]
