"""The dma family's driver: this host's memory, GPUs and files."""
