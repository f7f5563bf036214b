"""The arrays and buffers that a team's calls take, and what kernels must know of their elements."""

import functools
import operator
import zlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

from gpunetio._core.buffer import Buffer
from gpunetio._core.checks import whole_number
from gpunetio._errors import UsageError
from gpunetio._native import lib
from gpunetio._runtime import arrays, tensors
from gpunetio._runtime._launch import Argument
from gpunetio._runtime.executor import Executor

Operation = Literal["sum", "min", "max", "prod", "avg", "and", "or", "xor"]
OPERATIONS = get_args(Operation)  # in the order of gpunetio::Reduce
NULL = Argument(bytes(8), None)
_REDUCED_AS = {"bool": "uint8", "complex32": "float16", "complex64": "float32", "complex128": "float64"}


@dataclass(frozen=True, eq=False)
class Element:
    name: str
    itemsize: int

    @property
    def nan(self) -> int:
        """The byte of which one of its NaNs is made, or 0."""
        if not self.name.startswith(("float", "bfloat", "complex")) or self.name.startswith(("float4_", "float6_")):
            return 0
        return 0x80 if self.name.endswith("fnuz") else 0xFF

    def reduction(self, op: str) -> tuple[int, str]:
        """Its gpunetio_team_type, and the operation that has the effect of `op` on that."""
        code = getattr(lib, f"GPUNETIO_TEAM_TYPE_{_REDUCED_AS.get(self.name, self.name).upper()}", None)
        if code is None:
            raise TypeError(
                f"A reduction cannot take {self.name}. Convert it to float16, bfloat16, float32, float64 or integers."
            )
        if op in ("and", "or", "xor") and code >= lib.GPUNETIO_TEAM_TYPE_FLOAT64:
            raise TypeError(f'The operation "{op}" cannot take {self.name}. View it as integers.')
        if op not in ("sum", "avg") if self.name.startswith("complex") else (self.name, op) == ("bool", "avg"):
            raise TypeError(f'The operation "{op}" cannot take {self.name}. Convert it to float32, or use "sum".')
        return code, {"sum": "max", "prod": "min"}.get(op, op) if self.name == "bool" else op

    def with_shape(self, shape: tuple[int, ...], tag: int = 0) -> int:
        """24 bits that are the same on every rank, and never 0."""
        return zlib.crc32(f"{self.name} {tuple(shape)} {tag}".encode()) % 0xFFFFFF + 1


class Operand(NamedTuple):
    pointer: Any  # as a kernel takes it
    element: Element
    shape: tuple[int, ...]
    address: int
    is_host_array: bool = False
    form_of: Callable[[Any], Hashable] | None = None  # all that a call depends on, of another value of this class


_BUFFER_FORM = operator.attrgetter("_type_name", "shape", "device")
_CUPY_FORM = operator.attrgetter("dtype", "shape")


@functools.cache
def element_named(name: str, itemsize: int) -> Element:
    return Element(name, itemsize)


@functools.cache
def _element_of(dtype: Any) -> Element:
    return element_named(str(dtype).removeprefix("torch."), dtype.itemsize)


def operand(executor: Executor, value: Any, name: str, *, writes: bool) -> Operand:
    """The launch checks a GPU's tensors and CuPy's arrays by itself, more quickly than this could."""
    if isinstance(value, Buffer):
        if writes and value._readonly:
            raise UsageError(f"{name} is read-only. Register a writable array.")
        element = element_named(value._type_name, value.dtype.itemsize)
        return Operand(value, element, value.shape, value._address, form_of=_BUFFER_FORM)
    if tensors.is_tensor(value) and value.is_cuda:
        return Operand(value, _element_of(value.dtype), value.shape, value.data_ptr())
    if arrays.is_cupy(value) and arrays.is_array(value):
        return Operand(value, _element_of(value.dtype), value.shape, value.data.ptr, form_of=_CUPY_FORM)
    address, kept, view = locate(executor, value, name, writes=writes)
    argument = Argument(address.to_bytes(8, "little"), kept, follows_caller=view.gpu is not None)
    return Operand(argument, element_in(view), view.shape, address, is_host_array=view.gpu is None)


def locate(executor: Executor, value: Any, name: str, *, writes: bool) -> tuple[int, object, arrays.ArrayView]:
    """The address at which kernels find an array, and what keeps it there."""
    if not arrays.is_array(value):
        raise TypeError(f"{name} must be an array, a tensor or a buffer, not {type(value).__name__}.")
    view = arrays.inspect(value, executor.stream_of)
    if writes and view.readonly:
        raise UsageError(f"{name} is read-only, but the call writes to it. Pass a writable copy, or out=.")
    if view.gpu is None and view.nbytes and executor.gpu is not None:
        return view.address, executor.adopt(view), view  # pinned until the launch has ended
    try:
        executor.check_reachable(view)
    except TypeError as error:
        raise TypeError(f"{name} cannot be used: {error}.") from None
    return view.address, view, view


def check_tag(tag: int) -> int:
    if not 0 <= (tag := whole_number(tag, "tag")) < 2**32:
        raise UsageError(f"A tag is 0 to 2**32 - 1, not {tag}.")
    return tag


def element_in(view: arrays.ArrayView) -> Element:
    return element_named(view.foreign_type, view.dtype.itemsize) if view.foreign_type else _element_of(view.dtype)
