"""The constants of mlx5/layout.h, and the little that the CPU does with rings that a NIC executes."""

from pathlib import Path

from gpunetio_verbs_open._native import ffi, lib

INCLUDE = Path(__file__).parents[1] / "include"

WQE_BYTES: int = lib.GPUNETIO_MLX5_WQE_BYTES
SEGMENT_BYTES: int = lib.GPUNETIO_MLX5_SEGMENT_BYTES
CQE_BYTES: int = lib.GPUNETIO_MLX5_CQE_BYTES
CQE_STAMP_OFFSET: int = lib.GPUNETIO_MLX5_CQE_STAMP
CQE_REQUESTER: int = lib.GPUNETIO_MLX5_REQUESTER
CQE_RESPONDER_SEND: int = lib.GPUNETIO_MLX5_RESPONDER_SEND
MIN_DEPTH: int = lib.GPUNETIO_MLX5_MIN_DEPTH
MAX_DEPTH: int = lib.GPUNETIO_MLX5_MAX_DEPTH
OPCODE_WAIT: int = lib.GPUNETIO_MLX5_WAIT
WANT_CQE: int = lib.GPUNETIO_MLX5_WANT_CQE
RINGS_IN_HOST: int = lib.GPUNETIO_MLX5_RINGS_IN_HOST
RINGS_IN_GPU: int = lib.GPUNETIO_MLX5_RINGS_IN_GPU
ALL_IN_GPU: int = lib.GPUNETIO_MLX5_ALL_IN_GPU
DOORBELL_OWN: int = lib.GPUNETIO_MLX5_DOORBELL_OWN


def first_error(send_cqes: int, receive_cqes: int, depth: int) -> int:
    """The code of the error that failed a QP, from the CQEs at these addresses; 0 if there is none."""
    return int(lib.gpunetio_mlx5_first_error(send_cqes, receive_cqes, depth))


class CpuRinger:
    """Rings a NIC from the CPU. `function` is a drain's `post`, and `context` its context while this object lives."""

    function = int(ffi.cast("uintptr_t", ffi.addressof(lib, "gpunetio_mlx5_ring")))

    def __init__(self, *, record: int, register: int, number: int) -> None:
        self._native = ffi.new("gpunetio_mlx5_assist*", (record, register, number))
        self.context = int(ffi.cast("uintptr_t", self._native))

    def ring(self, end: int) -> None:
        lib.gpunetio_mlx5_ring(self._native, 0, end)
