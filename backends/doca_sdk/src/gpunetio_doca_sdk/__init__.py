"""The doca_sdk backend: NVIDIA's DOCA SDK makes the queues, and kernels post to them with verbs_open's mlx5 code."""

from gpunetio_doca_sdk.backend import DocaSdk

__all__ = ["DocaSdk"]
