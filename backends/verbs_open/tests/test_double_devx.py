"""The double's DEVX and doorbells, judged by a plain program that takes its layouts from mlx5_ifc.h."""

import ctypes
import errno
import os
import select
import struct
import time

import pytest

from .double import Double, Port, missing, roce
from .double.devx_client import (
    FETCH_ADD,
    PAGE,
    PATH,
    READ,
    SEND,
    WRITE,
    End,
    Memory,
    Nic,
    Refused,
    call,
    library,
    pair,
    peek,
    until,
)
from .processes import Process

SENT, RECEIVED, SEND_FAILED, RECEIVE_FAILED = 0, 2, 13, 14  # kinds of CQE
LOCAL_LENGTH, LOCAL_OPERATION, FLUSHED, REMOTE_ACCESS, RETRIES = 0x01, 0x02, 0x05, 0x13, 0x15
INTERNAL_ERROR, BAD_PARAMETER, BAD_RESOURCE, BAD_QP_STATE = 0x01, 0x03, 0x05, 0x10
ADDRESS = "10.0.0.1"


class Bench:
    """A process of its own, since it loads a mock of libcuda."""

    def __init__(self, folder):
        self.double = Double(folder, {})
        self.process = Process(environment=self.double.env)

    def __call__(self, function, *arguments, link="infiniband", **knobs):
        self.double.log_path.unlink(missing_ok=True)
        self.double.describe({"mlx5_0": [roce(ADDRESS) if link == "roce" else Port()]})
        result = self.process.call(
            with_nic, {f"DOUBLE_{name.upper()}": str(knobs[name]) for name in knobs}, function, arguments
        )
        assert not self.double.leaks()
        return result


def with_nic(variables, function, arguments):
    os.environ.update(variables)
    try:
        with Nic() as nic:
            return function(nic, *arguments)
    except Refused as refused:
        return errno.errorcode[refused.errno], refused.syndrome and refused.status
    finally:
        os.environ.update(dict.fromkeys(variables, ""))


@pytest.fixture(scope="module")
def shared_bench(tmp_path_factory):
    bench = Bench(tmp_path_factory.mktemp("devx"))
    yield bench
    bench.process.kill()


@pytest.fixture
def bench(request, missing_tool):
    if remedy := missing():
        missing_tool(remedy)
    return request.getfixturevalue("shared_bench")


def every_operation(nic, route, address):
    near, far = pair(nic, route, address)
    near.data.write(0, data := os.urandom(PAGE))
    near.post(WRITE, far, PAGE, flags=0)
    near.post(FETCH_ADD, far)
    near.post(READ, far, PAGE)
    near.settle()
    (word,) = struct.unpack_from("Q", data)
    assert far.data.read(0, PAGE) == near.data.read(0, PAGE) == struct.pack("Q", (word + 5) % 2**64) + data[8:]
    far.data.write(0, data := os.urandom(100))
    near.post_receive()
    far.post(SEND, near, 100)
    far.settle()
    assert near.data.read(0, 100) == data
    return near.cqes()


@pytest.mark.parametrize("link", ["infiniband", "roce"])
@pytest.mark.parametrize("route", ["host", "peer", "dma-buf"])
def test_data_moves_and_only_signalled_wqes_get_cqes_in_a_shared_cq(bench, route, link):
    cqes = bench(every_operation, route, ADDRESS if link == "roce" else None, link=link)
    assert cqes == [(SENT, 1, 0), (SENT, 2, 0), (RECEIVED, 0, 0)]
    assert {(line["gpu"], line["dmabuf"]) for line in bench.double.log("reg_umem")} == {
        (route != "host", route == "dma-buf")
    }


def post_thrice(nic, opcode, nbytes, changes, address=None):
    near, far = pair(nic, "dma-buf", address, **changes)
    far.data.write(0, b"far away")
    for _ in range(3):
        near.post(opcode, far, nbytes)
    return near.settle(), near.data.read(0, 8), near.rings.read(near.CQES, 8)


def test_a_collapsed_cq_has_only_its_first_entry_written(bench):
    assert bench(post_thrice, WRITE, 8, {"create_cq": {"cq_context.cc": 1}})[0] == [(SENT, 2, 0)]


@pytest.mark.parametrize(("oi", "counters"), [(0, [0, 1]), (1, [2, 1])])
def test_a_cq_overruns_unless_told_not_to_mind(bench, oi, counters):
    cqes, *_ = bench(post_thrice, WRITE, 8, {"create_cq": {"cq_context.log_cq_size": 1, "cq_context.oi": oi}})
    assert [counter for _, counter, _ in cqes] == counters
    assert len(bench.double.log("queue_error")) == 1 - oi


