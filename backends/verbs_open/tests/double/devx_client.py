"""A plain DEVX program that proves the double, through the real libmlx5. Its GPU is mock_cuda.cpp."""

import contextlib
import ctypes
import functools
import ipaddress
import mmap
import os
import struct
import time
from ctypes import byref, c_int, c_size_t, c_uint32, c_uint64, c_void_p

from . import ifc
from .lab import mock_cuda

PAGE = 4096
WRITE, SEND, READ, FETCH_ADD = 0x08, 0x0A, 0x10, 0x12
SIGNALLED = 0x08
CUDA = None  # a library to load in place of the mock
PATH = "qpc.primary_address_path."


class Refused(OSError):
    status = syndrome = 0  # from the mailbox


@functools.cache
def library(name):
    return ctypes.CDLL((CUDA or mock_cuda()) if name == "cuda" else f"lib{name}.so.1", use_errno=True)


def call(name, *arguments, makes=False):
    """Calls a function that returns an errno, or one that `makes` an object. Integers go as 64 bits."""
    function = library("cuda" if name.startswith("cu") else "mlx5" if "mlx5" in name else "ibverbs")[name]
    function.restype = c_void_p if makes else c_int
    result = function(*(c_uint64(one) if isinstance(one, int) else one for one in arguments))
    if error := (not result and ctypes.get_errno()) if makes else result:
        raise Refused(error, f"{name}: {os.strerror(error)}")
    return result


def peek(address, form):
    return struct.unpack(form, ctypes.string_at(address, struct.calcsize(form)))


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.001)
    return result


class Memory:
    """`route` is "host", or how GPU memory is registered: "peer" or "dma-buf"."""

    def __init__(self, nbytes, route="host"):
        self.nbytes, self.route = nbytes, route
        if route == "host":
            self._pages = mmap.mmap(-1, nbytes)
            self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._pages))
        else:
            call("cuMemAlloc_v2", byref(address := c_uint64()), nbytes)
            self.address = address.value

    def write(self, offset, data):
        call("cuMemcpy", self.address + offset, data, len(data))

    def read(self, offset, nbytes):
        call("cuMemcpy", data := ctypes.create_string_buffer(nbytes), self.address + offset, nbytes)
        return data.raw

    @contextlib.contextmanager
    def exported(self):
        """As cuda-bindings finds the function."""
        call("cuGetProcAddress_v2", b"cuMemGetHandleForAddressRange", byref(found := c_void_p()), 13000, 0, None)
        export = ctypes.CFUNCTYPE(c_int, c_void_p, c_uint64, c_size_t, c_int, c_uint64)(found.value)
        fd = c_int()
        assert not export(byref(fd), self.address, self.nbytes, 1, 0)
        try:
            yield fd.value
        finally:
            os.close(fd.value)


