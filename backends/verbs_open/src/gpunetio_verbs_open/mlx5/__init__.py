"""The host's half of the mlx5 queue format, shared by every driver."""
