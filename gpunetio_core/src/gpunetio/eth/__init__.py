"""The eth family: Ethernet frames into and out of kernels."""

from gpunetio.eth.device import Device
from gpunetio.eth.queues import Receiver, ReceiverStats, Sender, SenderStats

__all__ = ["Device", "Receiver", "ReceiverStats", "Sender", "SenderStats"]
