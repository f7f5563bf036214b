"""Builds the double, lays out its sysfs tree, and gives the environment that puts a new process on it.

    if remedy := missing():
        missing_tool(remedy)
    double = Double(tmp_path, {"mlx5_0": [Port(state="down"), roce("10.0.0.1")]}, memory_limit=1 << 20)
    double.run([sys.executable, "-c", ...])  # or subprocess.Popen(..., env=os.environ | double.env)
    assert double.log("modify_qp")[1]["path_mtu"] == 3 and not double.leaks()

    with private_network():  # raw packet queues on this port send to `far`, and receive what is sent there
        double = Double(tmp_path, {"mlx5_0": [roce(interface="near")]})

`devices` maps names to their ports; the default is mlx5_0 with one InfiniBand port. Processes reach each other if they
share `fabric`, a folder: by default, those of one Double do. `set_state` changes a port under running processes.
Tests may add files under `double.sysfs`. The other knobs are the variables DOUBLE_<KNOB>, which a process may change
as it runs:

    doorbell_pages=N   a context gets N doorbell pages, then EPERM. libmlx5 takes one at open, and one for every two
                       queues or thread domains. With 0 no queue can be made; with 1, only if blueflame=False
    blueflame=False    bf.size is 0
    memory_limit=N     registering host memory past N bytes in a process fails with ENOMEM
    dmabuf=False       ibv_reg_dmabuf_mr fails with EOPNOTSUPP, and a umem by dma-buf with EPROTONOSUPPORT
    dmabuf_umem=False  only the umem does, as before Linux 6.1
    peer_memory=False  registering a GPU pointer, as an MR or a umem, fails with EFAULT
    atomics=False      the device reports no atomics, and fails those that it is asked to send or serve
    ece=OPTIONS        the card has ECE. A new QP offers these options if asked, and accepts only these
    data_direct=PATH   mlx5dv_get_data_direct_sysfs_path gives this, and mlx5dv_reg_dmabuf_mr may ask for Data Direct.
                       Only dlsym finds these two
    permitted=False    opening the device fails with EACCES
    fail=N             the process's Nth command fails with EIO, or a firmware command with EREMOTEIO and a status.
                       "create_qp:2" or "INIT2RTR_QP:1" counts only that command. Releases are not counted, nor is
                       describe_device, libmlx5's own query as it opens. The count restarts when the variable changes
    net_raw=False      raw packet queues and flows fail with EPERM, as without CAP_NET_RAW
    inline_header=False  a frame's first 18 bytes need not be in its send entry
    flow_counters=False  ibv_create_counters fails with EOPNOTSUPP
    devx=False         no context has DEVX, and mlx5dv_open_device fails if it asks for it
    real_time=True     a completion queue that asks only for wall-clock stamps gets seconds << 32 | nanoseconds.
                       Other stamps are cycles of 156.25 MHz
    wait_on_time=True  raw packet queues take WAIT entries, in the format of their completion queue's stamps
    clock_offset=N     the card's clock is N nanoseconds ahead of CLOCK_REALTIME
    real_time_offset=N  its real-time clock is N nanoseconds ahead of Linux's counter
    free_running=False  on RoCE, CREATE_QP refuses the timestamp format 0, and the capabilities say so
    raw_clock=False    the raw clock's page is withheld, as by a kernel with 64 KiB pages
    ptp=False          there is no /dev/ptp7
    refused_wait=N     a WAIT entry with that condition fails; with ignored_wait=N, it does not wait
    switchdev=True     mlx5dv_query_port says that each port is a vport of the card's switch
    trace=True         also log each doorbell and each send entry

Each line of the log has `pid` and `event`. A command (reg_mr, create_cq, create_qp, modify_qp, alloc_uar, ...) adds its
attributes, `errno`, `why` if it failed, and the process's live contexts, pds, mrs, cqs, qps, uars, flows,
counters, matchers, umems, devx_objects, ahs and channels. A firmware command is logged as the verb that does the same,
and adds `command` (such as RST2INIT_QP), its mailboxes `in` and `out` in hex, and `status` if it failed. `close` counts
what its context still held. `dropped` and `queue_error` say `why` a transfer failed. `stray_doorbell` named a queue
that its page never had, or an index that the record never reached.

Only DEVX can place rings and records in GPU memory. The double learns which memory a dma-buf is by watching CUDA export
it; a stand-in GPU tells it through card/exports.cpp. card/firmware.hpp says how to add firmware commands.

Unlike a card, the double does not keep registered pages alive, stops serving while its process is stopped, and lets a
doorbell start the other queues of the same page. What it writes on errors is our reading of the specification.
Linux and other processes still see the frames that a flow takes, and no frame loops back.
"""

