"""Lets a GPU and a card reach each other: the card's registers, and the GPU's memory."""

import contextlib
import functools
import mmap
from collections.abc import Callable

from cuda.bindings import driver

from gpunetio._errors import Unavailable
from gpunetio._runtime.cuda.context import Context, CudaError, call


def orders_writes(context: Context) -> bool:
    owner = driver.CUGPUDirectRDMAWritesOrdering.CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER
    return context.attribute("GPU_DIRECT_RDMA_WRITES_ORDERING") >= int(owner)


def has_c2c(context: Context) -> bool:
    """CUDA does not name the link, but only a coherent one lets the GPU walk the host's page tables."""
    return bool(context.attribute("PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES"))


def sync_memops(context: Context, address: int) -> None:
    """A synchronous copy may otherwise return before its bytes are in GPU memory, which only CUDA's own later work
    allows for. Memory from the VMM calls refuses the attribute, so there the whole context gets the flag."""
    flag = int(driver.CUctx_flags.CU_CTX_SYNC_MEMOPS)
    with context:
        flags = int(call(driver.cuCtxGetFlags))
        if flags & flag:
            return
        (refused,) = driver.cuPointerSetAttribute(
            1, driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, address
        )
        if refused:
            with contextlib.suppress(RuntimeError):  # a driver before CUDA 12.1 has no such call
                call(driver.cuCtxSetFlags, flags | flag)


def map_registers(context: Context, address: int, nbytes: int) -> tuple[int, Callable[[], object]]:
    flags = driver.CU_MEMHOSTREGISTER_PORTABLE | driver.CU_MEMHOSTREGISTER_DEVICEMAP
    try:
        context.call(driver.cuMemHostRegister, address, nbytes, flags | driver.CU_MEMHOSTREGISTER_IOMEMORY)
    except CudaError as error:
        # An emulated or paravirtual card keeps its registers in ordinary memory.
        with context:
            (status,) = driver.cuMemHostRegister(address, nbytes, flags)
        if status:
            raise Unavailable(
                f"The card's doorbell page cannot be mapped into the GPU: {error} Load the nvidia module with "
                'NVreg_RegistryDwords="PeerMappingOverride=1;".'
            ) from None
    unmap = functools.partial(context.call, driver.cuMemHostUnregister, address)
    return int(context.call(driver.cuMemHostGetDevicePointer, address, 0)), unmap


def export_dmabuf(context: Context, address: int, nbytes: int, flags: int = 0) -> tuple[int, int]:
    """The range is the array's own, in whole pages. Its allocation's would be too short for an array that
    spans several mappings."""
    offset = address % mmap.PAGESIZE
    size = offset + nbytes + -(offset + nbytes) % mmap.PAGESIZE
    kind = driver.CUmemRangeHandleType.CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD
    try:
        return int(context.call(driver.cuMemGetHandleForAddressRange, address - offset, size, kind, flags)), offset
    except CudaError as error:
        with context:
            status, base, length = driver.cuMemGetAddressRange(address)
        if not status and int(base) + length < address + nbytes:
            raise Unavailable(
                f"{error} The array spans several mappings, as with PyTorch's expandable_segments: turn that off "
                "in PYTORCH_CUDA_ALLOC_CONF, or use dev.alloc."
            ) from None
        raise Unavailable(str(error)) from None
