"""A QP's moves between states, through the SDK."""

import contextlib
from typing import Any

from gpunetio import QueueError
from gpunetio_doca_sdk.context import SdkContext
from gpunetio_doca_sdk.sdk.calls import SdkError
from gpunetio_doca_sdk.sdk.declarations import MASK_BITS, STANDARD_ATOMICS, AddressType, State
from gpunetio_verbs_open.mlx5 import terms, wire


class SdkQp:
    ece: wire.Ece | None = None

    def __init__(self, device: SdkContext, native: Any, report: int, undo: contextlib.ExitStack) -> None:
        self._device, self._sdk, self._native = device, device.sdk, native
        self.number: int = self._sdk.functions["doca_verbs_qp_get_qpn"](native)
        device.events.watch(native, report)  # the SDK's QPs raise no events of their own, but the NIC's reach them
        undo.callback(device.events.forget, native)
        rights = {"allow_remote_write": 1, "allow_remote_read": 1, "atomic_mode": STANDARD_ATOMICS}
        self._move(State.INIT, rights | {"pkey_index": device.fabric.pkey_index, "port_num": device.fabric.port.number})

    def connect(self, peer: wire.Address, psn: int) -> None:
        sdk, device, fabric = self._sdk, self._device, self._device.fabric
        agreed = terms.agree(fabric, self.ece, peer)
        receiving = {
            "path_mtu": (agreed.mtu >> 9).bit_length(),  # 256 bytes is 0, where verbs has 1
            "dest_qp_num": peer.number,
            "rq_psn": peer.psn,
            "min_rnr_timer": agreed.rnr_pause,
        }
        sending = {"sq_psn": psn, "ack_timeout": agreed.ack_timeout, "retry_cnt": agreed.retries}
        sending["rnr_retry"] = agreed.rnr_retries
        if "read_depth" in sdk.features:
            receiving["max_dest_rd_atomic"] = agreed.reads_served
            sending["max_rd_atomic"] = agreed.reads_issued
        if device.congestion_group:
            receiving["cc_group"] = device.congestion_group
        try:
            with sdk.attributes("ah", self._path_to(peer, agreed), device.sdk_context) as path:
                self._move(State.READY_TO_RECEIVE, receiving | {"ah_attr": path})
                self._move(State.READY_TO_SEND, sending)
        except SdkError as error:
            raise QueueError(
                f"{fabric.port.name} could not connect to {peer.gid.ipv4_mapped or peer.gid}: {error.what}. "
                "Check gid_index, and that it answers a ping; then reset() and connect again."
            ) from None

    def may_have_failed(self) -> bool:
        sdk = self._sdk
        if "qp_query" not in sdk.features:  # the CQEs are then read only once no kernel waits
            return False
        with contextlib.suppress(SdkError), sdk.attributes("qp", {}) as found, sdk.attributes("qp_init", {}) as unused:
            sdk.call("doca_verbs_qp_query", self._native, found, unused)
            return bool(sdk.functions["doca_verbs_qp_attr_get_current_state"](found) == State.ERROR)
        return True

    def _path_to(self, peer: wire.Address, agreed: terms.Terms) -> dict[str, Any]:
        path = agreed.path
        values = {"dlid": path["dlid"]} if peer.link == "infiniband" else {}
        values["sl"] = path["sl"]
        if "grh" not in path:
            return {"addr_type": AddressType.LOCAL, **values}
        kind = AddressType.GLOBAL_HEADER
        if peer.link != "infiniband":  # RoCE v1 too: only for these types does the SDK look up the peer's MAC
            kind = AddressType.IPV4 if peer.gid.ipv4_mapped else AddressType.IPV6
        if agreed.source_port and "source_port" in self._sdk.features:
            values["udp_sport"] = agreed.source_port
        route = {name: path["grh"][name] for name in ("sgid_index", "hop_limit", "traffic_class")}
        return {"addr_type": kind, "gid": path["grh"]["dgid"], **values, **route}

    def _move(self, state: State, values: dict[str, Any]) -> None:
        values = {"next_state": state, **values}
        with self._sdk.attributes("qp", values) as attributes:
            mask = sum(1 << MASK_BITS[name] for name in values)
            self._sdk.call("doca_verbs_qp_modify", self._native, attributes, mask)
