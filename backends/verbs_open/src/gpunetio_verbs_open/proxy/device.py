import contextlib

from gpunetio import Unavailable
from gpunetio.backend import Access, HostDoorbell, Memory, Queue, QueueRequest
from gpunetio_verbs_open._native import lib
from gpunetio_verbs_open.mlx5 import objects
from gpunetio_verbs_open.proxy import relay
from gpunetio_verbs_open.verbs import library
from gpunetio_verbs_open.verbs.device import RcDevice
from gpunetio_verbs_open.verbs.memory import Mr
from gpunetio_verbs_open.verbs.qp import Qp, VerbsQp
from gpunetio_verbs_open.verbs.queue import RcQueue
from gpunetio_verbs_open.wqe.formats import CQE_BYTES, WQE_BYTES
from gpunetio_verbs_open.wqe.rings import Rings


class ProxyQueue(RcQueue):
    def __init__(self, device: RcDevice, request: QueueRequest) -> None:
        self._doorbell = HostDoorbell(request)
        super().__init__(device, request, Rings(request, "host"))

    def state(self) -> bytes:
        return self._rings.state(self._constants)

    def lost_posts(self) -> bool:
        with self._device.thread.paused():  # it may have yet to write the CQE
            return self._rings.has_unfinished_send(self._doorbell)

    def _create(self, undo: contextlib.ExitStack) -> Qp:
        ffi, verbs, device = library.declarations(), library.load("verbs"), self._device
        ring_key = undo.enter_context(contextlib.closing(device.reg_mr(self._rings.memory))).key
        # After an error every request completes, signalled or not, so there is room for them all.
        made = verbs.ibv_create_cq(device.context, 2 * self.depth, ffi.NULL, ffi.NULL, 0)
        cq = library.made(made, "Creating a CQ", 2 * self.depth * CQE_BYTES)
        undo.callback(verbs.ibv_destroy_cq, cq)
        if device.fabric.port.is_mlx5:
            made = objects.create_qp(device.context, device.domain, cq, cq, self.depth)
        else:
            sizes = {"max_send_wr": self.depth, "max_recv_wr": self.depth, "max_send_sge": 1, "max_recv_sge": 1}
            attributes = {"send_cq": cq, "recv_cq": cq, "cap": sizes, "qp_type": verbs.IBV_QPT_RC}
            made = verbs.ibv_create_qp(device.domain, ffi.new("struct ibv_qp_init_attr*", attributes))
        qp = library.made(made, "Creating a QP, with its doorbell page,", self.depth * WQE_BYTES)
        undo.callback(verbs.ibv_destroy_qp, qp)

        self._doorbell.reset()
        kind = lib.GPUNETIO_MLX5_DOORBELL_HOST
        self._constants = self._rings.constants(qp.qp_num, self._doorbell, kind, ring_key)
        self._constants["max_payload"] = device.limits["max_send_bytes"]
        addresses = library.address_of(qp), library.address_of(cq)
        relay.start(device.thread, self._request, self._doorbell, self._constants, self.depth, addresses, undo)
        return VerbsQp(device, qp, self._request.report, undo)


class ProxyDevice(RcDevice):
    def prepare(self) -> None:
        self.choices |= {"doorbell": "cpu", "rings": "host"}
        with QueueRequest.for_trial(self.executor) as request:
            self.queue(request).close()

    def reg_mr(self, memory: Memory, access: Access = "none") -> Mr:
        if memory.kind == "gpu" and self.needs_flush:
            raise Unavailable(
                "Below sm_90 the proxy driver cannot show a running kernel what arrives in GPU memory. Use host memory."
            )
        return super().reg_mr(memory, access)

    def queue(self, request: QueueRequest) -> Queue:
        return ProxyQueue(self, request)
