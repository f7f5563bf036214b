"""The baselines that nvcc builds, through the C interface of native.cuh."""

import ctypes
import functools
import itertools
import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy

import gpunetio
from gpunetio_benchmarks.teams.sides.side import Case, Floats, Form, Side

HANDLE_BYTES = 128
PACK = 4  # floats that a thread takes at once


class Launch(ctypes.Structure):
    _fields_ = (
        ("kernel", ctypes.c_char_p),
        *((name, ctypes.c_int) for name in ("blocks", "threads", "count", "calls")),
    )


class Shape(NamedTuple):
    kernel: str
    blocks: int
    threads: int


class NativeSide(Side):
    def _open(self, library: str) -> int:
        self._library = ctypes.CDLL(library)
        handle, sms = ctypes.create_string_buffer(HANDLE_BYTES), ctypes.c_int()
        self._call("offer", self.place.rank, handle, ctypes.byref(sms))
        self._call("join", bytes.fromhex("".join(self.place.gather(handle.raw.hex()))))
        self.sms = sms.value
        return self.sms

    def _synchronize(self) -> None:
        self._call("synchronize")

    def _forms(self, case: Case) -> dict[str, Form]:
        forms = {}
        for shape in dict.fromkeys(self._shapes(case)):
            launch, fits = self._launch(case, shape), ctypes.c_int()
            self._call("fits", launch, ctypes.byref(fits))
            if not all(self.place.gather(fits.value)):
                continue
            play = functools.partial(self._call, "enqueue", launch)
            if case.mode == "graph":
                graph = ctypes.c_void_p()
                self._call("capture", launch, ctypes.byref(graph))
                play = functools.partial(self._call, "replay", graph)
            trial = functools.partial(self._call, "enqueue", self._launch(case, self._trial(shape)))
            forms[f"{shape.kernel}, {shape.blocks} x {shape.threads} threads"] = Form(
                play,
                self._reset,
                functools.partial(self._result, case.count),
                in_place=False,
                trial=trial if self._trial(shape) != shape else None,
            )
        return forms

    @abstractmethod
    def _shapes(self, case: Case) -> Iterator[Shape]:
        """Those that are worth a try. Some may not fit."""

    def _trial(self, shape: Shape) -> Shape:
        return shape

    def _launch(self, case: Case, shape: Shape) -> Any:
        return ctypes.pointer(Launch(shape.kernel.encode(), shape.blocks, shape.threads, case.count, case.calls))

    def _reset(self, values: Floats) -> None:
        self._call("reset", ctypes.c_void_p(values.ctypes.data), values.size)

    def _result(self, count: int) -> Floats:
        values = numpy.empty(count, numpy.float32)
        self._call("result", ctypes.c_void_p(values.ctypes.data), count)
        return values

    def _call(self, name: str, *arguments: Any) -> None:
        function = getattr(self._library, f"baseline_{name}")
        function.restype = ctypes.c_char_p
        if error := function(*arguments):
            raise gpunetio.KernelError(f"{name} failed: {error.decode()}")


class Nvshmem(NativeSide):
    def _shapes(self, case: Case) -> Iterator[Shape]:
        if case.exchange == "all-reduce":
            return (Shape("all-reduce by a block", 1, threads) for threads in (128, 256, 512, 1024))
        scopes = {"thread": 1, "warp": 32} | ({} if case.exchange == "round trip" else {"block": 32})
        return (Shape(f"{case.exchange} by a {scope}", 1, threads) for scope, threads in scopes.items())

    def _trial(self, shape: Shape) -> Shape:
        return shape._replace(kernel=f"put and {shape.kernel}") if shape.kernel.startswith("barrier") else shape


class AllReduceKernels(NativeSide):
    """Tries each kernel with blocks of several sizes: as many as have work, up to a half, one or two for each SM."""

    kernels: tuple[str, ...]
    thread_counts: tuple[int, ...]

    def _shapes(self, case: Case) -> Iterator[Shape]:
        packs, limits = case.count // PACK, (self.sms // 2, self.sms, 2 * self.sms)
        for kernel, threads, limit in itertools.product(self.kernels, self.thread_counts, limits):
            work = packs // self.place.size if kernel.startswith("two") else packs
            if threads <= packs:
                yield Shape(kernel, min(math.ceil(work / threads), limit), threads)


class Vllm(AllReduceKernels):
    kernels, thread_counts = ("one-stage", "two-stage"), (128, 256, 512)


class TensorRtLlm(AllReduceKernels):
    """With PDL, programmatic dependent launch, a kernel's launch overlaps the one before it."""

    kernels, thread_counts = ("one-shot", "one-shot with PDL", "two-shot", "two-shot with PDL"), (128, 256, 1024)
