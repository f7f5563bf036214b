"""Builds the stand-in SDK, lays out a folder of its libraries, and reads what it logged.

    if remedy := double.missing():
        missing_tool(remedy)
    sdk = StandIn(tmp_path / "sdk", version="3.2.0118", without=["doca_verbs_qp_init_attr_set_send_dbr_mode"])
    Double(tmp_path).run([sys.executable, "-c", ...], sdk.env)
    assert sdk.log("doca_verbs_qp_create") and not sdk.violations() and not sdk.leaks()

`path` is the folder. `env` names it in DOCA_SDK_LIB_PATH; `knobs` is the rest of `env`, for a test that has the
folder found in another way. A process keeps the first libraries that it loads. These arguments shape the folder:

    version="3.3.0109"         what doca_version_runtime returns
    without=[SYMBOL, ...]      dlsym does not find these
    without_library=NAME       that one of LIBRARIES is not there
    missing_dependency=NAME    that one needs libabsent.so.2, which is nowhere
    suffix=".so"               the files' names end so; their sonames still end in .so.2

The other knobs are the variables STAND_IN_<KNOB>, which a process may change as it runs:

    card_supported=False       making a context gives NOT_SUPPORTED
    dedicated_uar=False        a doorbell page of type 2 gives DRIVER
    no_record=False            making a queue pair with no doorbell record gives NOT_SUPPORTED
    dmabuf=False               doca_gpu_dmabuf_fd and doca_umem_gpu_create give NOT_SUPPORTED
    fail=N                     the process's Nth call that returns a status gives DRIVER; "doca_uar_create:2" counts
                               only that function, and "doca_uar_create" fails its every call. A release that fails has
                               still released. The count restarts when the variable changes

Each line of the log has `pid`, `call` and `error`, and what the call was given. It may add `made` or `destroyed`, a
kind of `object`; `violation`, a mistake of the caller's; or `why`, a refusal that is no mistake.

It has only the calls of reliable connections in the caller's own memory, and makes them by DEVX, so the double's knobs
and log apply too. doca_umem_gpu_create goes only by dma-buf, and doca_umem_create by address. It records an ordering
semantic and a congestion group, but delivers in order and at one pace whatever they say.
"""

import functools
import json
import re
from pathlib import Path

from backends.verbs_open.tests.double import compiled

SOURCES = Path(__file__).resolve().parent / "sdk"
LIBRARIES = {  # each needs the one before
    "libdoca_common": ["objects.cpp", "common.cpp"],
    "libdoca_verbs": ["attributes.cpp", "queues.cpp", "transitions.cpp"],
    "libdoca_gpunetio": ["gpunetio.cpp"],
}
SWITCHES = {"card_supported", "dedicated_uar", "no_record", "dmabuf"}
DESCRIPTIONS = dict(re.findall(r'"(DOCA_\w+)", "(.*)"', (SOURCES / "common.cpp").read_text()))  # by the error's name
VERSION_SLOT = b"STAND-IN VERSION, WHICH lab.py REPLACES"
SPARE_DEPENDENCY, ABSENT_DEPENDENCY = "libresolv.so.2", "libabsent.so.2"


@functools.cache
def built():
    """Each library's bytes, by name."""
    shared, files = [*sorted(SOURCES.glob("*.hpp")), SOURCES / "exports.map"], {}
    # Unique symbols would keep a library loaded after dlclose, which nothing does to the real ones.
    flags = ["-O0", "-s", "-shared", "-fPIC", "-fno-gnu-unique", "-pthread", "-x", "none"]
    flags += [f"-Wl,--version-script={SOURCES / 'exports.map'}", "-Wl,--no-as-needed", f"-l:{SPARE_DEPENDENCY}", "-ldl"]
    for name, own in LIBRARIES.items():
        sources, earlier = [*shared, *(SOURCES / file for file in own)], map(str, files.values())
        files[name] = compiled(f"{name}.so", sources, *flags, f"-Wl,-soname,{name}.so.2", *earlier)
    return {name: file.read_bytes() for name, file in files.items()}


def renamed(image, old, new):
    """The loader's table of names comes before any other use of one."""
    return image.replace(f"\0{old}\0".encode(), f"\0{new}\0".encode(), 1)


class StandIn:
    def __init__(
        self,
        folder,
        *,
        version="3.3.0109",
        without=(),
        without_library=None,
        missing_dependency=None,
        suffix=".so.2",
        **knobs,
    ):
        if unknown := knobs.keys() - SWITCHES - {"fail"}:
            raise TypeError(f"the stand-in has no knob {min(unknown)!r}; it has fail and {sorted(SWITCHES)}")
        if unknown := {without_library, missing_dependency} - {None, *LIBRARIES}:
            raise ValueError(f"the stand-in has no library {min(unknown)!r}; it has {list(LIBRARIES)}")
        if len(version.encode()) > len(VERSION_SLOT):
            raise ValueError(f"a version has at most {len(VERSION_SLOT)} bytes")
        images = dict(built())
        for symbol in without:
            if not any(f"\0{symbol}\0".encode() in image for image in images.values()):
                raise ValueError(f"the stand-in has no symbol {symbol!r} to leave out")
            images = {name: renamed(image, symbol, symbol.upper()) for name, image in images.items()}
        if missing_dependency:
            images[missing_dependency] = renamed(images[missing_dependency], SPARE_DEPENDENCY, ABSENT_DEPENDENCY)
        images.pop(without_library, None)

        folder = Path(folder).resolve()
        self.path, self.log_path = folder / "lib", folder / "stand_in.log"
        self.path.mkdir(parents=True)
        for name, image in images.items():
            versioned = image.replace(VERSION_SLOT, version.encode().ljust(len(VERSION_SLOT), b"\0"))
            (self.path / f"{name}{suffix}").write_bytes(versioned)
        self.knobs = {"STAND_IN_LOG": str(self.log_path)} | self.variables(**knobs)
        self.env = {"DOCA_SDK_LIB_PATH": str(self.path)} | self.knobs

    @staticmethod
    def variables(**knobs):
        return {
            f"STAND_IN_{name.upper()}": str(int(value) if isinstance(value, bool) else value)
            for name, value in knobs.items()
            if value is not None
        }

    def log(self, *calls):
        """The lines of those calls, or all, oldest first."""
        lines = self.log_path.read_text().splitlines() if self.log_path.exists() else []
        return [line for line in map(json.loads, lines) if not calls or line["call"] in calls]

    def violations(self):
        return [f"{line['call']}: {line['violation']}" for line in self.log() if "violation" in line]

    def leaks(self, *, exited_only=False):
        """The lines that made the objects which still live. `exited_only` forgives a process that was killed."""
        live, exited = {}, set()
        for line in self.log():
            if "made" in line:
                live[line["pid"], line["object"]] = line
            elif "destroyed" in line:
                live.pop((line["pid"], line["object"]), None)
            elif line["call"] == "unload":
                exited.add(line["pid"])
        return [line for line in live.values() if not exited_only or line["pid"] in exited]
