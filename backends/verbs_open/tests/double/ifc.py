"""Reads and writes firmware commands by the field names of mlx5_ifc.h.

mlx5_ifc.json holds the offsets and widths, in bits. It was recorded by `python ifc.py HEADER...` from mlx5_ifc.h and
mlx5_prm.h of the wheel nvidia-nvshmem-cu13 3.9.1, and from the Linux driver's mlx5_ifc.h in MLNX_OFED 25.10, which has
the fields of ECE. A field about which they disagree is left out.
"""

import functools
import json
import math
import re
import sys
from pathlib import Path

RECORDED = Path(__file__).with_name("mlx5_ifc.json")
OPCODES = {
    "query_hca_cap": 0x100,
    "create_cq": 0x400,
    "create_qp": 0x500,
    "rst2init_qp": 0x502,
    "init2rtr_qp": 0x503,
    "rtr2rts_qp": 0x504,
    "qp_2err": 0x507,
    "qp_2rst": 0x50A,
    "query_qp": 0x50B,
    "alloc_transport_domain": 0x816,
    "create_tir": 0x900,
    "create_sq": 0x904,
    "modify_sq": 0x905,
    "query_sq": 0x907,
    "create_rq": 0x908,
    "modify_rq": 0x909,
    "create_tis": 0x912,
    "alloc_flow_counter": 0x939,
    "query_flow_counter": 0x93B,
}
STRUCTS = [f"{command}_{half}" for command in OPCODES for half in ("in", "out")]
STRUCTS += ["qpc", "ads", "cqc", "cmd_hca_cap", "roce_cap", "atomic_caps", "sqc", "rqc", "wq", "tirc", "tisc"]


def parse(text):
    """For each of STRUCTS, its bits and its fields: offset, width, and the name of the field's struct if it is one."""
    text = re.sub(r"/\*.*?\*/|//[^\n]*", "", text, flags=re.DOTALL)
    declared = re.findall(r"(struct|union) mlx5_ifc_(\w+)_bits \{(.*?)\n\};", text, re.DOTALL)
    bodies = {name: (kind, body) for kind, name, body in declared}
    member = re.compile(r"(?:u8|uint8_t|(?:struct|union) mlx5_ifc_(\w+)_bits)\s+(\w+)((?:\[\w*\])*);")

    def lay_out(struct):
        kind, body = bodies.get(struct, ("struct", ""))  # Linux keeps some capabilities in other headers
        bits, fields = 0, {}
        for inner, name, lengths in member.findall(body):
            count = math.prod(int(length or "0", 0) for length in re.findall(r"\[(\w*)\]", lengths))
            width = count * (lay_out(inner)["bits"] if inner else 1)
            if width and not name.startswith("reserved"):
                fields[name] = [bits if kind == "struct" else 0, width, *([inner] if inner in STRUCTS else [])]
            bits = bits + width if kind == "struct" else max(bits, width)
        return {"bits": bits, "fields": fields}

    return {struct: lay_out(struct) for struct in STRUCTS if struct in bodies}


@functools.cache
def recorded():
    return json.loads(RECORDED.read_text())


@functools.cache
def fields(struct):
    """The offset and width of each field, with those of inner structs as "qpc.primary_address_path.rlid"."""
    found = {}
    for name, (offset, width, *inner) in recorded()[struct]["fields"].items():
        if inner:
            found |= {f"{name}.{part}": (offset + at, bits) for part, (at, bits) in fields(*inner).items()}
        else:
            found[name] = offset, width
    return found


def leaves(struct):
    """The same by each field's own name. Of two with one name, as in a QP's two paths, it has the first."""
    return {name.rpartition(".")[2]: field for name, field in reversed(fields(struct).items())}


def size(struct):
    return recorded()[struct]["bits"] // 8


def encode(struct, values):
    number, bits = 0, 8 * size(struct)
    for name, value in values.items():
        offset, width = fields(struct)[name]
        assert 0 <= value < 1 << width, name
        number |= value << (bits - offset - width)
    return number.to_bytes(size(struct))


def decode(struct, data):
    """The fields that are not zero. Bits that are set outside every field come as "reserved"."""
    number, bits, values = int.from_bytes(data[: size(struct)].ljust(size(struct), b"\0")), 8 * size(struct), {}
    for name, (offset, width) in fields(struct).items():
        shift = bits - offset - width
        values[name] = number >> shift & (1 << width) - 1
        number ^= values[name] << shift
    return {name: value for name, value in (values | {"reserved": number}).items() if value}


def record(headers):
    """A later header adds only fields that the earlier ones leave reserved."""
    layouts = {}
    for header in map(Path, headers):
        text = header.read_text()
        if (more := header.with_name("mlx5_prm.h")).exists():
            text += more.read_text()
        for struct, layout in parse(text).items():
            known = layouts.setdefault(struct, layout)["fields"]
            beyond = layouts[struct]["bits"], math.inf
            for name, field in layout["fields"].items():
                start, end = field[0], field[0] + field[1]
                if known.get(name, field)[:2] != field[:2]:
                    print(f"left out {struct}.{name}: {known.pop(name)} or {field}")
                elif all(end <= at or at + width <= start for at, width, *_ in [*known.values(), beyond]):
                    known[name] = field
    lines = [f"{json.dumps(struct)}:{json.dumps(layouts[struct], separators=(',', ':'))}" for struct in STRUCTS]
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record(sys.argv[1:])