import ctypes.util
import fcntl
import functools
import hashlib
import ipaddress
import json
import os
import shutil
import socket
import struct
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
KNOBS = {"doorbell_pages", "memory_limit", "fail", "trace", "real_time", "wait_on_time", "clock_offset", "ece"}
KNOBS |= {"real_time_offset", "refused_wait", "ignored_wait", "data_direct"}
SWITCHES = {"blueflame", "dmabuf", "peer_memory", "atomics", "permitted"}
SWITCHES |= {"net_raw", "inline_header", "flow_counters", "devx", "dmabuf_umem", "free_running", "raw_clock", "ptp"}
KNOBS |= {"switchdev"}
STATES = {"down": 1, "init": 2, "armed": 3, "active": 4}
SIOCGIFMTU, SIOCGIFHWADDR = 0x8921, 0x8927
EMPTY, UNREADABLE = "empty", "unreadable"  # entries of a GID table; querying them gives ENODATA and EINVAL


@dataclass(frozen=True)
class Port:
    link: str = "infiniband"  # or "ethernet"
    state: str = "active"
    mtu: int = 4096
    gids: tuple | None = None  # (address, "v1" or "v2"), EMPTY or UNREADABLE; by default the link-local ones
    pkeys: tuple = (0xFFFF,)
    lid: int | None = None  # by default the port's place among all, from 1
    interface: str | None = None  # carries an Ethernet port's frames; it must be in the caller's network namespace


def roce(*addresses, mtu=1024, **more):
    """An Ethernet port with the table that Linux makes: link-local and then each address, in both versions."""
    gids = [(address, version) for address in ("fe80::1", *addresses) for version in ("v1", "v2")]
    return Port("ethernet", mtu=mtu, gids=(*gids, EMPTY, EMPTY), **more)


@functools.cache
def missing():
    """What to install before the double can run, or None."""
    if not (ctypes.util.find_library("ibverbs") and ctypes.util.find_library("mlx5")):
        return "the ConnectX double needs rdma-core's libraries: apt install libibverbs1 ibverbs-providers"
    if not shutil.which("g++") or not Path("/usr/include/rdma/mlx5-abi.h").exists():
        return "the ConnectX double needs a compiler and the kernel's headers: apt install g++ linux-libc-dev"
    return None


