"""Gives a team the contiguous tensors that it takes, and copies results back where they were not."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

Tensor = Any


class Staging:
    """For one call."""

    def __init__(self, device: Any) -> None:
        self.device = device
        self.copies_out: list[Callable[[], object]] = []
        self.touched: list[Tensor] = []  # the caller's, which PyTorch's own kernels read or write

    def source(self, tensor: Tensor) -> Tensor:
        """Its values."""
        if _is_plain(tensor := self.checked(tensor)):
            return tensor
        return self.read(tensor).resolve_conj().resolve_neg().contiguous()

    def target(self, tensor: Tensor, dtype: Any = None) -> Tensor:
        """Memory whose values it gets after the call."""
        if _is_plain(tensor := self.checked(tensor)) and dtype in (None, tensor.dtype):
            return tensor
        return self.copy_out(tensor, self.empty(tensor.shape, dtype or tensor.dtype))

    def in_place(self, tensor: Tensor) -> Tensor:
        tensor = self.checked(tensor)
        return tensor if _is_plain(tensor) else self.copy_out(tensor, self.source(tensor), has_values=True)

    def joined(self, tensors: Sequence[Tensor], rows: int = 1) -> Tensor:
        """A copy of them all, flat. With `rows`, each is cut into so many, and the copy has row after row."""
        check_one_type(tensors)
        parts = [self.read(tensor).reshape(rows, tensor.numel() // rows) for tensor in tensors]
        return torch.cat(parts, dim=1).view(-1)

    def scattered(self, tensors: Sequence[Tensor], dtype: Any = None, *, values: Tensor = None) -> Tensor:
        """Flat memory, whose consecutive parts they get after the call. That may be a copy of their `values`."""
        check_one_type(tensors)
        sizes = [tensor.numel() for tensor in tensors]
        flat = self.empty(sum(sizes), dtype or tensors[0].dtype) if values is None else values
        for tensor, part in zip(tensors, flat.split(sizes), strict=True):
            self.copy_out(tensor, part, has_values=values is not None)
        return flat

    def empty(self, shape: Any, dtype: Any) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def read(self, tensor: Tensor) -> Tensor:
        self.touched.append(tensor := self.checked(tensor))
        return tensor.data  # out of autograd's sight, as a team's own reads and writes are

    def copy_out(self, tensor: Tensor, staged: Tensor, *, has_values: bool = False) -> Tensor:
        """Gives `staged`, which has as many elements. A GPU copies before anyone knows that the ranks disagreed, so
        there it first gets the tensor's values, unless it has them."""
        own = self.read(tensor)
        if any(size > 1 and not stride for size, stride in zip(own.shape, own.stride(), strict=True)):
            raise ValueError("The elements of an expanded tensor share memory, so it cannot take a result. Clone it.")
        if own.is_cuda and not has_values:
            staged.view(own.shape).copy_(own)
        self.copies_out.append(functools.partial(own.copy_, staged.view(own.shape)))
        return staged

    def checked(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, AsyncCollectiveTensor):
            tensor = tensor.wait()
        if tensor.layout is not torch.strided or tensor.is_nested:
            kind = "nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch.")
            raise TypeError(f"gpunetio takes no {kind} tensor. Pass a dense one, as from to_dense().")
        if tensor.device != self.device:
            raise ValueError(
                f"The call runs on {self.device}, but a tensor is on {tensor.device}. Keep a call's tensors on one "
                "device. To use another GPU, call torch.cuda.set_device() before init_process_group()."
            )
        return tensor

    def finish(self) -> None:
        if self.copies_out:
            with torch.inference_mode():  # in which any thread may write to any tensor
                for copy in reversed(self.copies_out):  # a later one may fill the source of an earlier
                    copy()
            self.copies_out = []


def check_one_type(tensors: Sequence[Tensor]) -> None:
    if len(types := {tensor.dtype for tensor in tensors}) != 1:
        raise TypeError(f"The call needs tensors of one type, but has {sorted(map(str, types)) or 'none'}.")


def _is_plain(tensor: Tensor) -> bool:
    return bool(tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg())
