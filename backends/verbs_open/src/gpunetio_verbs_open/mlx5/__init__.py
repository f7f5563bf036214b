"""The mlx5 driver, and all that doca_sdk and eth share with it. They import only the names listed here."""

from gpunetio_verbs_open import sysfs, topology
from gpunetio_verbs_open.config import NicConfig
from gpunetio_verbs_open.mlx5 import objects
from gpunetio_verbs_open.mlx5.device import Mlx5Device
from gpunetio_verbs_open.mlx5.doorbells import Register, RegularDoorbell
from gpunetio_verbs_open.mlx5.queue import Mlx5Queue
from gpunetio_verbs_open.verbs import library, ports, wire
from gpunetio_verbs_open.verbs.candidates import announce, ruled_out
from gpunetio_verbs_open.verbs.nic import Nic
from gpunetio_verbs_open.verbs.terms import RETRIES, RNR_PAUSE, RNR_RETRIES
from gpunetio_verbs_open.wqe import formats, syndromes
from gpunetio_verbs_open.wqe.formats import INCLUDE
from gpunetio_verbs_open.wqe.rings import Parts, Rings

__all__ = [
    "INCLUDE",
    "RETRIES",
    "RNR_PAUSE",
    "RNR_RETRIES",
    "Mlx5Device",
    "Mlx5Queue",
    "Nic",
    "NicConfig",
    "Parts",
    "Register",
    "RegularDoorbell",
    "Rings",
    "announce",
    "formats",
    "library",
    "objects",
    "ports",
    "ruled_out",
    "syndromes",
    "sysfs",
    "topology",
    "wire",
]
