"""[backends.eth.xdp]."""

from gpunetio.backend import Section


class XdpConfig(Section):
    pass
