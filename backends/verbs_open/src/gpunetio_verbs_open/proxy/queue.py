import contextlib

from gpunetio import WireError
from gpunetio.backend import HostDoorbell, QueueRequest
from gpunetio_verbs_open._native import lib
from gpunetio_verbs_open.proxy import mailbox, objects, relay
from gpunetio_verbs_open.proxy.loopback import Loopback
from gpunetio_verbs_open.verbs import library, wire
from gpunetio_verbs_open.verbs.device import RcDevice
from gpunetio_verbs_open.verbs.qp import Qp, VerbsQp
from gpunetio_verbs_open.verbs.queue import RcQueue
from gpunetio_verbs_open.wqe.rings import Rings


class ProxyQueue(RcQueue):
    def __init__(self, device: RcDevice, request: QueueRequest, loopback: Loopback) -> None:
        self._doorbell = HostDoorbell(request)
        self._loopback = loopback
        self._has_atomics = "atomics" in device.capabilities
        super().__init__(device, request, Rings(request, "host"))

    def state(self) -> bytes:
        return self._rings.state(self._constants)

    def address(self) -> wire.Address:
        return super().address().model_copy(update={"atomics": self._has_atomics, "mailbox": self._mailbox.address})

    def connect(self, peer: wire.Address) -> None:
        if self._has_atomics and peer.atomics:
            super().connect(peer)
            self._mailbox.discard()
            return
        if peer.mailbox is None:
            raise WireError(
                f"{self._device.port.name if peer.atomics else 'The peer'} has no atomics, so signals must pass "
                "through a host thread at both ends, and the peer offers none. Open it with backend='verbs_open' and "
                "driver = 'proxy'."
            )
        self._live_qp().connect(peer, self._psn)
        if self._device.capabilities & {"atomics", "gpu_memory"}:  # else the CPU raises every signal
            self._loopback.connect()
        self._mailbox.open(self._relay, peer, peer.mailbox, self._psn, self._objects)

    def lost_posts(self) -> bool:
        with self._device.thread.paused():  # it may have yet to write the CQE
            return self._rings.has_unfinished_send(self._doorbell)

    def describe(self, code: int) -> str:
        if code == lib.GPUNETIO_PROXY_NO_ATOMICS:
            lacking = "the peer's" if self._has_atomics else "this end's"
            return f"fetch_add and compare_swap need atomics, and {lacking} NIC has none. Open with require=['atomics']"
        return super().describe(code)

    def _create(self, undo: contextlib.ExitStack) -> Qp:
        device, report = self._device, self._request.report
        ring_key = undo.enter_context(contextlib.closing(device.reg_mr(self._rings.memory))).key
        # After an error every request completes, signalled or not, so there is room for them all.
        cq = objects.create_cq(device, self.depth + max(self.depth, mailbox.CQES), undo)
        qp = objects.create_qp(device, cq, self.depth, undo)
        self._mailbox = mailbox.Mailbox(device, cq, report, undo)

        self._doorbell.reset()
        self._constants = self._rings.constants(qp.qp_num, self._doorbell, lib.GPUNETIO_MLX5_DOORBELL_HOST, ring_key)
        self._constants["max_payload"] = device.limits["max_send_bytes"]
        if self._loopback.flushes:
            self._loopback.connect()
            self._constants["flush"], self._constants["flush_key"] = self._loopback.flush_word
        addresses = library.address_of(qp), library.address_of(cq)
        self._relay = relay.start(
            device.thread, self._request, self._doorbell, self._constants, self.depth, addresses, undo
        )
        with device.thread.paused():
            lib.gpunetio_proxy_use_loopback(self._relay, self._loopback.native)
        return VerbsQp(device, qp, report, undo)
