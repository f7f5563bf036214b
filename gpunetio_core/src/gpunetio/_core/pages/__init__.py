"""What links and dma queues share in moving pages: their layout, the lists of them, and the launch's plan."""
