"""The dma family: copies between host memory, GPUs and files."""

from gpunetio.dma.device import Device
from gpunetio.dma.file import File
from gpunetio.dma.queue import Queue

__all__ = ["Device", "File", "Queue"]
