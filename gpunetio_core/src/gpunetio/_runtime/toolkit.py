"""Where CUDA's own headers are, such as cuda_fp16.h and CUB."""

import contextlib
from pathlib import Path


def toolkit_includes() -> list[Path]:
    """Those of the folders that are installed."""
    try:
        from cuda import pathfinder
    except ImportError:
        return []
    found = []
    for library in ("cudart", "cccl"):
        with contextlib.suppress(RuntimeError):
            found.append(pathfinder.find_nvidia_header_directory(library))
    return [Path(folder) for folder in found if folder]
