import contextlib
import functools

from gpunetio.backend import Access, Memory
from gpunetio_verbs_open.devx.objects import Firmware
from gpunetio_verbs_open.verbs.device import RcDevice
from gpunetio_verbs_open.verbs.memory import Mr
from gpunetio_verbs_open.wqe import formats


class Mlx5Context(RcDevice):
    """What the queues of an mlx5 device share."""

    flushes = False
    _all_in_gpu = True  # of the buffers so far

    @functools.cached_property
    def firmware(self) -> Firmware:
        return Firmware(self)

    @functools.cached_property
    def scratch(self) -> tuple[int, int]:
        """The address and key of a word for what signals fetch. A flush reads it, and must read GPU memory."""
        word = self.executor.allocate(8, "gpu" if "gpu_memory" in self.capabilities else "host")
        self.at_close.callback(lambda: word)
        return word.address, self.at_close.enter_context(contextlib.closing(self.reg_mr(word))).key

    @functools.cached_property
    def placement(self) -> Memory:
        """The gpunetio_mlx5_placement of queues whose rings are in GPU memory, which decides their fences."""
        word = self.executor.allocate(4, self.executor.own_memory)
        word.write(formats.ALL_IN_GPU.to_bytes(4, "little"))
        return word

    def register(self, memory: Memory, access: Access) -> Mr:
        if self._all_in_gpu and (memory.kind, memory.gpu) != ("gpu", self.executor.gpu):
            self.placement.write(formats.RINGS_IN_GPU.to_bytes(4, "little"))
            self._all_in_gpu = False
        return super().register(memory, access)
