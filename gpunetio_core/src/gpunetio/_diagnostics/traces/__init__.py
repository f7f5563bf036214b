"""gpunetio.trace: each process writes a part, and the last merges them into one timeline."""