def test_a_qp_that_scatters_leaves_a_small_read_in_its_cqe(bench):
    assert bench(post_thrice, READ, 8, {"create_qp": {"qpc.cs_req": 0x11}})[1:] == (bytes(8), b"far away")


@pytest.mark.parametrize(
    ("changes", "syndrome"),
    [
        ({"init2rtr_qp": {PATH + "rmac_31_0": 1}}, RETRIES),
        ({"init2rtr_qp": {PATH + "src_addr_index": 2}}, RETRIES),
        ({"rtr2rts_qp": {"qpc.next_send_psn": 78}}, RETRIES),
        ({"init2rtr_qp": {"qpc.log_msg_max": 2}}, LOCAL_LENGTH),
    ],
    ids=str,
)
def test_a_wrong_connection_fails_the_first_wqe(bench, changes, syndrome):
    cqes, *_ = bench(post_thrice, WRITE, 8, changes, ADDRESS, link="roce")
    assert cqes == [(SEND_FAILED, 0, syndrome), (SEND_FAILED, 1, FLUSHED), (SEND_FAILED, 2, FLUSHED)]


def connect(nic, changes, route="dma-buf", address=None):
    pair(nic, route, address, **changes)


@pytest.mark.parametrize(
    ("command", "field", "value", "status"),
    [
        ("create_cq", "cq_context.c_eqn", 99, BAD_RESOURCE),
        ("create_cq", "cq_context.uar_page", 99, BAD_RESOURCE),
        ("create_cq", "cq_context.log_cq_size", 8, BAD_PARAMETER),
        ("create_cq", "cq_umem_offset", 64, BAD_PARAMETER),
        ("create_cq", "cq_umem_id", 0, BAD_RESOURCE),
        ("create_qp", "qpc.pd", 0, BAD_RESOURCE),
        ("create_qp", "qpc.cqn_rcv", 0, BAD_RESOURCE),
        ("create_qp", "qpc.dbr_addr", 4, BAD_PARAMETER),
        ("create_qp", "qpc.dbr_addr", 3 * PAGE, BAD_PARAMETER),
        ("create_qp", "wq_umem_offset", 3 * PAGE, BAD_PARAMETER),
        ("create_qp", "qpc.send_dbr_mode", 3, BAD_PARAMETER),
        ("rst2init_qp", PATH + "vhca_port_num", 2, BAD_PARAMETER),
        ("init2rtr_qp", "qpc.mtu", 0, BAD_PARAMETER),
        ("init2rtr_qp", "qpc.log_rra_max", 5, BAD_PARAMETER),
        ("init2rtr_qp", "opt_param_mask", 1 << 6, BAD_PARAMETER),
        ("init2rtr_qp", PATH + "udp_sport", 0, BAD_PARAMETER),
        ("init2rtr_qp", "ece", 1, BAD_PARAMETER),
    ],
)
def test_the_firmware_refuses_a_bad_field(bench, command, field, value, status):
    assert bench(connect, {command: {field: value}}, "dma-buf", ADDRESS, link="roce") == ("EREMOTEIO", status)
    assert [line["command"] for line in bench.double.log() if "status" in line] == [command.upper()]


def test_linux_refuses_a_command_that_names_another_qp(bench):
    assert bench(connect, {"init2rtr_qp": {"qpn": 5}}) == ("EINVAL", 0)


def skip_a_state(nic):
    End(nic).move("rtr2rts_qp")


def free_too_early(nic, function, part):
    call(function, getattr(End(nic), part))


def register(nic, access):
    nic.umem(Memory(PAGE), access)


def test_states_lifetimes_and_rights_are_checked(bench):
    assert bench(skip_a_state) == ("EREMOTEIO", BAD_QP_STATE)
    assert bench(free_too_early, "mlx5dv_devx_umem_dereg", "umem") == ("EBUSY", 0)
    assert bench(free_too_early, "mlx5dv_devx_obj_destroy", "cq") == ("EBUSY", 0)
    assert bench(register, 15) == ("EINVAL", 0)


@pytest.mark.parametrize(
    ("route", "knobs", "outcome"),
    [
        ("dma-buf", {"dmabuf_umem": 0}, ("EPROTONOSUPPORT", 0)),
        ("peer", {"peer_memory": 0}, ("EFAULT", 0)),
        ("host", {"devx": 0}, ("ENOTSUP", 0)),
        ("host", {"fail": "INIT2RTR_QP:2"}, ("EREMOTEIO", INTERNAL_ERROR)),
        ("host", {"fail": "reg_umem:2"}, ("EIO", 0)),
        ("host", {"atomics": 0}, ("EREMOTEIO", BAD_PARAMETER)),
    ],
    ids=str,
)
def test_knobs_make_commands_fail(bench, route, knobs, outcome):
    assert bench(connect, {}, route, **knobs) == outcome


