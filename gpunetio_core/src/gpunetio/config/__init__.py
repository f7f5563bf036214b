"""Settings: keyword arguments, then GPUNETIO_* variables, then gpunetio.toml, then defaults."""

from gpunetio.config.model import Config, FamilyConfig, Section
from gpunetio.config.settings import Settings

__all__ = ["Config", "FamilyConfig", "Section", "Settings"]
