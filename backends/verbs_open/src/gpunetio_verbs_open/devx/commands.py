"""The firmware's commands, with the names and places that their fields have in Linux's mlx5_ifc.h."""

from dataclasses import dataclass, field

Layout = dict[str, tuple[int, int]]
"""Each field's offset and width in bits, from the most significant bit of the first byte."""


def within(offset: int, layout: Layout) -> Layout:
    return {name: (offset + own, width) for name, (own, width) in layout.items()}


@dataclass(frozen=True)
class Command:
    name: str
    opcode: int
    nbytes: int
    fields: Layout
    answer_fields: Layout = field(default_factory=dict)
    answer_nbytes: int = 16

    def encode(self, **values: int) -> bytes:
        bits = self.opcode << 8 * self.nbytes - 16
        for name, value in values.items():
            offset, width = self.fields[name]
            if not 0 <= value < 1 << width:
                raise ValueError(f"{self.name} has {width} bits for {name}, and {value} does not fit them.")
            bits |= value << 8 * self.nbytes - offset - width
        return bits.to_bytes(self.nbytes, "big")

    def decode(self, answer: bytes) -> dict[str, int]:
        bits, fields = int.from_bytes(answer, "big"), OUTCOME | self.answer_fields
        return {name: (bits >> 8 * len(answer) - at - width) % (1 << width) for name, (at, width) in fields.items()}


OUTCOME = {"status": (0x0, 8), "syndrome": (0x20, 32)}

ADDRESS_PATH = {
    "pkey_index": (0x10, 16),
    "grh": (0x28, 1),
    "rlid": (0x30, 16),
    "ack_timeout": (0x40, 5),
    "src_addr_index": (0x48, 8),
    "hop_limit": (0x58, 8),
    "tclass": (0x64, 8),
    "flow_label": (0x6C, 20),
    "rgid_rip": (0x80, 128),
    "dscp": (0x10A, 6),
    "udp_sport": (0x110, 16),
    "eth_prio": (0x121, 3),
    "sl": (0x124, 4),
    "vhca_port_num": (0x128, 8),
    "rmac_47_32": (0x130, 16),
    "rmac_31_0": (0x140, 32),
}

QP_CONTEXT = {
    "state": (0x0, 4),
    "st": (0x8, 8),
    "pm_state": (0x13, 2),
    "pd": (0x28, 24),
    "mtu": (0x40, 3),
    "log_msg_max": (0x43, 5),
    "log_rq_size": (0x49, 4),
    "log_rq_stride": (0x4D, 3),
    "log_sq_size": (0x51, 4),
    "ts_format": (0x58, 2),
    "uar_page": (0x68, 24),
    "remote_qpn": (0xA8, 24),
    **within(0xC0, ADDRESS_PATH),
    "log_sra_max": (0x388, 3),
    "retry_count": (0x38D, 3),
    "rnr_retry": (0x390, 3),
    "next_send_psn": (0x3C8, 24),
    "cqn_snd": (0x3E8, 24),
    "log_rra_max": (0x488, 3),
    "atomic_mode": (0x48C, 4),
    "rre": (0x490, 1),
    "rwe": (0x491, 1),
    "rae": (0x492, 1),
    "min_rnr_nak": (0x4A3, 5),
    "next_rcv_psn": (0x4A8, 24),
    "cqn_rcv": (0x4E8, 24),
    "dbr_addr": (0x500, 64),
    "dbr_umem_valid": (0x683, 1),
    "dbr_umem_id": (0x720, 32),
}

CQ_CONTEXT = {
    "dbr_umem_valid": (0x6, 1),
    "oi": (0xE, 1),
    "dbr_umem_id": (0x20, 32),
    "log_cq_size": (0x63, 5),
    "uar_page": (0x68, 24),
    "c_eqn": (0xA0, 32),
    "dbr_addr": (0x1C0, 64),
}

_QPN, _ECE = {"qpn": (0x48, 24)}, {"ece": (0x60, 32)}
_QP = within(0xC0, QP_CONTEXT)
_MOVE = _QPN | _QP | {"opt_param_mask": (0x80, 32), "ece": (0xA0, 32)}
_CQ = within(0x80, CQ_CONTEXT) | {"cq_umem_id": (0x2C0, 32), "cq_umem_valid": (0x2E0, 1)}
_RING = {"wq_umem_id": (0x840, 32), "wq_umem_valid": (0x860, 1)}


def _capabilities(fields: Layout) -> Command:
    return Command("QUERY_HCA_CAP", 0x100, 16, {"op_mod": (0x30, 16)}, within(0x80, fields), 16 + 4096)


GENERAL, ROCE = 0 << 1 | 1, 4 << 1 | 1  # an op_mod: the type of capabilities, and that the current ones are wanted
QUERY_GENERAL_CAPS = _capabilities({"ece_support": (0xA3, 1), "roce": (0x21D, 1)})
QUERY_ROCE_CAPS = _capabilities({"qp_ts_format": (0x1E, 2)})

CREATE_CQ = Command("CREATE_CQ", 0x400, 272, _CQ, {"cqn": (0x48, 24)})
CREATE_QP = Command("CREATE_QP", 0x500, 272, _QP | _RING | {"ece": (0xA0, 32)}, _QPN | _ECE)
RST2INIT_QP = Command("RST2INIT_QP", 0x502, 272, _MOVE)
INIT2RTR_QP = Command("INIT2RTR_QP", 0x503, 272, _MOVE)
RTR2RTS_QP = Command("RTR2RTS_QP", 0x504, 272, _MOVE)
QUERY_QP = Command("QUERY_QP", 0x50B, 16, _QPN, {"state": _QP["state"]}, 272)
