"""[backends.eth], and a table in it for each driver that has settings."""

from typing import Literal

from pydantic import Field

from gpunetio.backend import Section
from gpunetio_eth.mlx5.config import Mlx5Config
from gpunetio_eth.pcap.config import PcapConfig
from gpunetio_eth.udp.config import UdpConfig
from gpunetio_eth.xdp.config import XdpConfig


class Config(Section):
    driver: Literal["auto", "mlx5", "xdp", "udp", "pcap"] = "auto"
    mlx5: Mlx5Config = Field(default_factory=Mlx5Config)
    xdp: XdpConfig = Field(default_factory=XdpConfig)
    udp: UdpConfig = Field(default_factory=UdpConfig)
    pcap: PcapConfig = Field(default_factory=PcapConfig)
