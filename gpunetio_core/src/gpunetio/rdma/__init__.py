"""The rdma family: queues that connect to a peer, and that peer's memory."""

from gpunetio.rdma.calls import Receive
from gpunetio.rdma.device import Device
from gpunetio.rdma.queue import Queue
from gpunetio.rdma.remote import Remote, RemoteSignals

__all__ = ["Device", "Queue", "Receive", "Remote", "RemoteSignals"]
