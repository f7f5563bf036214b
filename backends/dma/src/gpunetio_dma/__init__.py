"""The dma backend: copies between host memory, GPUs and files; and p2p, the rdma driver for one machine."""

from gpunetio_dma.backend import Dma

__all__ = ["Dma"]
