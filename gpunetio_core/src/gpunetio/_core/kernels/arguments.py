"""Checks an argument against a kernel's parameter, and packs it. The launch path comes here with all but plain numbers
and the handles and tensors that it has seen before."""

import ctypes
import numbers
import struct
from collections.abc import Sequence
from typing import Any

import numpy

from gpunetio._core.buffer import Buffer
from gpunetio._core.device_state import DeviceState
from gpunetio._core.handle import Handle
from gpunetio._errors import UsageError
from gpunetio._runtime import arrays, dtypes, tensors
from gpunetio._runtime._launch import Argument, TensorKinds
from gpunetio._runtime.executor import Executor
from gpunetio._runtime.program import Parameter

_FLOATS = {4: "f", 8: "d"}


def spell(spelling: str) -> str:
    """A parameter's type as its author would write it."""
    kind, rest = spelling[:1], spelling[1:]
    if kind == "*":
        rest = rest.partition("%")[0]
        return f"const {spell(rest[1:])}*" if rest.startswith("!") else f"{spell(rest)}*"
    if kind in ("i", "u"):
        return f"{'u' * (kind == 'u')}int{8 * int(rest)}_t"
    if kind == "[":
        return f"Span<{spell(rest)}>"
    floating = "float" if rest == "4" else "double"
    return {"@": rest, "b": "bool", "f": floating, "v": "void", "x": f"a struct of {rest} bytes"}.get(kind, "None")


def tensor_kinds(executor: Executor, alignment: int) -> TensorKinds:
    return TensorKinds(executor.launcher, -1 if executor.gpu is None else executor.gpu, alignment)


class Converter:
    """For one parameter of one kernel."""

    def __init__(self, parameter: Parameter, label: str, kernel: str, devices: Sequence[DeviceState]) -> None:
        self._parameter, self._label, self._kernel = parameter, label, kernel
        self._executor = devices[0]._executor
        self._tags = frozenset(port.tag for device in devices for port in device._ports)
        self.key = f"{parameter.type} {id(self._executor)} {sorted(self._tags)}"  # all that a handle's check depends on
        self._element, _, stated = parameter.type[1:].lstrip("!").partition("%")
        self._alignment = int(stated or self._element[1:] or 1) if parameter.type[0] == "*" else 1
        self._gpu = self._executor.gpu
        self.tensors = tensor_kinds(self._executor, self._alignment) if parameter.type[0] == "*" else None
        # The classes, with their element types, that have passed the whole check once.
        self._cupy_arrays: set[tuple[type, object]] = set()

    def convert_pointer(self, value: Any) -> Argument | bytes | int:
        """Gives just the address of a CuPy array like one seen before, which the launch keeps alive."""
        if (type(value), getattr(value, "dtype", None)) in self._cupy_arrays:
            pointer = value.data
            if pointer.device_id == self._gpu and value._c_contiguous and not pointer.ptr % self._alignment:
                return pointer.ptr  # type: ignore[no-any-return]
        return self.convert(value)

    def convert(self, value: Any) -> Argument | bytes | int:
        try:
            if isinstance(value, Handle) and self._parameter.type[0] in "@[*":
                return self._handle(value)
            return self._plain(value)
        except TypeError as error:
            fault = str(error).rstrip(".")
            raise TypeError(f"{self._label} must be {spell(self._parameter.type)}: {fault}.") from None

    def _plain(self, value: Any) -> Argument | bytes | int:
        kind, size = self._parameter.type[0], self._parameter.size
        if kind in "@[":
            raise TypeError(_got(value))
        if kind == "*":
            return 0 if value is None else self._array(value)
        return _struct(size, value) if kind == "x" else _scalar(kind, size, value)

    def _handle(self, handle: Handle) -> Argument:
        device, wanted = handle.device, self._parameter.type
        changes = device._changes
        if device._executor is not self._executor:
            raise TypeError("its device has another executor or GPU than the kernel's")
        if wanted[0] != "*":
            data = handle._handle_as(wanted)
        elif isinstance(handle, Buffer):
            data = self._address(handle._view()).to_bytes(8, "little")
        else:
            raise TypeError(f"{_got(handle)}; pass an array, a buffer or None")
        if data is None:
            is_local = handle._kernel_type in ("@Buffer", "@Signal") and "Remote" in wanted
            raise TypeError(_got(handle) + "; for a peer's memory, pass dev.attach(its descriptor)" * is_local)
        for queue in handle._queues():
            if queue._port.tag not in self._tags:
                raise TypeError(
                    f"{self._kernel} was compiled without {queue.backend}. Pass that queue's device to compile(), and "
                    "call it after making a team or adding a backend"
                )
        if isinstance(handle, Buffer) and not handle._is_constant:
            self._executor.await_gpu(handle._memory.gpu, device.timeout)
        argument = handle._argument(data)
        if handle._is_constant:
            device._checked.add(handle)
            handle._arguments[self.key] = argument
            if device._changes != changes:  # another thread may have closed it meanwhile
                handle._arguments.clear()
        return argument

    def _array(self, value: Any) -> Argument | int:
        if not arrays.is_array(value):
            raise TypeError(f"{_got(value)}; pass an array, a buffer or None")
        try:
            view = arrays.inspect(value, self._executor.stream_of)
        except UsageError:
            raise TypeError("the array is not contiguous") from None
        self._executor.check_reachable(view)
        address = self._address(view)
        if self.tensors and tensors.is_tensor(value):
            self.tensors.add(value, address)
            if view.gpu is not None:
                return address
        elif arrays.is_cupy(value) and view.gpu is not None:
            self._cupy_arrays.add((type(value), value.dtype))
            return address
        # A DLPack producer may free what it exported as soon as the capsule goes.
        return Argument(address.to_bytes(8, "little"), view, follows_caller=view.gpu is not None)

    def _address(self, view: arrays.ArrayView) -> int:
        if view.readonly and not self._parameter.type.startswith("*!"):
            raise TypeError("the array is read-only; make the pointer const, or pass a copy")
        if not _holds(view, self._element):
            raise TypeError(f"its elements are {view.foreign_type or view.dtype}")
        if view.nbytes and view.address % self._alignment:
            raise TypeError(f"the array is not aligned to {self._alignment} bytes; pass a copy, or another slice")
        return view.address


