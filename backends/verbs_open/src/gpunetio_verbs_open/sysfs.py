"""What Linux says about RDMA cards, with no library loaded."""

import os
from pathlib import Path


def rdma_devices() -> list[str]:
    root = Path(os.environ.get("SYSFS_PATH", "/sys"))  # libibverbs honours the same variable
    return sorted(path.name for path in root.glob("class/infiniband/*"))
