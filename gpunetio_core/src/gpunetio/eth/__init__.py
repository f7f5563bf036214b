"""The eth family: Ethernet frames into and out of kernels."""

from gpunetio.eth.device import Device
from gpunetio.eth.flow import Flow
from gpunetio.eth.queues import Receiver, ReceiverStats, Sender, SenderStats

__all__ = ["Device", "Flow", "Receiver", "ReceiverStats", "Sender", "SenderStats"]
