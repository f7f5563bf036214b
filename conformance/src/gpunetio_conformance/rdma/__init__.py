"""The tests of the rdma family."""
