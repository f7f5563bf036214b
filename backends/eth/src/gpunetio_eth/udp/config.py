"""[backends.eth.udp]."""

from pydantic import Field

from gpunetio.backend import Section

LARGEST_BUFFER = 2**30 - 1  # Linux doubles it, in an int


class UdpConfig(Section):
    interface: str | None = Field(default=None, min_length=1)  # for multicast; by default, the routing table's choice
    hop_limit: int | None = Field(default=None, ge=1, le=255)  # by default Linux's, which is 1 for multicast
    socket_buffer: int | None = Field(default=None, ge=4096, le=LARGEST_BUFFER)  # bytes, for each receiver
    # Takes a flow's datagrams in trains (UDP_GRO), which is faster. A train shares one time, and Linux counts one
    # that it drops at a full socket as one packet, so ring_full may then be too low.
    coalesce: bool = False