def fail_and_recover(nic):
    near, far = pair(nic, "dma-buf")
    channel = call("mlx5dv_devx_create_event_channel", nic.context, 0, makes=True)
    nic.callback(library("mlx5").mlx5dv_devx_destroy_event_channel, ctypes.c_void_p(channel))
    for cookie, end in enumerate((near, far)):
        call("mlx5dv_devx_subscribe_devx_event", channel, end.qp, 6, struct.pack("3H", 0x05, 0x10, 0x11), cookie)
    far.post_receive()
    near.post(WRITE, far, key=1, flags=0)
    failed = near.settle(), until(far.cqes), [end.query()["qpc.state"] for end in (near, far)]
    (fd,) = peek(channel, "i")
    event = os.read(fd, 100)
    assert not select.select([fd], [], [], 0)[0]
    assert (len(event), event[:8], event[9], event[64:68]) == (72, struct.pack("Q", 1), 0x11, far.number.to_bytes(4))
    for end, peer in (near, far), (far, near):
        end.move("qp_2rst")
        end.posted = 0
        end.connect(peer)
    near.post(WRITE, far)
    return *failed, near.settle()[1:]


def test_an_error_raises_the_responders_event_and_a_reset_recovers(bench):
    failed = [(SEND_FAILED, 0, REMOTE_ACCESS)], [(RECEIVE_FAILED, 0, FLUSHED)], [6, 6]
    assert bench(fail_and_recover) == (*failed, [(SENT, 0, 0)])


def capabilities(nic):
    return [nic.capabilities(*kind) for kind in [(0, "cmd_hca_cap"), (3, "atomic_caps"), (4, "roce_cap")]]


def test_the_capabilities_are_where_mlx5_ifc_has_them(bench):
    general, atomic, ethernet = bench(capabilities, link="roce", ece=1)
    ones = "hca_cap_2 ece_support relaxed_ordering_write port_type num_ports cqe_version sctr_data_cqe roce atomic"
    expected = dict.fromkeys([*ones.split(), "cq_oi", "rc", "bf"], 1) | {
        "log_max_qp_sz": 15,
        "log_max_qp": 17,
        "log_max_cq_sz": 22,
        "log_max_cq": 23,
        "log_max_ra_req_qp": 4,
        "log_max_ra_res_qp": 4,
        "log_max_msg": 30,
        "log_pg_sz": 12,
        "log_bf_reg_size": 9,
        "max_wqe_sz_sq": 1024,
        "max_wqe_sz_rq": 512,
        "device_frequency_khz": 156_250,
    }
    assert general.items() >= expected.items()
    assert (atomic["atomic_req_8B_endianness_mode"], atomic["atomic_operations"]) == (1, 3)
    assert (ethernet["r_roce_min_src_udp_port"], ethernet["r_roce_max_src_udp_port"]) == (0xC000, 0xFFFF)


def offer_ece(nic):
    end = End(nic, create_qp={"ece": 0x10000000}, init2rtr_qp={"ece": 0x10000006})
    assert "ece" not in End(nic).created
    return end.created["ece"], end.connect(end)["ece"]


def test_a_qp_offers_the_cards_ece_options_and_accepts_only_those(bench):
    assert bench(offer_ece, ece=0x10000003) == (0x10000003, 0x10000002)


def ring_two(nic, steps):
    """How many of two WQEs have completed after each step, on a page of their own."""
    near, far = End(nic, "dma-buf", nic.uar(blueflame=True)), End(nic)
    near.connect(far), far.connect(near)
    heads = {"first": near.write_wqe(WRITE, far), "last": near.write_wqe(WRITE, far)}
    counts = []
    for step in steps:
        near.record() if step == "record" else near.ring(heads.get(step, step))
        counts.append(len(near.settle()))
    return counts


@pytest.mark.parametrize(
    ("steps", "counts", "strays"),
    [
        (["record", "last"], [0, 2], 0),  # as libmlx5 rings
        ([2, "record", 2], [0, 0, 2], 0),  # as NVIDIA's device code does
        (["record", "first", "last"], [0, 1, 2], 0),
        (["record", 2, 1], [0, 2, 2], 0),
        (["record", 0, 1], [0, 0, 1], 0),
        (["record", 3], [0, 0], 1),
    ],
    ids=str,
)
def test_a_wqe_starts_when_both_the_doorbell_and_the_record_have_passed_it(bench, steps, counts, strays):
    assert bench(ring_two, steps) == counts
    assert len(bench.double.log("stray_doorbell")) == strays


