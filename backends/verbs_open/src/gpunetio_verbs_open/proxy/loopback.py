"""A device's QP to itself, by which the proxy thread flushes GPU memory and raises signals there."""

import contextlib
import secrets

from gpunetio import Unavailable
from gpunetio.backend import Access, Memory, MemoryKind
from gpunetio_verbs_open._native import ffi, lib
from gpunetio_verbs_open.proxy import objects
from gpunetio_verbs_open.verbs import library
from gpunetio_verbs_open.verbs.device import RcDevice
from gpunetio_verbs_open.verbs.memory import Mr
from gpunetio_verbs_open.verbs.qp import VerbsQp

WORD = 8


class Loopback:
    """csrc/proxy/loopback.hpp works it. Its QP is made when a queue first needs it."""

    def __init__(self, device: RcDevice, *, flushes: bool) -> None:
        self._device, self._thread, self.flushes = device, device.thread, flushes
        self._objects = contextlib.ExitStack()
        self.flush_word = 0, 0  # its address and key
        self.native = lib.gpunetio_loopback_create("atomics" in device.capabilities)
        if not self.native:
            raise Unavailable("There is no memory for the proxy thread's state.")

    def connect(self) -> None:
        """Makes the QP, or replaces one that has failed."""
        with self._thread.paused():
            if lib.gpunetio_loopback_works(self.native):
                return
        self._objects.close()
        device, depth, psn = self._device, lib.GPUNETIO_PROXY_RECORDS, secrets.randbits(24)
        with contextlib.ExitStack() as undo:
            loop = {"scratch": self._region(depth * WORD, "host", "write", undo)}
            if self.flushes:
                loop["flush"] = flush = self._region(WORD, device.executor.own_memory, "none", undo)
                self.flush_word = flush[0], flush[2]
            cq = objects.create_cq(device, depth, undo)
            native = objects.create_qp(device, cq, depth, undo)
            qp = VerbsQp(device, native, 0, undo)
            qp.connect(device.fabric.address(qp.number, psn, None), psn)
            pointers = {"qp": library.address_of(native), "cq": library.address_of(cq)}
            self._attach(ffi.new("gpunetio_proxy_loop*", loop | pointers))
            undo.callback(self._attach, ffi.NULL)
            self._objects.push(undo.pop_all())

    def admit(self, memory: Memory, mr: Mr) -> None:
        """Peers' records may raise signals in it, until the MR closes."""
        region = ffi.new("gpunetio_proxy_region*", objects.region_of(memory, mr))
        with self._thread.paused():
            if lib.gpunetio_loopback_admit(self.native, region, memory.kind == "gpu"):
                raise Unavailable("There is no memory for more signals.")
        mr.before_closing.callback(self._expel, region.remote_key)

    def close(self) -> None:
        self._objects.close()
        native, self.native = self.native, None
        lib.gpunetio_loopback_destroy(native)

    def _region(self, nbytes: int, kind: MemoryKind, access: Access, undo: contextlib.ExitStack) -> objects.Region:
        memory = self._device.executor.allocate(nbytes, kind)
        undo.callback(lambda: memory)
        return objects.region_of(memory, undo.enter_context(contextlib.closing(self._device.reg_mr(memory, access))))

    def _attach(self, loop: object) -> None:
        with self._thread.paused():
            lib.gpunetio_loopback_attach(self.native, loop)

    def _expel(self, key: int) -> None:
        with self._thread.paused():
            if self.native:
                lib.gpunetio_loopback_expel(self.native, key)