def cache():
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpunetio-double"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def compiled(name, sources, *flags):
    """Compiles the .cpp files among `sources` as one unit, unless that has been done."""
    digest = hashlib.sha256(b"\0".join(path.read_bytes() for path in sources))
    digest.update(repr(flags).replace(str(HERE), "").encode())
    target = cache() / f"{digest.hexdigest()[:16]}-{name}"
    with open(f"{target}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            unit = "".join(f'#include "{path}"\n' for path in sources if path.suffix == ".cpp")
            command = ["g++", "-std=c++17", "-O1", "-Wall", "-x", "c++", "-", "-o", f"{target}.new", *flags]
            subprocess.run(command, input=unit, text=True, check=True)
            os.replace(f"{target}.new", target)
    return target


@functools.cache
def library():
    # It brings its own C++ runtime, so as not to choose one for the programs that it is loaded into.
    flags = ["-shared", "-fPIC", "-pthread", "-U_FORTIFY_SOURCE", "-static-libstdc++", "-static-libgcc", "-ldl"]
    exports = f"-Wl,--version-script={HERE / 'card' / 'exports.map'}"
    return compiled("double.so", sorted((HERE / "card").iterdir()), *flags, exports)


@functools.cache
def mock_cuda():
    """A process that loads this finds it as libcuda.so.1 from then on."""
    return compiled(
        "cuda.so", [HERE / "mock_cuda.cpp"], "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic"
    )


def write_files(folder, files):
    for name, text in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as new:
            new.write(f"{text}\n")
        os.replace(new.name, path)  # a running double never reads half a file


def state_files(state):
    physical = "3: Disabled" if state == "down" else "5: LinkUp"
    return {"state": f"{STATES[state]}: {state.upper()}", "phys_state": physical}


def interface_files(name):
    def ask(request):
        with socket.socket(socket.AF_UNIX) as any_socket:
            return fcntl.ioctl(any_socket, request, struct.pack("40s", name.encode()))[16:]

    (mtu,) = struct.unpack_from("i", ask(SIOCGIFMTU))
    address = ask(SIOCGIFHWADDR)[2:8].hex(":")
    return {"ifindex": socket.if_nametoindex(name), "mtu": mtu, "address": address, "type": 1, "operstate": "up"}


def port_files(port, place):
    ethernet = {"infiniband": False, "ethernet": True}[port.link]
    local = f"fe80::200:0:0:{place:x}"
    gids = port.gids if port.gids is not None else [(local, "v1"), (local, "v2") if ethernet else EMPTY]
    lid = port.lid if port.lid is not None else 0 if ethernet else place
    files = state_files(port.state) | {
        "link_layer": "Ethernet" if ethernet else "InfiniBand",
        "lid": hex(lid),
        "rate": "100 Gb/sec (4X EDR)",
        "double/mtu": [256, 512, 1024, 2048, 4096].index(port.mtu) + 1,  # Linux has no files for these three
        "double/gids": len(gids),
        "double/pkeys": len(port.pkeys),
        "hw_counters/out_of_buffer": 0,
    }
    if port.interface:
        files["double/interface"] = port.interface
    files |= {f"pkeys/{index}": f"{pkey:#06x}" for index, pkey in enumerate(port.pkeys)}
    for index, entry in enumerate(gids):
        if entry == EMPTY:
            files[f"gids/{index}"] = bytes(16).hex(":", 2)
        elif entry != UNREADABLE:
            address, version = entry
            packed = ipaddress.IPv6Address(address if ":" in address else f"::ffff:{address}").packed
            files[f"gids/{index}"] = packed.hex(":", 2)
            files[f"gid_attrs/types/{index}"] = {"v1": "IB/RoCE v1", "v2": "RoCE v2"}[version]
            if ethernet:
                files[f"gid_attrs/ndevs/{index}"] = port.interface or "lo"
    return files


class Double:
    def __init__(self, folder, devices=None, *, fabric=None, **knobs):
        if unknown := knobs.keys() - KNOBS - SWITCHES:
            raise TypeError(f"the double has no knob {min(unknown)!r}; it has {sorted(KNOBS | SWITCHES)}")
        folder = Path(folder).resolve()
        self.sysfs, self.log_path = folder / "sys", folder / "double.log"
        self.fabric = Path(fabric or folder / "fabric")
        self.fabric.mkdir(parents=True, exist_ok=True)
        self.describe({"mlx5_0": [Port()]} if devices is None else devices)
        self.env = {
            "LD_PRELOAD": f"{library()} {os.environ.get('LD_PRELOAD', '')}".strip(),
            "SYSFS_PATH": str(self.sysfs),
            "DOUBLE_FABRIC": str(self.fabric),
            "DOUBLE_LOG": str(self.log_path),
            "RDMAV_DRIVERS": "mlx5",  # for machines that have the libraries but no /etc/libibverbs.d
        }
        for name, value in knobs.items():
            if value is not None:
                self.env[f"DOUBLE_{name.upper()}"] = str(int(value) if isinstance(value, bool) else value)

    def describe(self, devices):
        verbs, place = self.sysfs / "class/infiniband_verbs", 0
        write_files(verbs, {"abi_version": 6})
        for index, (name, ports) in enumerate(devices.items()):
            write_files(verbs / f"uverbs{index}", {"ibdev": name, "abi_version": 1, "dev": "1:3"})
            device = self.sysfs / "class/infiniband" / name
            files = {
                "node_type": "1: CA",
                "node_guid": f"0200:0000:0000:{index + 1:04x}",
                "fw_ver": "20.39.1002",
                "device/vendor": "0x15b3",
                "device/device": "0x101b",
                "device/modalias": "pci:v000015B3d0000101Bsv000015B3sd00000007bc02sc07i00",
                f"device/infiniband_verbs/uverbs{index}/ibdev": name,
            }
            write_files(device, files)
            for number, port in enumerate(ports, 1):
                place += 1
                write_files(device / f"ports/{number}", port_files(port, place))
                if port.interface:
                    self.add_interface(device, number, port.interface)

    def add_interface(self, device, port, name):
        folder = device / "device/net" / name
        write_files(folder, interface_files(name) | {"dev_port": port - 1})
        links = {
            folder / "device": device / "device",
            device / "device/infiniband" / device.name: device,
            self.sysfs / "class/net" / name: folder,
        }
        for link, target in links.items():
            link.parent.mkdir(exist_ok=True)
            if not link.exists():
                link.symlink_to(target)

    def set_state(self, state, device="mlx5_0", port=1):
        """Running processes notice within 50 ms, and raise the port's event."""
        write_files(self.sysfs / f"class/infiniband/{device}/ports/{port}", state_files(state))

    def run(self, command, env=None, timeout=120, **more):
        """Runs a command on the double, and captures its output."""
        env = os.environ | self.env | (env or {})
        return subprocess.run(command, env=env, timeout=timeout, capture_output=True, text=True, **more)

    def log(self, *events):
        """The lines of those events, or all, oldest first."""
        lines = self.log_path.read_text().splitlines() if self.log_path.exists() else []
        return [line for line in map(json.loads, lines) if not events or line["event"] in events]

    def leaks(self):
        """The closes that left objects behind, and the last word of each process that left a context open."""
        lines = [line for line in self.log() if "contexts" in line]
        closes = [line for line in lines if line["event"] == "close"]
        last = {line["pid"]: line for line in lines}
        kinds = "pds", "mrs", "cqs", "qps", "counters", "matchers", "umems", "devx_objects", "ahs"
        left_behind = [line for line in closes if any(line[kind] for kind in kinds)]
        return left_behind + [line for line in last.values() if line["contexts"] or line.get("channels")]
