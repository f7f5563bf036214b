"""What a backend says of a NIC that it tried or opened."""

from dataclasses import replace

from gpunetio import Unavailable
from gpunetio.backend import Candidate
from gpunetio_verbs_open import topology
from gpunetio_verbs_open.verbs.device import RcDevice


def announce(device: RcDevice, candidate: Candidate) -> RcDevice:
    """Adds its path to what `dev.info` shows."""
    device.choices["path"] = topology.Path(candidate.distance).words
    return device


def ruled_out(candidate: Candidate, error: Unavailable, hardware_present: bool) -> Candidate:
    reason, _, remedy = str(error).partition(". ")
    return replace(candidate.unavailable(reason.rstrip("."), remedy), hardware_present=hardware_present)
