"""The dma family's tests, and the kernels and buffers that they use."""
