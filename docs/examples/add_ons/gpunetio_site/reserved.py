"""Keeps programs off the cards and drivers that SITE_RESERVED lists, as in "mlx5_0:1,soft"."""

import os

from gpunetio.hooks import hookimpl


@hookimpl
def gpunetio_rank_candidates(candidates):
    reserved = set(os.environ.get("SITE_RESERVED", "").split(","))
    for place, candidate in enumerate(candidates):
        if candidate.available and reserved & {candidate.nic, candidate.driver}:
            candidates[place] = candidate.unavailable("this site has reserved it", "Take it out of SITE_RESERVED.")
