"""Registered memory with a shape and a type."""

import math
from typing import Any, Self

import numpy
from numpy.typing import NDArray

from gpunetio._core import conversion
from gpunetio._core.device_state import DeviceState
from gpunetio._core.handle import Guards, Handle, pack
from gpunetio._core.registration import Lease, Registration
from gpunetio._errors import UsageError
from gpunetio._runtime import arrays, dlpack, dtypes
from gpunetio._runtime.executor import Memory, MemoryKind
from gpunetio.backend import Access


class Buffer(Handle):
    """From `dev.alloc` or `dev.register`. Kernels take it as `Buffer` or as `T*`.

    `buf[a:b]` is a view of those rows, which serves wherever the buffer does and keeps it open. The buffer closes when
    the last reference to it or its views goes, so keep those that peers use. It supports DLPack."""

    _kernel_type = "@Buffer"
    _start = 0  # of a view, in bytes
    _is_view = _is_closed = False
    _last_put: tuple[object, int] = ((), 0)  # the arguments of the last put_signal from it, and their size
    shape: tuple[int, ...]
    """Its sizes."""
    dtype: numpy.dtype[Any]
    """Its elements' type: ml_dtypes' for bfloat16 and the 8-bit floats. For one that neither NumPy nor ml_dtypes has,
    unsigned integers of the same width."""
    nbytes: int
    """Its size in bytes."""
    memory: MemoryKind
    """`"gpu"` or `"host"`."""

    def __init__(
        self,
        device: DeviceState,
        memory: Memory,
        shape: tuple[int, ...],
        dtype: numpy.dtype[Any],
        access: Access,
        foreign: tuple[str, Any] | None = None,
        tensor: Any = None,
    ) -> None:
        self.device = device
        self.shape, self.dtype, self.nbytes, self.memory = shape, dtype, memory.nbytes, memory.kind
        self._address, self._readonly = memory.address, memory.readonly
        self._foreign = foreign  # the name of a type that `dtype` only stands for, and the array that has it
        self._type_name = foreign[0] if foreign else str(dtype)
        self._is_constant = memory.gpu in (None, device._executor.gpu)  # else each launch awaits that GPU's stream
        self._lease: Lease | None = Lease()
        self._registration = Registration(
            device, memory, access, "buffer", self._lease, tensor, f"{self._type_name}{list(shape)}"
        )
        self._registration.handles.add(self)

    def __repr__(self) -> str:
        state = "closed" if self.closed else f"in {self.memory} memory"
        return f"<gpunetio.{type(self).__name__} {self.shape} {self._type_name}, {state}>"

    def __getitem__(self, rows: slice) -> Self:
        self._resources()
        if not isinstance(rows, slice) or not self.shape:
            raise TypeError(f"A view takes a range of rows, as in buf[2:5], not {rows!r:.60}. Use .array for more.")
        first, end, step = rows.indices(self.shape[0])
        if step != 1:
            raise UsageError("A view's rows must be neighbours. Leave the step out.")
        count, row_bytes = max(end - first, 0), math.prod(self.shape[1:]) * self.dtype.itemsize
        view = type(self).__new__(type(self))
        vars(view).update(vars(self), _arguments={}, _last_put=((), 0), _is_view=True, shape=(count, *self.shape[1:]))
        view.nbytes = count * row_bytes
        view._start, view._address = self._start + first * row_bytes, self._address + first * row_bytes
        if self._foreign:
            view._foreign = self._foreign[0], self._foreign[1][first : first + count]
        self._registration.handles.add(view)
        return view

    @property
    def handle(self) -> bytes:
        """The kernel's argument, for launchers of your own. Its layout is private."""
        self._resources()
        keys = self._registration.keys
        return pack("gpunetio_buffer", base=self._address, bytes=self.nbytes, device=self.device._id, keys=keys)

    @property
    def descriptor(self) -> bytes:
        """For a peer's `dev.attach`. Only an rdma device's buffers have one."""
        self._resources()
        return self._registration.descriptor((self._start, self.nbytes) if self._is_view else None)

    @property
    def closed(self) -> bool:
        """Whether it, the buffer that it is a view of, or its device was closed."""
        return self._is_closed or self._registration.closed

    @property
    def array(self) -> Any:
        """A `dev.xp` view, whose use comes after the work on the caller's stream. It stays valid after `close()`."""
        return self._ordered_view(self.dtype)

    def read(self) -> NDArray[Any]:
        """A NumPy copy, taken after the work on the caller's stream. It waits for no launch on another stream.

        It raises a stream hold of this device, or of that stream, which timed out and which nobody collected."""
        memory = self._memory
        self.device._await_caller(reading=True, gpu=memory.gpu)
        self.device._raise_expired_hold()
        return memory.read(self._start, self.nbytes).view(self.dtype).reshape(self.shape)

    def write(self, values: Any) -> None:
        """Fills the whole buffer from an array or list of its size, from raw bytes, or with one scalar, after the work
        on the caller's stream. Values are converted to its type, and refused if they do not fit."""
        memory = self._memory
        if memory.readonly:
            raise UsageError("The buffer's array is read-only. Register a writable one.")
        self.device._await_caller(gpu=memory.gpu)
        if self.device._checker:
            self.device._checker.before_write(self._address, self.nbytes)
        memory.write(self._as_bytes(values), self._start)

    def close(self) -> None:
        """Peers lose access at once. The memory is reused once the launches, graphs and arrays that hold it are gone.

        Closing a view closes only that view."""
        if not self._is_view:
            self._registration.close()
        self._is_closed, self._foreign, self._lease = True, None, None
        self.device._forget_arguments([self])
        self.device._executor.tidy()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __dlpack__(self, **keywords: Any) -> Any:
        memory = self._memory
        if self._foreign:
            self.device._await_caller(gpu=memory.gpu)
            array = self._foreign[1]
            return (array.detach() if getattr(array, "requires_grad", False) else array).__dlpack__(**keywords)
        # NumPy exports no type of ml_dtypes, so those go out as their bits, and the capsule is amended.
        is_narrow = dtypes.is_narrow_float(self.dtype)
        dtype = dtypes.bits(self.dtype.itemsize) if is_narrow else self.dtype
        if memory.kind == "gpu":
            array = self._ordered_view(dtype)
            with array.device:
                capsule = array.__dlpack__(**keywords)
        else:
            self.device._await_caller()
            capsule = self._host_bytes().view(dtype).reshape(self.shape).__dlpack__(**keywords)
        if is_narrow:
            dlpack.open_capsule(capsule)[0].code = dtypes.DLPACK_CODES[self.dtype.type.__name__]
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        gpu = self._memory.gpu
        return (dlpack.CPU, 0) if gpu is None else (dlpack.CUDA, gpu)

    @property
    def _memory(self) -> Memory:
        """All of it, for a view too."""
        if self._is_closed and self._is_view:
            raise UsageError("The view was closed. Take another from its buffer.")
        return self._registration.memory

    def _resources(self) -> object:
        return self._memory

    def _guards(self) -> Guards:
        return self._registration.guards

    def _host_bytes(self) -> NDArray[numpy.uint8]:
        return self._memory.host_bytes()[self._start : self._start + self.nbytes]

    def _ordered_view(self, dtype: numpy.dtype[Any]) -> Any:
        memory, executor = self._memory, self.device._executor
        executor.order_xp_after_caller(self.device.timeout)
        return executor.view(memory, self.shape, dtype, self._start)

    def _view(self) -> arrays.ArrayView:
        memory = self._memory
        if not memory.mapped:
            raise TypeError(
                f"it is on GPU {memory.gpu}, which this one cannot load from; take it as a Buffer, and copy"
            )
        foreign_type = self._foreign[0] if self._foreign else None
        return arrays.ArrayView(self._address, self.shape, self.dtype, foreign_type, None, memory.readonly, memory)

    def _as_bytes(self, values: Any) -> NDArray[numpy.uint8]:
        if isinstance(values, bytes | bytearray | memoryview):
            converted = numpy.frombuffer(values if memoryview(values).c_contiguous else bytes(values), numpy.uint8)
        else:
            converted = self._convert(values)
        if converted.nbytes != self.nbytes:
            raise UsageError(
                f"write() fills the whole buffer, {self.nbytes} bytes of shape {self.shape}, but was given "
                f"{converted.nbytes} bytes. To fill some rows, write to buf[a:b]."
            )
        return converted.reshape(-1).view(numpy.uint8)

    def _convert(self, values: Any) -> NDArray[Any]:
        given_type, executor = None, self.device._executor
        if arrays.is_array(values) and not isinstance(values, numpy.ndarray):
            view = arrays.inspect(values, executor.stream_of)
            given_type = view.foreign_type
            values = numpy.empty(view.shape, view.dtype)
            self.device._await_caller(gpu=view.gpu)
            executor.fetch(view, values)
        own_type = self._foreign[0] if self._foreign else None
        if given_type != own_type and (given_type or getattr(values, "dtype", None) != self.dtype):
            given = given_type or getattr(values, "dtype", "Python numbers")
            raise UsageError(f"NumPy cannot convert {given} to {self._type_name}. Convert it first.")
        converted = conversion.convert(values, self.dtype)
        return numpy.full(self.shape, converted, self.dtype) if converted.ndim == 0 else converted
