"""Stand-ins for the DOCA SDK's libraries, on the ConnectX double. lab.py says how to use them."""

from .lab import DESCRIPTIONS, LIBRARIES, StandIn

__all__ = ["DESCRIPTIONS", "LIBRARIES", "StandIn"]