def _struct(size: int, value: Any) -> bytes:
    if isinstance(value, numpy.generic | numpy.ndarray) and not value.dtype.hasobject:
        data = value.tobytes()
    elif isinstance(value, bytes | bytearray | memoryview | ctypes.Structure):
        data = bytes(value)
    else:
        raise TypeError(f"{_got(value)}; pass bytes, a NumPy value or a ctypes structure of that size")
    if len(data) != size:
        raise TypeError(f"got {len(data)} bytes; mind the padding, which NumPy adds only with align=True")
    return data


def _scalar(kind: str, size: int, value: Any) -> bytes:
    if isinstance(value, numpy.bool_):
        value = bool(value)
    if not issubclass(type(value), numbers.Real if kind == "f" else numbers.Integral):
        raise TypeError(_got(value))
    try:
        if kind == "f":
            return struct.pack(f"<{_FLOATS[size]}", float(value))
        if kind == "b" and value not in (0, 1):
            raise OverflowError
        return int(value).to_bytes(size, "little", signed=kind == "i")
    except OverflowError:
        raise TypeError(f"{value} is out of its range") from None


def _holds(view: arrays.ArrayView, element: str) -> bool:
    """Pointers to void, bytes and structs take any array. Integers may differ in sign alone."""
    if element[0] in "vx" or element in ("i1", "u1"):
        return True
    kinds = {"i": "iu", "u": "iu", "f": "f", "b": "b"}[element[0]]
    width = view.dtype.itemsize
    if dtypes.is_narrow_float(view.dtype):
        return element[0] in "iu" and width == int(element[1:])
    if view.dtype.kind == "c" and element[0] == "f":
        return view.dtype.isnative and width == 2 * int(element[1:])
    holds_bits = width == 2 and element == "u2"  # the portable way to carry 16-bit floats
    return view.dtype.isnative and width == int(element[1:]) and (view.dtype.kind in kinds or holds_bits)


def _got(value: Any) -> str:
    return f"got {spell(value._kernel_type) if isinstance(value, Handle) else type(value).__name__}"