class Nic(contextlib.ExitStack):
    """Closing it frees all that was made through it, newest first."""

    def __init__(self):
        super().__init__()
        devices = call("ibv_get_device_list", None, makes=True)
        self.callback(library("ibverbs").ibv_free_device_list, c_void_p(devices))
        with_devx = struct.pack("IQ", 1, 0)
        self.context = self.make("mlx5dv_open_device", "ibv_close_device", *peek(devices, "P"), with_devx)
        self.pd = self.make("ibv_alloc_pd", "ibv_dealloc_pd", self.context)
        (self.pdn,) = struct.unpack_from("I", self.describe(self.pd, 6))
        call("mlx5dv_devx_query_eqn", self.context, 0, byref(eqn := c_uint32()))
        self.eqn = eqn.value
        self.register, self.page = self.uar(blueflame=False)

    def make(self, maker, unmaker, *arguments):
        made = call(maker, *arguments, makes=True)
        self.callback(call, unmaker, made)
        return made

    def describe(self, thing, place):
        """mlx5dv_init_obj, for the kind at that place in struct mlx5dv_obj."""
        out, pairs = ctypes.create_string_buffer(64), (c_uint64 * 16)()
        pairs[2 * place : 2 * place + 2] = thing, ctypes.addressof(out)
        call("mlx5dv_init_obj", pairs, 1 << place)
        return out.raw

    def uar(self, blueflame):
        uar = call("mlx5dv_devx_alloc_uar", self.context, int(not blueflame), makes=True)
        self.callback(library("mlx5").mlx5dv_devx_free_uar, c_void_p(uar))
        register, _, page = peek(uar, "PPI")
        return register, page

    def umem(self, memory, access=1, page_sizes=PAGE):
        """Its handle and number."""
        dmabuf = memory.route == "dma-buf"
        with memory.exported() if dmabuf else contextlib.nullcontext(-1) as fd:
            wanted = struct.pack(
                "PNIQQi", 0 if dmabuf else memory.address, memory.nbytes, access, page_sizes, dmabuf, fd
            )
            umem = self.make("mlx5dv_devx_umem_reg_ex", "mlx5dv_devx_umem_dereg", self.context, wanted)
        return umem, *peek(umem, "I")

    def key(self, memory):
        mr = self.make("ibv_reg_mr", "ibv_dereg_mr", self.pd, memory.address, memory.nbytes, 15)
        return peek(mr, "PPPNII")[-1]

    def mac(self, gid, gid_index):
        route = struct.pack("16sIBBBxHBBBBBx", gid, 0, gid_index, 64, 0, 0, 0, 0, 0, 1, 1)
        ah = call("ibv_create_ah", self.pd, route, makes=True)
        (vector,) = struct.unpack_from("P", self.describe(ah, 5))
        mac = ctypes.string_at(vector + 20, 6)
        call("ibv_destroy_ah", ah)
        return int.from_bytes(mac)

    def command(self, method, target, name, values):
        """What the method returns, and the answer's bytes."""
        question = ifc.encode(f"{name}_in", {"opcode": ifc.OPCODES[name]} | values)
        answer = ctypes.create_string_buffer(ifc.size(f"{name}_out"))
        try:
            arguments = target, question, len(question), answer, len(answer)
            return call(f"mlx5dv_devx_{method}", *arguments, makes=method == "obj_create"), answer.raw
        except Refused as refused:
            refused.status, refused.syndrome = struct.unpack_from(">B3xI", answer)
            raise

    def create(self, name, values):
        made, answer = self.command("obj_create", self.context, name, values)
        self.callback(call, "mlx5dv_devx_obj_destroy", made)
        return made, ifc.decode(f"{name}_out", answer)

    def capabilities(self, kind, layout):
        _, answer = self.command("general_cmd", self.context, "query_hca_cap", {"op_mod": kind << 1 | 1})
        return ifc.decode(layout, answer[16:])


