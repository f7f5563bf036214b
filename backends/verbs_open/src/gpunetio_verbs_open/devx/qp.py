"""An RC QP that the firmware makes on our rings, and its moves between states."""

import contextlib

from gpunetio import QueueError, Unavailable
from gpunetio_verbs_open.devx import commands
from gpunetio_verbs_open.devx.objects import Firmware, record_fields
from gpunetio_verbs_open.devx.uars import Uar
from gpunetio_verbs_open.verbs import terms, wire
from gpunetio_verbs_open.verbs.fabric import Fabric
from gpunetio_verbs_open.wqe.rings import Rings

MELLANOX = 0x15B3
MIGRATED, ERROR_STATE = 3, 6
LOG_LONGEST_MESSAGE = 30
RIGHTS = {"rre": 1, "rwe": 1, "rae": 1, "atomic_mode": 1}  # atomics are of 8 bytes, as InfiniBand has them
ECE_VERSION_1 = 1 << 28  # with no option: it asks the firmware for its offer
ONLY_REAL_TIME_STAMPS, DEFAULT_STAMPS = 1, 1  # a qp_ts_format and a ts_format, in which 0 is free-running
SETS_RIGHTS = 0b1110  # in opt_param_mask


class DevxQp:
    def __init__(
        self, firmware: Firmware, fabric: Fabric, rings: Rings, uar: Uar, report: int, undo: contextlib.ExitStack
    ) -> None:
        self._firmware, self._fabric = firmware, fabric
        parts = dict.fromkeys(("wqes", "send_cqes", "receive_cqes", rings.records_within))
        umems = {part: firmware.pin(rings, part, undo) for part in parts}

        def record(part: str) -> tuple[int, int]:
            return umems[rings.records_within], rings.offset_of(part)

        send_cq, receive_cq = (
            firmware.create_cq(umems[f"{way}_cqes"], rings.depth, record(f"{way}_cq"), uar, undo)
            for way in ("send", "receive")
        )
        log_depth = rings.depth.bit_length() - 1
        values = {"pd": firmware.pd, "uar_page": uar.id, "cqn_snd": send_cq, "cqn_rcv": receive_cq}
        values |= {"log_sq_size": log_depth, "log_rq_size": log_depth, "wq_umem_id": umems["wqes"], "wq_umem_valid": 1}
        values |= {"ece": ECE_VERSION_1 * firmware.has_ece}
        values |= {"ts_format": DEFAULT_STAMPS * (firmware.qp_stamps == ONLY_REAL_TIME_STAMPS)}
        self._object = firmware.create(commands.CREATE_QP, undo, **values, **record_fields(*record("record")))
        self.number = self._object.answer["qpn"]
        self.ece = wire.Ece(vendor=MELLANOX, options=self._object.answer["ece"]) if firmware.has_ece else None
        firmware.nic.events.watch_devx(self._object.native, report, undo)
        joining = {"vhca_port_num": fabric.port.number, "pkey_index": fabric.pkey_index, "pm_state": MIGRATED}
        self._object.modify(commands.RST2INIT_QP, qpn=self.number, **joining, **RIGHTS)

    def connect(self, peer: wire.Address, psn: int) -> None:
        port, agreed = self._fabric.port, terms.agree(self._fabric, self.ece, peer)
        both = {"qpn": self.number, "ece": agreed.ece.options if agreed.ece else 0}
        receiving = {
            "mtu": (agreed.mtu >> 8).bit_length(),
            "log_msg_max": LOG_LONGEST_MESSAGE,
            "remote_qpn": peer.number,
            "next_rcv_psn": peer.psn,
            "log_rra_max": _log2(agreed.reads_served),
            "min_rnr_nak": agreed.rnr_pause,
            "opt_param_mask": SETS_RIGHTS,
        }
        sending = {
            "next_send_psn": psn,
            "ack_timeout": agreed.ack_timeout,
            "retry_count": agreed.retries,
            "rnr_retry": agreed.rnr_retries,
            "log_sra_max": _log2(agreed.reads_issued),
        }
        try:
            self._object.modify(commands.INIT2RTR_QP, **both, **receiving, **RIGHTS, **self._path(agreed))
            self._object.modify(commands.RTR2RTS_QP, **both, **sending)
        except OSError as error:
            cause = f"{error.strerror}. Check gid_index, and that it answers a ping from this port's interface"
        except Unavailable as error:
            cause = f"{str(error).partition('. ')[0]}. Check gid_index, or set queues = 'verbs'"
        else:
            return
        where = peer.gid.ipv4_mapped or peer.gid
        raise QueueError(f"{port.name} could not connect to {where}: {cause}, then reset() and connect again.")

    def may_have_failed(self) -> bool:
        try:
            return self._object.query(commands.QUERY_QP, qpn=self.number)["state"] == ERROR_STATE
        except Unavailable:
            return True

    def _path(self, agreed: terms.Terms) -> dict[str, int]:
        fabric, path = self._fabric, agreed.path
        fields = {"vhca_port_num": fabric.port.number, "pkey_index": fabric.pkey_index}
        if route := path.get("grh"):
            fields["rgid_rip"] = int.from_bytes(bytes(route["dgid"]["raw"]), "big")
            fields |= {"src_addr_index": route["sgid_index"], "hop_limit": route["hop_limit"]}
            fields |= {"tclass": route["traffic_class"], "flow_label": route.get("flow_label", 0)}
        if not fabric.port.is_ethernet:
            return fields | {"rlid": path["dlid"], "sl": path["sl"], "grh": bool(route)}
        mac = self._firmware.mac_on(path)
        fields |= {"rmac_47_32": mac >> 32, "rmac_31_0": mac % 2**32, "eth_prio": path["sl"] % 8}
        if agreed.source_port:
            fields |= {"udp_sport": agreed.source_port, "dscp": fabric.traffic_class >> 2}
        return fields


def _log2(count: int) -> int:
    return max(count, 1).bit_length() - 1
