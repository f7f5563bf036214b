"""What NIXL's GPUNetIO plugin, which is linked against the real SDK, imports from it. Run this to record it anew."""

import importlib.metadata
import json
from pathlib import Path

WHEEL, VERSION = "nixl-cu13", "1.5.2"
PLUGIN = "nixl_cu13.libs/nixl/libplugin_GPUNETIO.so"
RECORDING = Path(__file__).with_suffix(".json")


def missing():
    try:
        importlib.metadata.version("pyelftools")
        if importlib.metadata.version(WHEEL) == VERSION:
            return None
    except importlib.metadata.PackageNotFoundError:
        pass
    return f"needs NIXL's plugin: pip install --no-deps {WHEEL}=={VERSION} pyelftools"


def read():
    """The names, by soname and then by symbol version."""
    from elftools.elf.elffile import ELFFile

    with open(importlib.metadata.distribution(WHEEL).locate_file(PLUGIN), "rb") as file:
        section = ELFFile(file).get_section_by_name
        needed = [tag.needed for tag in section(".dynamic").iter_tags("DT_NEEDED") if tag.needed.startswith("libdoca")]
        origins = {
            version["vna_other"]: (library.name, version.name)
            for library, versions in section(".gnu.version_r").iter_versions()
            for version in versions
        }
        # An import with no version names no library, so it is from the one that has no versions.
        (unversioned,) = set(needed) - {library for library, _ in origins.values()}
        imports, indices = {library: {} for library in needed}, section(".gnu.version")
        for place, symbol in enumerate(section(".dynsym").iter_symbols()):
            if symbol.name.startswith("doca_") and symbol["st_shndx"] == "SHN_UNDEF":
                library, version = origins.get(indices.get_symbol(place)["ndx"], (unversioned, ""))
                imports[library].setdefault(version, []).append(symbol.name)
    return {library: {key: sorted(names) for key, names in sorted(by.items())} for library, by in imports.items()}


def recorded():
    return json.loads(RECORDING.read_text())


if __name__ == "__main__":
    RECORDING.write_text(json.dumps(read(), indent=1) + "\n")
