import contextlib

from gpunetio.backend import Access, Memory, Queue, QueueRequest
from gpunetio_verbs_open.proxy.loopback import Loopback
from gpunetio_verbs_open.proxy.queue import ProxyQueue
from gpunetio_verbs_open.verbs.device import RcDevice
from gpunetio_verbs_open.verbs.memory import Mr


class ProxyDevice(RcDevice):
    needs_atomics = False

    def prepare(self) -> None:
        flushes = self.config.flush == "always" or (self.needs_flush and "gpu_memory" in self.capabilities)
        self.choices |= {"doorbell": "cpu", "rings": "host", "flush": "yes" if flushes else "no"}
        self.choices["signals"] = "atomics" if "atomics" in self.capabilities else "writes with immediate"
        self._loopback = Loopback(self, flushes=flushes)
        self.at_close.callback(self._loopback.close)
        with QueueRequest.for_trial(self.executor) as request:
            self.queue(request).close()

    def register(self, memory: Memory, access: Access) -> Mr:
        with contextlib.ExitStack() as undo:
            mr = undo.enter_context(contextlib.closing(super().register(memory, access)))
            if memory.holds_signals:
                self._loopback.admit(memory, mr)
            undo.pop_all()
        return mr

    def queue(self, request: QueueRequest) -> Queue:
        return ProxyQueue(self, request, self._loopback)
