"""Compiled kernels, and how to call them."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gpunetio._core.checks import whole_number
from gpunetio._core.device_state import DeviceState
from gpunetio._core.handle import Handle
from gpunetio._core.kernels import arguments
from gpunetio._core.kernels.launch import Launch
from gpunetio._errors import UsageError, suggest
from gpunetio._runtime import _launch
from gpunetio._runtime.program import Function

Dimensions = tuple[int, int, int]

# CUDA's limits, kept on the CPU too so that what runs there runs on a GPU.
LARGEST_GRID = (2**31 - 1, 65535, 65535)
LARGEST_BLOCK = (1024, 1024, 64)
MAX_BLOCK_THREADS = 1024


class Kernel(_launch.Kernel):
    """`kernel(grid, block, args=(), stream=None, *, shared_mem=0, cooperative=False)` starts it and gives a `Launch`.

    With no `stream` it runs on the caller's current PyTorch or CuPy stream. `stream` takes a `dev.stream()`, or one of
    theirs. `shared_mem` is the bytes of `extern __shared__` memory for each block. A `cooperative` launch has all of
    its blocks resident at once, or raises."""

    name: str
    """As in the source, or in `name_expressions`."""
    _is_brief = False  # it ends by itself within milliseconds, so it holds up no CUDA call for long

    def __init__(
        self, name: str, function: Function, devices: Sequence[DeviceState], launch_type: type[Launch] = Launch
    ) -> None:
        self.name = name
        self._function, self._devices = function, devices
        parameters: list[Any] = []
        for number, parameter in enumerate(function.signature, 1):
            converter = arguments.Converter(parameter, f"Argument {number} of {self!r}", name, devices)
            kind = parameter.type[0]
            convert = converter.convert_pointer if kind == "*" else converter.convert
            parameters.append((kind, parameter.size, parameter.offset, converter.key, convert, converter.tensors))
        addresses = function.address, function.capped_address, function.max_threads
        super().__init__(
            devices[0]._executor.launcher, devices[0]._owner, launch_type, Handle, *addresses, parameters, str(name)
        )

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(arguments.spell(parameter.type) for parameter in self._function.signature)})"

    if TYPE_CHECKING:  # the call itself is native

        def __call__(
            self,
            grid: int | Sequence[int],
            block: int | Sequence[int],
            args: Sequence[Any] = (),
            stream: object = None,
            *,
            shared_mem: int = 0,
            cooperative: bool = False,
        ) -> Launch: ...

    def _check_shape(self, grid: Any, block: Any, shared_mem: Any, cooperative: Any) -> tuple[int, ...]:
        function = self._function
        grid_size, block_size = _dimensions("grid", grid, LARGEST_GRID), _dimensions("block", block, LARGEST_BLOCK)
        if (threads := math.prod(block_size)) > MAX_BLOCK_THREADS:
            raise UsageError(f"A block has at most {MAX_BLOCK_THREADS} threads, not {block_size}. Use more blocks.")
        if not 0 <= (shared_mem := whole_number(shared_mem, "shared_mem")) <= function.max_shared_mem:
            raise UsageError(
                f"shared_mem must be 0 to {function.max_shared_mem} bytes for {self.name}, not {shared_mem}."
            )
        if cooperative:
            address = function.capped_address * (threads > function.max_threads) or function.address
            resident = self._devices[0]._executor.resident_blocks(address, threads, shared_mem)
            if (blocks := math.prod(grid_size)) > resident:
                raise UsageError(
                    f"A cooperative launch needs all of its blocks resident, and only {resident} of these {blocks} "
                    "fit. Launch fewer, and let each loop."
                )
        return *grid_size, *block_size, shared_mem, bool(cooperative)

    def _check_count(self, args: Any = ()) -> tuple[Any, ...]:
        if not isinstance(args, tuple | list):
            raise TypeError(f"{self!r} takes its arguments as a tuple. One argument is written (value,).")
        if len(args) != (count := len(self._function.signature)):
            raise TypeError(f"{self!r} takes {count} arguments, but was given {len(args)}.")
        return tuple(args)


class Module:
    """From `gpunetio.compile`. Its kernels are `module.name` and `module["name"]`."""

    def __init__(self, kernels: Mapping[str, Kernel]) -> None:
        self._kernels = dict(kernels)
        vars(self).update({name: kernel for name, kernel in self._kernels.items() if not name.startswith("_")})

    def __repr__(self) -> str:
        return f"<gpunetio.Module: {', '.join(map(repr, self._kernels.values()))}>"

    def __iter__(self) -> Iterator[str]:
        return iter(self._kernels)

    def __dir__(self) -> Iterable[str]:
        return self._kernels

    def __getitem__(self, name: str) -> Kernel:
        if name not in self._kernels:
            raise KeyError(self._missing(name))
        return self._kernels[name]

    def __getattr__(self, name: str) -> Kernel:
        if name.startswith("__") or name == "_kernels":
            raise AttributeError(name)
        if name not in self._kernels:
            raise AttributeError(self._missing(name))
        return self._kernels[name]

    def _missing(self, name: str) -> str:
        return f'No kernel {name} is declared extern "C" __global__ in the module. {suggest(str(name), self._kernels)}'


def _dimensions(name: str, given: int | Sequence[int], largest: Dimensions) -> Dimensions:
    sizes = [whole_number(size, name) for size in (given if isinstance(given, tuple | list) else [given])]
    if not 1 <= len(sizes) <= 3 or not all(1 <= size <= limit for size, limit in zip(sizes, largest, strict=False)):
        raise UsageError(f"The {name} must be one to three sizes, from 1 up to {largest}, not {given}.")
    x, y, z = (*sizes, 1, 1)[:3]
    return x, y, z
