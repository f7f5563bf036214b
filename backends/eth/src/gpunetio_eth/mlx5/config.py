"""[backends.eth.mlx5]."""

from gpunetio.backend import Section


class Mlx5Config(Section):
    pass
