"""The eth family: Ethernet frames into and out of kernels, and streams of packets as arrays."""

from gpunetio.eth import placements
from gpunetio.eth._assembler import Assembler, AssemblerStats, Block
from gpunetio.eth._batches import Batch
from gpunetio.eth._device import Device
from gpunetio.eth._flow import Flow
from gpunetio.eth._receiver import Receiver, ReceiverStats
from gpunetio.eth._sender import Sender, SenderStats

__all__ = [
    "Assembler",
    "AssemblerStats",
    "Batch",
    "Block",
    "Device",
    "Flow",
    "Receiver",
    "ReceiverStats",
    "Sender",
    "SenderStats",
    "placements",
]
