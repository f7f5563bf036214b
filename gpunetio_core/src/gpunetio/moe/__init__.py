"""Mixture-of-experts: sends tokens to their experts' ranks, and adds up what comes back. docs/moe.md is its guide."""

from gpunetio.moe._arena import Arena
from gpunetio.moe._exchange import Exchange
from gpunetio.moe._results import Dispatched, Pending
from gpunetio.moe._sizes import staging_bytes

__all__ = ["Arena", "Dispatched", "Exchange", "Pending", "staging_bytes"]
