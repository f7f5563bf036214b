"""The rdma family's driver for one machine: kernels store straight to their peer's memory."""
