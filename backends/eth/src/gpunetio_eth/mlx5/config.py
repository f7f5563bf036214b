"""[backends.eth.mlx5]."""

from typing import Literal

from gpunetio.backend import Section


class Mlx5Config(Section):
    doorbell: Literal["auto", "regular", "cpu"] = "auto"
    buffers: Literal["auto", "gpu", "host"] = "auto"  # where received frames land
    rings: Literal["auto", "gpu", "host"] = "auto"  # where WQEs and CQEs lie
    queues: Literal["auto", "devx", "verbs"] = "auto"  # who makes them
    timing: Literal["auto", "host", "card"] = "auto"  # who holds a timed frame back; "auto" is the host thread
    promiscuous: bool = False  # while a receiver is open, the port accepts frames for every address
