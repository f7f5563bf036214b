"""libibverbs, loaded at run time: all that the mlx5 and proxy drivers share, and the `rc` wire protocol."""