def hide_doorbells(nic, count):
    """Only the last QP's store is ever in the register. Then nothing happens, and nothing should be read."""
    ends = [End(nic, "dma-buf") for _ in range(count)]
    for end in ends:
        end.connect(end)
    for end in ends[-3:]:
        doorbell = end.write_wqe(WRITE, end)
        end.record()
    ends[-1].ring(doorbell)
    assert until(lambda: all(end.cqes() for end in ends[-3:]))
    ends[0].query()
    copies = library("cuda").mock_copies()
    time.sleep(0.05)
    return [len(end.cqes()) for end in ends], library("cuda").mock_copies() - copies


@pytest.mark.parametrize("count", [8, pytest.param(640, marks=pytest.mark.thorough)])
def test_hidden_doorbells_count_and_idle_qps_are_not_polled(bench, count):
    assert bench(hide_doorbells, count) == ([0] * (count - 3) + [1] * 3, 0)


def register_directly(nic, offset):
    memory, path = Memory(2 * PAGE, "dma-buf"), ctypes.create_string_buffer(64)
    call("mlx5dv_get_data_direct_sysfs_path", nic.context, path, len(path))
    with memory.exported() as fd:
        nic.make("mlx5dv_reg_dmabuf_mr", "ibv_dereg_mr", nic.pd, offset, PAGE, memory.address + offset, fd, 1, 1)
    return path.value


def test_data_direct_needs_its_knob_and_a_whole_page(bench):
    assert bench(register_directly, 0) == ("ENODEV", 0)
    assert bench(register_directly, 8, data_direct="/devices/x") == ("ENOTSUP", 0)
    assert bench(register_directly, PAGE, data_direct="/devices/x") == b"/devices/x"
    assert [line["data_direct"] for line in bench.double.log("reg_dmabuf_mr")] == [1]


def look_through_dlsym(nic):
    call("cuMemHostRegister_v2", nic.register, 8, IO_MEMORY := 4)
    elsewhere = library("cuda").cuMemHostRegister_v2(ctypes.c_void_p(Memory(PAGE).address), 8, IO_MEMORY)
    return bool(elsewhere), library("cuda").mock_finds_itself()


def test_only_a_uar_passes_for_io_memory_and_dlsym_still_knows_its_caller(bench):
    assert bench(look_through_dlsym) == (True, True)


def ring_the_neighbour(nic):
    near, far = pair(nic)
    near.write_wqe(WRITE, far)
    near.record()
    far.ring(1)
    return far.number, far.settle()


def test_a_doorbell_that_names_another_qp_of_its_page_is_reported(bench):
    named, cqes = bench(ring_the_neighbour)
    assert ([line["qpn"] for line in bench.double.log("stray_doorbell")], cqes) == ([named], [])


def add_with_no_mode(nic):
    near, far = (End(nic, rst2init_qp={"qpc.atomic_mode": 0}) for _ in range(2))
    near.connect(far), far.connect(near)
    near.post(FETCH_ADD, far)
    return near.settle()


@pytest.mark.parametrize(("atomics", "syndrome"), [(0, LOCAL_OPERATION), (1, REMOTE_ACCESS)])
def test_an_atomic_needs_a_card_that_has_them_and_a_qp_with_their_mode(bench, atomics, syndrome):
    assert bench(add_with_no_mode, atomics=atomics) == [(SEND_FAILED, 0, syndrome)]


def ring_with_no_record(nic):
    near, far = pair(nic, create_qp={"qpc.send_dbr_mode": 1})
    near.register = near.register // PAGE * PAGE + ctypes.CDLL(None).double_own_register(near.number)
    near.write_wqe(WRITE, far)
    near.ring(1)
    return near.settle()


def test_a_qp_with_no_send_record_goes_by_its_doorbell(bench):
    assert bench(ring_with_no_record) == [(SENT, 0, 0)]


def post_a_batch(nic):
    """Twelve WQEs that wrap round the ring, on a page of their own."""
    near, far = End(nic, "dma-buf", nic.uar(blueflame=True)), End(nic, "dma-buf")
    near.connect(far), far.connect(near)
    for _ in range(2):
        copies, waits = library("cuda").mock_copies(), library("cuda").mock_waits()
        near.data.write(0, data := os.urandom(PAGE))
        for _ in range(11):
            near.write_wqe(WRITE, far, PAGE, flags=0)
        near.post(WRITE, far, PAGE)
        cqes = near.settle()
        assert far.data.read(0, PAGE) == data
    return cqes, library("cuda").mock_copies() - copies, library("cuda").mock_waits() - waits


def test_a_batch_waits_for_the_gpu_once_each_for_its_record_wqes_sources_and_writes(bench):
    record, wqes, payloads, cqe = 1, 2, 2 * 12, 1
    assert bench(post_a_batch) == ([(SENT, 11, 0), (SENT, 23, 0)], record + wqes + payloads + cqe, 4)
