import contextlib

from gpunetio import Unavailable
from gpunetio.backend import Access, HostDoorbell, Memory, Queue, QueueRequest
from gpunetio_verbs_open._native import lib
from gpunetio_verbs_open.mlx5 import objects
from gpunetio_verbs_open.mlx5.rings import COMPLETION, ENTRY, Rings
from gpunetio_verbs_open.proxy import relay
from gpunetio_verbs_open.verbs import library
from gpunetio_verbs_open.verbs.device import RcDevice
from gpunetio_verbs_open.verbs.memory import Region
from gpunetio_verbs_open.verbs.pair import Pair, VerbsPair
from gpunetio_verbs_open.verbs.queue import RcQueue


class ProxyQueue(RcQueue):
    def __init__(self, device: RcDevice, request: QueueRequest) -> None:
        self._doorbell = HostDoorbell(request)
        super().__init__(device, request, Rings(request, "host"))

    def state(self) -> bytes:
        return self._rings.state(self._constants)

    def _create(self, undo: contextlib.ExitStack) -> Pair:
        ffi, verbs, device = library.declarations(), library.load("verbs"), self._device
        # After an error every request completes, signalled or not, so there is room for them all.
        made = verbs.ibv_create_cq(device.context, 2 * self.depth, ffi.NULL, ffi.NULL, 0)
        completions = library.made(made, "Creating a completion queue", 2 * self.depth * COMPLETION)
        undo.callback(verbs.ibv_destroy_cq, completions)
        if device.fabric.port.is_mlx5:
            made = objects.create_pair(device.context, device.domain, completions, completions, self.depth)
        else:
            sizes = {"max_send_wr": self.depth, "max_recv_wr": self.depth, "max_send_sge": 1, "max_recv_sge": 1}
            attributes = {"send_cq": completions, "recv_cq": completions, "cap": sizes, "qp_type": verbs.IBV_QPT_RC}
            made = verbs.ibv_create_qp(device.domain, ffi.new("struct ibv_qp_init_attr*", attributes))
        pair = library.made(made, "Creating a queue pair, with its doorbell page,", self.depth * ENTRY)
        undo.callback(verbs.ibv_destroy_qp, pair)

        self._doorbell.reset()
        kind = lib.GPUNETIO_MLX5_DOORBELL_HOST
        self._constants = self._rings.constants(pair.qp_num, self._doorbell, kind, self._region.key)
        self._constants["max_payload"] = device.limits["max_send_bytes"]
        addresses = library.address_of(pair), library.address_of(completions)
        relay.start(device.thread, self._request, self._doorbell, self._constants, self.depth, addresses, undo)
        return VerbsPair(device, pair, self._request.fail, undo)


class ProxyDevice(RcDevice):
    def prepare(self) -> None:
        self.choices |= {"doorbell": "cpu", "rings": "host"}
        self.queue(QueueRequest.for_trial(self.executor)).close()

    def region(self, memory: Memory, access: Access = "none") -> Region:
        if memory.kind == "gpu" and self.unordered_gpu:
            raise Unavailable(
                "Below sm_90 the proxy driver cannot show a running kernel what arrives in GPU memory. Use host memory."
            )
        return super().region(memory, access)

    def queue(self, request: QueueRequest) -> Queue:
        return ProxyQueue(self, request)
