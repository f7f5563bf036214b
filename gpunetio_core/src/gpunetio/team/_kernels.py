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
        # These two serve only ranks on one host, and never post.
        has_network = with_network and source.stem not in ("packets", "direct")
        # Over a network, a build that takes a third of the time costs no speed that shows.
        options = ["-split-compile=4", *["-Ofc=min"] * has_network]
        return compile(source, device, defines={"GPUNETIO_TEAM_NETWORK": has_network}, options=options)

    with ThreadPoolExecutor(len(SOURCES)) as pool:
        kernels = Module({name: module[name] for module in pool.map(build, SOURCES) for name in module})
    for kernel in (kernels.short_all_reduce, kernels.long_all_reduce, kernels.reduction, kernels.move):
        kernel._starts_early = (device._executor.architecture or 0) >= 90
    return kernels
