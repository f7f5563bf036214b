"""The checks of `gpunetio doctor`."""
