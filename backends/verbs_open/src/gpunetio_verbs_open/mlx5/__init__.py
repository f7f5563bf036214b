"""The mlx5 queue format, which every driver's kernels write, and the driver that hands it to a ConnectX."""