class End:
    """A QP with 16 WQEs each way and one CQ of 32 for both, a page apart in one umem. `changes` override the fields of
    the commands, by each command's name."""

    WQES, CQES, RECORDS = 0, PAGE, 2 * PAGE

    def __init__(self, nic, route="host", uar=None, **changes):
        self.nic, self.changes, self.posted = nic, changes, 0
        self.register, page = uar or (nic.register, nic.page)
        self.rings = Memory(3 * PAGE, route)
        self.rings.write(self.CQES, b"\xff" * PAGE)
        nic.callback(lambda: self)  # the double does not keep registered pages alive
        self.umem, umem = nic.umem(self.rings)
        self.data = Memory(PAGE, "host" if route == "host" else "peer")
        self.key = nic.key(self.data)
        cqc = {"log_cq_size": 5, "uar_page": page, "c_eqn": nic.eqn, "dbr_umem_id": umem, "dbr_addr": self.RECORDS + 8}
        values = {f"cq_context.{name}": value for name, value in cqc.items()}
        values |= {"cq_umem_id": umem, "cq_umem_offset": self.CQES}
        self.cq, answer = nic.create("create_cq", values | changes.get("create_cq", {}))
        qpc = {"pd": nic.pdn, "uar_page": page, "log_sq_size": 4, "log_rq_size": 4, "cqn_snd": answer["cqn"]}
        qpc |= {"cqn_rcv": answer["cqn"], "dbr_umem_id": umem, "dbr_addr": self.RECORDS}
        values = {f"qpc.{name}": value for name, value in qpc.items()} | {"wq_umem_id": umem}
        self.qp, self.created = nic.create("create_qp", values | changes.get("create_qp", {}))
        self.number = self.created["qpn"]

    def move(self, name, values=None, method="obj_modify"):
        values = {"qpn": self.number} | (values or {}) | self.changes.get(name, {})
        return ifc.decode(f"{name}_out", self.nic.command(method, self.qp, name, values)[1])

    def query(self):
        return self.move("query_qp", method="obj_query")

    def connect(self, peer, address=None):
        """By InfiniBand, or by RoCE v2 if `address` is that of the port. Returns INIT2RTR's answer."""
        path = {"rlid": 1}
        if address:
            gid = ipaddress.IPv6Address(f"::ffff:{address}").packed
            mac = self.nic.mac(gid, 3)
            path = {"rgid_rip": int.from_bytes(gid), "src_addr_index": 3, "udp_sport": 0xC123, "hop_limit": 64}
            path |= {"rmac_47_32": mac >> 32, "rmac_31_0": mac & 0xFFFFFFFF}
        rights = {"qpc.rwe": 1, "qpc.rre": 1, "qpc.rae": 1, "qpc.atomic_mode": 1}
        self.move("rst2init_qp", rights | {PATH + "vhca_port_num": 1})
        values = {"qpc.mtu": 3, "qpc.log_msg_max": 30, "qpc.remote_qpn": peer.number, "qpc.next_rcv_psn": 77}
        answer = self.move("init2rtr_qp", values | {PATH + name: value for name, value in path.items()})
        self.move("rtr2rts_qp", {"qpc.next_send_psn": 77, PATH + "ack_timeout": 8, "qpc.rnr_retry": 7})
        return answer

    def write_wqe(self, opcode, peer, nbytes=8, flags=SIGNALLED, key=None):
        """From the start of this end's data to that of the peer's. Returns the WQE's first 8 bytes."""
        segments = [struct.pack(">QI4x", peer.data.address, key or peer.key)] if opcode != SEND else []
        segments += [struct.pack(">QQ", 5, 0)] if opcode == FETCH_ADD else []
        segments += [struct.pack(">IIQ", nbytes, self.key, self.data.address)]
        control = struct.pack(">II3xB4x", self.posted << 8 | opcode, self.number << 8 | len(segments) + 1, flags)
        self.rings.write(self.WQES + 16 * 16 + self.posted % 16 * 64, control + b"".join(segments))
        self.posted += 1
        return control[:8]

    def record(self):
        self.rings.write(self.RECORDS + 4, self.posted.to_bytes(4))

    def ring(self, doorbell):
        """With a WQE's first bytes as libmlx5 does, or with an index as NVIDIA's device code does."""
        if isinstance(doorbell, int):
            doorbell = struct.pack(">II", doorbell << 8, self.number << 8)
        (c_uint64.from_address(self.register)).value = struct.unpack("Q", doorbell)[0]

    def post(self, *arguments, **keywords):
        doorbell = self.write_wqe(*arguments, **keywords)
        self.record()
        self.ring(doorbell)

    def post_receive(self):
        self.rings.write(self.WQES, struct.pack(">IIQ", PAGE, self.key, self.data.address))
        self.rings.write(self.RECORDS, (1).to_bytes(4))

    def cqes(self):
        """The kind, WQE counter and syndrome of each that has been written, by its place."""
        entries = struct.iter_unpack(">55xB4xHxB", self.rings.read(self.CQES, 32 * 64))
        return [(last >> 4, counter, syndrome) for syndrome, counter, last in entries if last != 0xFF]

    def settle(self):
        """Waits for all that was rung. The double takes its doorbells before any command."""
        counters = lambda: [self.query().get(f"qpc.{side}_sq_wqebb_counter", 0) for side in ("hw", "sw")]  # noqa: E731
        assert until(lambda: len(set(counters())) == 1)
        return self.cqes()


def pair(nic, route="host", address=None, **changes):
    """`changes` are the first end's."""
    near, far = End(nic, route, **changes), End(nic, route)
    near.connect(far, address)
    far.connect(near, address)
    return near, far
