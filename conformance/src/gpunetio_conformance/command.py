"""Adds `gpunetio conformance`."""
