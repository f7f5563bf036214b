"""The mlx5 driver, and all that doca_sdk and eth share with it. They import only the names listed here."""

from gpunetio_verbs_open import sysfs, topology
from gpunetio_verbs_open.config import NicConfig
from gpunetio_verbs_open.devx import commands
from gpunetio_verbs_open.devx.objects import Firmware, Object, record_fields
from gpunetio_verbs_open.devx.uars import SharedUars, Uar
from gpunetio_verbs_open.mlx5 import objects
from gpunetio_verbs_open.mlx5.device import Mlx5Device
from gpunetio_verbs_open.mlx5.doorbells import Register, RegularDoorbell
from gpunetio_verbs_open.mlx5.queue import Mlx5Queue, Plan
from gpunetio_verbs_open.verbs import library, ports, terms, wire
from gpunetio_verbs_open.verbs.candidates import announce, ruled_out
from gpunetio_verbs_open.verbs.nic import Nic
from gpunetio_verbs_open.wqe import formats, syndromes
from gpunetio_verbs_open.wqe.formats import INCLUDE
from gpunetio_verbs_open.wqe.rings import NIC_PAGE, Parts, Rings

__all__ = [
    "INCLUDE",
    "NIC_PAGE",
    "Firmware",
    "Mlx5Device",
    "Mlx5Queue",
    "Nic",
    "NicConfig",
    "Object",
    "Parts",
    "Plan",
    "Register",
    "RegularDoorbell",
    "Rings",
    "SharedUars",
    "Uar",
    "announce",
    "commands",
    "formats",
    "library",
    "objects",
    "ports",
    "record_fields",
    "ruled_out",
    "syndromes",
    "sysfs",
    "terms",
    "topology",
    "wire",
]
