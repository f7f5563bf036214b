"""A gpunetio backend for the rdma family, over libfabric."""

from gpunetio_libfabric.backend import Libfabric

__all__ = ["Libfabric"]
