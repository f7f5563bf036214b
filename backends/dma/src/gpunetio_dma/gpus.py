"""CUDA's calls for reaching other GPUs and other processes. Only the cuda executor's code imports this."""

import ctypes
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

from gpunetio import Unavailable
from gpunetio.backend import Executor

_P2P = driver.CUdevice_P2PAttribute


def call(executor: Executor, function: Callable[..., Any], *arguments: Any, allow: Any = None) -> Any:
    with executor.current():
        status, *results = function(*arguments)
    if status and status != allow:
        raise Unavailable(f"{function.__name__} failed with {status.name}.")
    return results[0] if len(results) == 1 else results


def count(executor: Executor) -> int:
    return int(call(executor, driver.cuDeviceGetCount))


def find(executor: Executor, pci_address: str) -> int:
    """A GPU's number in this process."""
    try:
        return int(call(executor, driver.cuDeviceGetByPCIBusId, pci_address.encode()))
    except Unavailable:
        raise Unavailable(
            f"it is on the GPU at {pci_address}, which this process cannot see. Add that to CUDA_VISIBLE_DEVICES."
        ) from None


def has_peer_access(executor: Executor, gpu: int) -> bool:
    return bool(call(executor, driver.cuDeviceCanAccessPeer, executor.gpu, gpu))


def has_peer_atomics(executor: Executor, gpu: int) -> bool:
    attribute = _P2P.CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED
    return has_peer_access(executor, gpu) and bool(
        call(executor, driver.cuDeviceGetP2PAttribute, attribute, executor.gpu, gpu)
    )


def enable_peer_access(executor: Executor, gpu: int) -> None:
    """For the life of the process, since CuPy and PyTorch share the context and may rely on it."""
    context = call(executor, driver.cuDevicePrimaryCtxRetain, gpu)
    already = driver.CUresult.CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED
    call(executor, driver.cuCtxEnablePeerAccess, context, 0, allow=already)


def is_mapped(executor: Executor, address: int) -> bool:
    """Pools and virtual memory mappings grant access one by one, whatever peer access says."""
    with executor.current():
        status, _ = driver.cuPointerGetAttribute(
            driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_POINTER, address
        )
    return not status


def is_one_range(executor: Executor, address: int, nbytes: int) -> bool:
    """Whether CUDA allocated or pinned all of these bytes at once."""
    attributes = driver.CUpointer_attribute
    with executor.current():
        status, start = driver.cuPointerGetAttribute(attributes.CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, address)
        _, size = driver.cuPointerGetAttribute(attributes.CU_POINTER_ATTRIBUTE_RANGE_SIZE, address)
    return not status and address + nbytes <= int(start) + size


def export(executor: Executor, address: int) -> tuple[bytes, int]:
    """The IPC handle of the allocation that holds this address, and the address's offset in it."""
    base, _ = call(executor, driver.cuMemGetAddressRange, address)
    handle = call(executor, driver.cuIpcGetMemHandle, base)
    return ctypes.string_at(handle.getPtr(), driver.CU_IPC_HANDLE_SIZE), address - int(base)


def open_exported(executor: Executor, exported: bytes) -> tuple[int, int, Callable[[], object]]:
    """Its address here, its size, and the function that closes it, which must not run beside a kernel."""
    handle = driver.CUipcMemHandle()
    ctypes.memmove(handle.getPtr(), exported, driver.CU_IPC_HANDLE_SIZE)
    flags = driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
    base = int(call(executor, driver.cuIpcOpenMemHandle, handle, flags))
    _, size = call(executor, driver.cuMemGetAddressRange, base)
    return base, size, lambda: call(executor, driver.cuIpcCloseMemHandle, base)
