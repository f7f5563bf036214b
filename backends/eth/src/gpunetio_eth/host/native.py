"""Addresses, as the core's host thread takes them."""

from typing import Any

from gpunetio_eth._native import ffi, lib


def address_of(pointer: Any) -> int:
    return int(ffi.cast("uintptr_t", pointer))


def function(name: str) -> Any:
    """A pointer to one of the extension's functions."""
    return ffi.addressof(lib, name)
