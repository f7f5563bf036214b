"""The kernels behind a team's calls from Python."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpunetio import rdma
from gpunetio._core.kernels.compile import compile
from gpunetio._core.kernels.module import Module

SOURCES = sorted(Path(__file__).with_name("kernels").glob("*.cu"))


def load(device: rdma.Device, *, with_network: bool) -> Module:
    """All at once, since no module loads beside a kernel that waits. The compilers run side by side."""

    def build(source: Path) -> Module:
        return compile(source, device, defines={"GPUNETIO_TEAM_NETWORK": with_network})

    with ThreadPoolExecutor(len(SOURCES)) as pool:
        return Module({name: module[name] for module in pool.map(build, SOURCES) for name in module})
