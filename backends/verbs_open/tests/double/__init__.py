"""A test double of a ConnectX beneath the real libibverbs and libmlx5. lab.py says how to use it."""

from .lab import EMPTY, UNREADABLE, Double, Port, compiled, missing, roce

__all__ = ["EMPTY", "UNREADABLE", "Double", "Port", "compiled", "missing", "roce"]
