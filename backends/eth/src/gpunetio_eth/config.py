"""[backends.eth], and a table in it for each driver that has settings."""

from typing import Literal

from gpunetio.backend import Section
from gpunetio_eth.mlx5.config import Mlx5Config
from gpunetio_eth.udp.config import UdpConfig
from gpunetio_eth.xdp.config import XdpConfig


class Config(Section):
    driver: Literal["auto", "mlx5", "xdp", "udp", "pcap"] = "auto"
    mlx5: Mlx5Config = Mlx5Config()
    xdp: XdpConfig = XdpConfig()
    udp: UdpConfig = UdpConfig()
