"""The eth backend: capture files, UDP sockets, AF_XDP and ConnectX raw packet queues, behind one kernel interface."""

from gpunetio_eth.backend import Eth

__all__ = ["Eth"]
