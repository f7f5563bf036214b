"""This backend's lines of `gpunetio doctor`: how GPUs reach each other, and how files reach them."""

import itertools
import os
import tempfile
from collections.abc import Iterator

from gpunetio import Unavailable
from gpunetio.backend import Executor, Finding, Request
from gpunetio_dma.config import Files
from gpunetio_dma.local import cufile, storage

_NO_ACCESS = (
    "dma's copies between them go through host memory, and p2p cannot join them",
    "Choose GPUs that `nvidia-smi topo -p2p r` marks OK. A virtual machine or the IOMMU may be in the way.",
)
_NO_ATOMICS = (
    "dma copies between them directly, but p2p cannot join them",
    "Choose GPUs that NVLink joins (`nvidia-smi topo -p2p a`), or use verbs_open between these.",
)
_LOAD_MODULE = "For transfers straight from a disk, install nvidia-fs and run `modprobe nvidia_fs`."
_FIND_PATH = "Keep files on storage that `gdscheck -p` lists as supported. A container needs /dev/nvidia-fs*."
_ASK_CUFILE = (
    f"Set {cufile.LOG_VARIABLE} to a file for cuFile's own account, and run `gdscheck -p`. "
    "It needs a file system that it supports, and in a container /run/udev."
)


def findings(request: Request) -> Iterator[Finding]:
    if request.executor.gpu is not None:
        yield from _peers(request.executor)
    yield _files(request.executor, request.config.files)


def links(executor: Executor) -> dict[tuple[int, int], tuple[bool, bool]]:
    """For each pair of GPUs, whether both directions have peer access, and whether both have atomics."""
    from cuda.bindings import driver

    from gpunetio_dma import gpus

    atomics = driver.CUdevice_P2PAttribute.CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED
    found = {}
    for pair in itertools.combinations(range(gpus.count(executor)), 2):
        ways = pair, pair[::-1]
        access = all(gpus.call(executor, driver.cuDeviceCanAccessPeer, *way) for way in ways)
        found[pair] = (
            access,
            access and all(gpus.call(executor, driver.cuDeviceGetP2PAttribute, atomics, *way) for way in ways),
        )
    return found


def _peers(executor: Executor) -> Iterator[Finding]:
    found = links(executor)
    for link, lack, (effect, remedy) in (
        ((False, False), "No peer access", _NO_ACCESS),
        ((True, False), "Peer access without atomics", _NO_ATOMICS),
    ):
        if pairs := ", ".join(f"{one} and {other}" for one, other in found if found[one, other] == link):
            yield Finding("peer access", "warning", f"{lack} between GPUs {pairs}: {effect}.", remedy)
    if not found:
        yield Finding("peer access", "ok", "Only one GPU is visible.")
    elif all(atomics for _, atomics in found.values()):
        yield Finding("peer access", "ok", "Every pair of GPUs has peer access and atomics.")


def _files(executor: Executor, choice: Files) -> Finding:
    if executor.gpu is None:
        if choice == "cufile":
            return Finding("cuFile", "failure", f"It needs a GPU. {storage.ON_CPU}", "Set files = 'auto'.")
        return Finding("cuFile", "ok", f"Not in use. {storage.ON_CPU}")
    if choice == "pinned":
        return Finding("cuFile", "ok", f"Not in use. {storage.BY_CONFIG}")
    try:
        library = cufile.load()
    except Unavailable as error:
        return _unusable(choice, str(error), "Or set files = 'auto'." if choice == "cufile" else "")
    tried: list[Finding] = []
    executor.after_kernels(lambda: tried.append(_try_a_file(library, executor, choice)))
    return tried[0] if tried else Finding("cuFile", "warning", storage.POSTPONED, "Ask again when it has ended.")


def _try_a_file(library: cufile.CuFile, executor: Executor, choice: Files) -> Finding:
    """In the current folder if it can, since the answer depends on the file system."""
    folder = os.getcwd() if os.access(".", os.W_OK) else tempfile.gettempdir()
    refusal = indirect = ""
    try:
        library.open(executor, keep_log=False)
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".gpunetio-") as file:
            _, deregister = library.register_file(executor, file.fileno())
            deregister()
            indirect = library.why_not_direct(file.fileno())
    except (Unavailable, OSError) as error:
        refusal = str(error)
    has_module = cufile.has_nvidia_fs()
    subject = f"{library.title(executor)}, {'with' if has_module else 'without'} nvidia-fs,"
    if refusal:
        remedy = _ASK_CUFILE if has_module else f"{_LOAD_MODULE} {_ASK_CUFILE}"
        return _unusable(choice, f"{subject} registers no file in {folder}. {refusal}", remedy)
    detail = f"{subject} registers a file in {folder}."
    if not indirect:
        return Finding("cuFile", "ok", f"{detail} It has a direct path from there.")
    remedy = _FIND_PATH if has_module else _LOAD_MODULE
    if choice == "auto":
        return _unusable(choice, f"{detail} {indirect}", remedy)
    detail += f" {indirect} Your own CUDA calls can block its copies."
    return Finding("cuFile", "warning", detail, f"{remedy} Or set files = 'auto'.")


def _unusable(choice: Files, why: str, remedy: str) -> Finding:
    """It is optional, unless the config or a loaded nvidia-fs shows that someone wants it."""
    if choice == "cufile":
        return Finding("cuFile", "failure", why, remedy)
    detail = f"Files go through pinned memory. {why}"
    if cufile.has_nvidia_fs():
        return Finding("cuFile", "warning", detail, remedy)
    return Finding("cuFile", "ok", f"{detail} {remedy}".rstrip())
