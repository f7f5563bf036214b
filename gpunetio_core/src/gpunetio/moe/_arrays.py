"""Checks the caller's arrays, and makes results of the same library."""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy

from gpunetio._core.buffer import Buffer
from gpunetio._errors import UsageError
from gpunetio._runtime import arrays, dtypes, tensors
from gpunetio._runtime._launch import Argument
from gpunetio._runtime.executor import Executor, Memory
from gpunetio.team._operands import element_in, locate

ALIGNMENT = 16
Shape = tuple[int, ...]


class Library:
    """NumPy or CuPy."""

    def __init__(self, executor: Executor, module: Any, *, is_host: bool) -> None:
        self._executor, self._module, self.is_host = executor, module, is_host
        self.must_pin = is_host and executor.gpu is not None

    @functools.cache  # noqa: B019 - libraries last as long as their executors
    def dtype(self, name: str) -> Any:
        return dtypes.resolve(name)

    def empty(self, shape: Shape, dtype: str, stream: object = None) -> Any:
        """A pool gives its memory out again in the order of the stream that is current now."""
        if self.is_host:
            return self._module.empty(shape, self.dtype(dtype))
        cuda, element = self._module.cuda, self.dtype(dtype)
        if stream is None and element.itemsize > 1 and cuda.runtime.getDevice() == self._executor.gpu:
            return self._module.empty(shape, element)
        is_own = isinstance(stream, cuda.Stream | cuda.ExternalStream)
        with cuda.Device(self._executor.gpu), stream if is_own else contextlib.nullcontext():  # type: ignore[attr-defined]
            return self._module.empty(shape, f"u{element.itemsize}").view(element)  # CuPy has fp8 only as a view

    def maker(self, shape: Shape, dtype: str) -> Callable[[], Any]:
        """As `empty` with no stream, for a call that is made often."""
        return functools.partial(self.empty, shape, dtype)

    def lasting(self) -> contextlib.AbstractContextManager[object]:
        """Around the making of arrays that the exchange keeps."""
        return contextlib.nullcontext()

    def zero(self, array: Any) -> None:
        array.view("uint8").fill(0)

    def view(self, array: Any, dtype: str, shape: Shape) -> Any:
        return array.view(self.dtype(dtype)).reshape(shape)

    def bytes_of(self, memory: Memory, offset: int, nbytes: int) -> Any:
        """None if this library cannot reach it."""
        if self.is_host:
            return memory.host_bytes()[offset : offset + nbytes] if memory.kind == "host" else None
        return self._executor.view(memory, (nbytes,), numpy.dtype(numpy.uint8), offset)


class Torch(Library):
    def __init__(self, executor: Executor, *, is_host: bool) -> None:
        super().__init__(executor, sys.modules["torch"], is_host=is_host)
        self._device = self._module.device("cpu") if is_host else self._module.device("cuda", executor.gpu)

    @functools.cache  # noqa: B019 - likewise
    def dtype(self, name: str) -> Any:
        return getattr(self._module, name)

    def empty(self, shape: Shape, dtype: str, stream: object = None) -> Any:
        torch = self._module
        if stream is None or not isinstance(stream, torch.cuda.Stream):
            return torch.empty(*shape, dtype=self.dtype(dtype), device=self._device)
        with torch.cuda.stream(stream):
            return self.empty(shape, dtype)

    def maker(self, shape: Shape, dtype: str) -> Callable[[], Any]:
        return functools.partial(self._module.empty, *shape, dtype=self.dtype(dtype), device=self._device)

    def lasting(self) -> Any:
        return self._module.inference_mode(False)  # else nothing outside that mode could write to them

    def zero(self, array: Any) -> None:
        array.view(self._module.uint8).zero_()

    def bytes_of(self, memory: Memory, offset: int, nbytes: int) -> Any:
        array = super().bytes_of(memory, offset, nbytes)
        return None if array is None else self._module.from_dlpack(array)


@functools.cache
def _library(executor: Executor, is_torch: bool, is_host: bool) -> Library:
    if is_torch:
        return Torch(executor, is_host=is_host)
    return Library(executor, numpy if is_host else executor.xp, is_host=is_host)


class Checked(NamedTuple):
    shape: Shape
    dtype: str
    is_host: bool  # a plain array, which nothing orders with a stream


def library_of(executor: Executor, value: Any, checked: Checked) -> Library:
    """A buffer, or an array of any other library, gets results of `dev.xp`."""
    return _library(executor, tensors.is_tensor(value), checked.is_host or executor.gpu is None)


def check(
    executor: Executor,
    name: str,
    value: Any,
    shape: Sequence[int | str],
    types: Collection[str],
    *,
    writes: bool = False,
    alignment: int = 1,
) -> Checked:
    """A name in `shape` stands for any size."""
    if isinstance(value, Buffer):
        view, is_host = value._view(), False
    else:
        try:
            view = locate(executor, value, name, writes=writes)[2]
        except UsageError as error:
            raise UsageError(f"{name} cannot be used. {error}") from None
        is_host = view.gpu is None
    if (dtype := element_in(view).name) not in types:
        raise TypeError(f"{name} must hold {' or '.join(types)}, not {dtype}. Convert it.")
    if len(view.shape) != len(shape) or any(a != b for a, b in zip(view.shape, shape, strict=True) if type(b) is int):
        raise UsageError(f"{name} must have the shape [{', '.join(map(str, shape))}], not {list(view.shape)}.")
    if view.nbytes and view.address % alignment:
        raise UsageError(f"{name} must start at a multiple of {alignment} bytes. Pass a copy.")
    return Checked(view.shape, dtype, is_host)


def pointer(executor: Executor, value: Any) -> Any:
    """As a kernel takes it. A host array is pinned for as long as this lives."""
    if value is None or isinstance(value, Buffer):
        return value
    address, kept, view = locate(executor, value, "An array", writes=False)
    return Argument(address.to_bytes(8, "little"), kept, follows_caller=view.gpu is not None)


class _Forms(dict[type, Callable[[Any], Hashable]]):
    def __missing__(self, kind: type) -> Callable[[Any], Hashable]:
        if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
            form = operator.attrgetter("__class__", "dtype", "shape", "is_cuda", "requires_grad")
        elif issubclass(kind, Buffer) or (hasattr(kind, "dtype") and hasattr(kind, "shape")):
            form = operator.attrgetter("__class__", "dtype", "shape")
        else:
            return _inspected if hasattr(kind, "__dlpack__") else type
        return self.setdefault(kind, form)


def _inspected(value: Any) -> Hashable:
    view = arrays.inspect(value)
    return repr((type(value), view.dtype, view.shape, view.gpu))


FORMS = _Forms({type(None): type})
"""By class, what gives all that an array's checks depend on, but for where it lies, which each launch checks."""


def form(value: Any) -> Hashable:
    return FORMS[type(value)](value)


def are_gpu_tensors(values: Iterable[Any]) -> bool:
    """PyTorch reuses their memory in the order of the current stream, so a launch there need not keep them. If it did,
    a host that runs ahead of the GPU, or a graph, would hold every layer's."""
    return all(value is None or (tensors.is_tensor(value) and value.is_cuda) for value in values)


def any_requires_grad(values: Iterable[Any]) -> bool:
    return any(tensors.is_tensor(value) and value.requires_grad for value in values)
