"""The mlx5 driver: the CPU makes and connects queues, and then kernels post and poll with no CPU on the path."""

import contextlib

from gpunetio import Unavailable
from gpunetio.backend import MemoryKind, Queue, QueueRequest
from gpunetio_verbs_open.mlx5 import objects
from gpunetio_verbs_open.mlx5.queue import Mlx5Context, Mlx5Queue
from gpunetio_verbs_open.verbs import library


class Mlx5Device(Mlx5Context):
    last_resort = "The proxy driver asks less of the system: set driver = 'proxy'."

    def prepare(self) -> None:
        self.check_nic()
        self._doorbell, self._wqes = self._first_that_works()
        if self._doorbell != "cpu":
            self.capabilities.add("gpu_doorbell")
        self.choices["doorbell"] = self._doorbell
        self.choices["rings"] = self._wqes
        if self._doorbell == "cpu":
            self.choices["gdrcopy"] = "used" if self._wqes == "gpu" else "not used"
        self._prepare_flush()

    def check_nic(self) -> None:
        library.load("mlx5")
        if not self.port.is_mlx5:
            raise Unavailable("It is no ConnectX or BlueField. The proxy driver serves other NICs.")
        objects.check_environment()

    def queue(self, request: QueueRequest) -> Queue:
        return self.make_queue(request, self._doorbell, self._wqes)

    def make_queue(self, request: QueueRequest, doorbell: str, wqes: MemoryKind) -> Mlx5Queue:
        return Mlx5Queue(self, request, doorbell, wqes)

    def _first_that_works(self) -> tuple[str, MemoryKind]:
        """`auto` never takes BlueFlame: whether a GPU's stores reach a NIC as one write is unproven."""
        doorbells = ("regular", "cpu") if self.config.doorbell == "auto" else (self.config.doorbell,)
        best: tuple[MemoryKind, ...] = tuple(dict.fromkeys((self.executor.own_memory, "host")))
        kinds = best if self.config.rings == "auto" else (self.config.rings,)
        reasons: dict[str, None] = {}
        for doorbell in doorbells:
            for kind in kinds:
                try:
                    with QueueRequest.for_trial(self.executor) as request:
                        self.make_queue(request, doorbell, kind).close()
                except Unavailable as error:
                    self.choices[f"not {doorbell} with {kind} rings"] = str(error)
                    reasons[str(error)] = None
                else:
                    if doorbell != doorbells[0]:
                        why = self.choices[f"not {doorbells[0]} with {kinds[-1]} rings"]
                        self.fallback = f"kernels cannot ring the NIC, so a host thread will. {why}"
                    return doorbell, kind
        raise Unavailable(f"{' '.join(reasons)} {self.last_resort}")

    def _prepare_flush(self) -> None:
        """Below sm_90, a CQE or signal does not prove that a running kernel can see what came before it.
        A read of GPU memory by the NIC does, so kernels post one."""
        always = self.config.flush == "always"
        if always and self.executor.architecture and not self.needs_flush:
            raise Unavailable("Kernels for sm_90 and later are built with no flush. Set flush to 'auto'.")
        self.choices["flush"] = "no"
        if always or (self.needs_flush and "gpu_memory" in self.capabilities):
            word = self.executor.allocate(8, self.executor.own_memory)
            self.at_close.callback(lambda: word)
            mr = self.at_close.enter_context(contextlib.closing(self.register(word, "none")))
            self.flush_word = word.address, mr.key
            self.choices["flush"] = "yes"
