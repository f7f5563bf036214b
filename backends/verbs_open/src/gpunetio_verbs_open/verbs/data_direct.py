"""Data Direct: a ConnectX-8's second PCI function, beside the GPU, through which it reaches GPU memory."""

import os
from pathlib import PurePath
from typing import Any

from gpunetio import Unavailable
from gpunetio.backend import Executor, Memory
from gpunetio_verbs_open import topology
from gpunetio_verbs_open.verbs import library
from gpunetio_verbs_open.verbs.memory import exported

BY_DATA_DIRECT = 1  # MLX5DV_REG_DMABUF_ACCESS_DATA_DIRECT
PATH_BYTES = 4096


def pci_address(context: Any) -> str | None:
    """That function's, if this mlx5 NIC has one and libmlx5 knows of such things."""
    ffi, mlx5 = library.declarations(), library.load("mlx5")
    path = ffi.new("char[]", PATH_BYTES)
    if not hasattr(mlx5, "mlx5dv_get_data_direct_sysfs_path"):
        return None
    if mlx5.mlx5dv_get_data_direct_sysfs_path(context, path, PATH_BYTES):
        return None
    return PurePath(os.fsdecode(ffi.string(path))).name


def check_place(function: str, gpu: str | None) -> None:
    near, far = topology.gpu_lineage(gpu), topology.gpu_lineage(function)
    if near and far and near[:2] != far[:2]:
        raise Unavailable(f"Its function {function} is not on this GPU's PCIe switch.")


def register(domain: Any, memory: Memory, rights: int, executor: Executor) -> Any:
    """An ibv_mr that starts at the memory's first page, as Linux demands."""
    ffi, verbs, mlx5 = library.declarations(), library.load("verbs"), library.load("mlx5")
    with exported(memory, executor.export_pcie_dmabuf) as (fd, offset):
        if offset and rights & verbs.IBV_ACCESS_REMOTE_READ:
            raise Unavailable("The memory starts within a page, and peers would reach what lies before it.")
        start, nbytes = memory.address - offset, offset + memory.nbytes
        if not (mr := mlx5.mlx5dv_reg_dmabuf_mr(domain, 0, nbytes, start, fd, rights, BY_DATA_DIRECT)):
            raise Unavailable(f"The NIC's driver refused it: {os.strerror(ffi.errno)}.")
        return mr
