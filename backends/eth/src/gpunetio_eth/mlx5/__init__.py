"""The mlx5 driver: raw packet queues on a ConnectX, which kernels drive themselves."""
