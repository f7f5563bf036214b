"""The guest's kernel and initial file system, made from Debian's packages. Nothing is installed on the host."""

import fcntl
import lzma
import os
import platform
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

# The newest first. Each only names the package that holds a kernel.
KERNELS = ("linux-image-6.12-amd64", "linux-image-amd64")
MODULES = ("virtio_pci", "virtio_console", "9pnet_virtio", "9p", "overlay", "veth", "crc32_generic", "rdma_rxe")
SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
PACKAGES = {
    "qemu-system-x86": "qemu-system-x86_64",
    "busybox-static": "/usr/share/doc/busybox-static",
    "iproute2": "rdma",
    "ibverbs-providers": "/etc/libibverbs.d/rxe.driver",
    "ibverbs-utils": "ibv_rc_pingpong",
    "perftest": "ib_write_bw",
    "python3-pyverbs": "/usr/lib/python3/dist-packages/pyverbs",
}


class LabError(Exception):
    """The lab itself failed, as opposed to the command that it ran."""


def find(program):
    return shutil.which(program, path=f"{os.environ.get('PATH', '')}:{SYSTEM_PATH}")


def can_emulate():
    return platform.machine() == "x86_64" and find("dpkg-deb") is not None


def missing():
    """What to do before the guest can boot, or None."""
    if not can_emulate():
        return "The Soft-RoCE guest runs this machine's own programs, and needs Debian on x86-64."
    if absent := [name for name, sign in PACKAGES.items() if not (os.path.exists(sign) or find(sign))]:
        return f"The Soft-RoCE guest needs more packages: apt install --no-install-recommends {' '.join(absent)}"
    if not (any(cache().glob("*/vmlinuz")) or _kernel_package()):
        return f"The Soft-RoCE guest needs one of {', '.join(KERNELS)} in apt's lists: run apt-get update."
    return None


def kernel():
    """A folder with `vmlinuz` and `modules/`, whose names sort in the order of loading. Fetched once."""
    cache().mkdir(parents=True, exist_ok=True)
    with open(cache() / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if found := sorted(cache().glob("*/vmlinuz")):
            return found[-1].parent
        package = _kernel_package()
        with tempfile.TemporaryDirectory(dir=cache()) as scratch:
            run(["apt-get", "download", package], cwd=scratch)
            run(["dpkg-deb", "--extract", *Path(scratch).glob("*.deb"), "all"], cwd=scratch)
            kept = Path(scratch, "kept")
            (kept / "modules").mkdir(parents=True)
            next(Path(scratch).glob("all/**/vmlinuz*")).rename(kept / "vmlinuz")
            for index, (name, code) in enumerate(_modules(Path(scratch, "all")).items()):
                (kept / "modules" / f"{index:02}-{name}.ko").write_bytes(code)
            return kept.rename(cache() / package)


def initramfs(kernel_folder, scratch):
    root, archive = scratch / "initramfs", scratch / "initramfs.cpio"
    shutil.copytree(kernel_folder / "modules", root / "modules")
    shutil.copy(find("busybox"), root / "busybox")
    shutil.copy(Path(__file__).with_name("init.sh"), root / "init")
    (root / "init").chmod(0o755)
    names = "".join(f"{path.relative_to(root)}\n" for path in sorted(root.rglob("*")))
    archive.write_bytes(run([root / "busybox", "cpio", "-o", "-H", "newc"], cwd=root, input=names.encode()))
    return archive


def cache():
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gpunetio-guest").absolute()


def _kernel_package():
    for name in KERNELS:
        listed = subprocess.run(["apt-cache", "depends", name], capture_output=True, text=True, check=False).stdout
        if package := re.search(r": (linux-image-\d\S+)", listed):
            return package[1]
    return None


def _modules(unpacked):
    """MODULES, each after those that it depends on. One that has no file is built into the kernel."""
    files = {path.name.partition(".")[0].replace("-", "_"): path for path in unpacked.rglob("*.ko*")}
    ordered = {}

    def add(name):
        if name in files and name not in ordered:
            code = files[name].read_bytes()
            code = lzma.decompress(code) if files[name].suffix == ".xz" else code
            for needed in re.search(rb"\0depends=([^\0]*)", code)[1].decode().split(","):
                add(needed.replace("-", "_"))
            ordered[name] = code

    for name in MODULES:
        add(name)
    return ordered


def run(command, **keywords):
    result = subprocess.run(command, capture_output=True, timeout=600, check=False, **keywords)
    if result.returncode:
        raise LabError(f"`{' '.join(map(str, command))}` failed:\n{result.stderr.decode(errors='replace')}")
    return result.stdout
