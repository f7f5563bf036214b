"""Our firmware commands against mlx5_ifc.h, and against those that NVIDIA's open GPUNetIO sends to the same double."""

import json

import pytest

from gpunetio_verbs_open.devx import commands

from .cards import gpu
from .double import Port, ifc, nvidia, roce

OURS = [command for command in vars(commands).values() if isinstance(command, commands.Command)]
WIDER = {"c_eqn": (0x80 + 0xA0, 32)}  # Linux's c_eqn_or_apu_element, whose last byte is all that NVIDIA's header names

# Each difference: the links that have it, the command, the field, our value, NVIDIA's, and why.
BOTH, ROCE = ("infiniband", "roce"), ("roce",)
DIFFERENCES = [
    (BOTH, "CREATE_CQ", "dbr_addr", "set", 0, "our records share a umem, and each of theirs starts its own"),
    (BOTH, "CREATE_QP", "dbr_addr", "set", 0, "the same"),
    (BOTH, "CREATE_QP", "rq_type", 0, 3, "we have a receive queue; they make one only with GDRCopy"),
    (BOTH, "CREATE_QP", "log_rq_size", 7, 0, "the same"),
    (BOTH, "CREATE_QP", "cqn_rcv", "set", 0, "the same"),
    (BOTH, "RST2INIT_QP", "rae", 1, 0, "we grant every right at once, as Linux does; they add atomics in INIT2RTR"),
    (BOTH, "RST2INIT_QP", "atomic_mode", 1, 0, "the same"),
    (BOTH, "INIT2RTR_QP", "opt_param_mask", 0b1110, 0b0100, "we grant all three rights again, and they only atomics"),
    (BOTH, "INIT2RTR_QP", "rre", 1, 0, "the same"),
    (BOTH, "INIT2RTR_QP", "vhca_port_num", 1, 0, "a path names its port, as in Linux; RST2INIT has set it for both"),
    (ROCE, "INIT2RTR_QP", "flow_label", "set", 0, "each of our QPs has a label that matches its UDP source port"),
    (BOTH, "RTR2RTS_QP", "rwe", 0, 1, "theirs has no bit in opt_param_mask, so it changes nothing"),
]


@pytest.mark.parametrize("command", OURS, ids=lambda command: command.name)
def test_every_field_is_where_mlx5_ifc_has_it(command):
    name = command.name.lower()
    assert command.opcode == ifc.OPCODES[name]
    assert (command.nbytes, command.answer_nbytes) == (ifc.size(f"{name}_in"), ifc.size(f"{name}_out"))
    assert command.fields.items() <= (ifc.leaves(f"{name}_in") | WIDER).items()
    answer = ifc.leaves(f"{name}_out")
    if name == "query_hca_cap":
        kind = "roce_cap" if command is commands.QUERY_ROCE_CAPS else "cmd_hca_cap"
        answer |= commands.within(answer["capability"][0], ifc.leaves(kind))
    assert (commands.OUTCOME | command.answer_fields).items() <= answer.items()


def connect(dev):
    near, far = dev.queue(nvidia.WQES), dev.queue(nvidia.WQES)
    near.connect(far.address)
    far.connect(near.address)


@pytest.mark.parametrize("link", BOTH)
def test_our_commands_differ_from_nvidias_only_as_listed(lab, link):
    lab.machine({"mlx5_0": [roce(nvidia.ADDRESS) if link == "roce" else Port()]}, having=[gpu])
    lab.open(connect, driver="mlx5", queues="devx", rings="gpu", ack_timeout=20)
    ours, theirs = nvidia.last_commands(lab.double.log()), json.loads(nvidia.RECORDED.read_text())[link]
    found = {
        (command, field, ours[command].get(field, 0), theirs[command].get(field, 0))
        for command in theirs
        for field in ours[command] | theirs[command]
        if ours[command].get(field) != theirs[command].get(field)
    }
    assert found == {tuple(difference) for links, *difference, _ in DIFFERENCES if link in links}


@pytest.mark.parametrize(
    ("knobs", "ece", "ts_format"),
    [({}, 0, 0), ({"ece": 0x10000003, "real_time": True}, 0x10000000, 0), ({"free_running": False}, 0, 1)],
    ids=str,
)
def test_a_qp_asks_for_ece_and_for_other_stamps_only_where_linux_would(lab, knobs, ece, ts_format):
    lab.machine({"mlx5_0": [roce(nvidia.ADDRESS)]}, **knobs)
    lab.open(connect, driver="mlx5", queues="devx")
    sent = nvidia.last_commands(lab.double.log())["CREATE_QP"]
    assert (sent.get("ece", 0), sent.get("ts_format", 0)) == (ece, ts_format)
