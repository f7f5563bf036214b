"""[backends.eth.udp]."""

from gpunetio.backend import Section


class UdpConfig(Section):
    pass
