"""Drives the stand-in through ctypes, in the order of NVIDIA's samples and with none of the product's code."""

import contextlib
import ctypes
import mmap
import os
import struct
import time
from ctypes import byref, c_uint64, c_void_p

DEPTH, PAGE = 8, mmap.PAGESIZE
COMPLETIONS, ENTRIES, RECORD = 0, PAGE, 2 * PAGE  # offsets in the memory
SEND_ENTRIES = ENTRIES + 16 * DEPTH


class Refused(Exception):
    pass


class Caller:
    """Makes a queue that is connected to itself. `mistakes` replaces any of the values that `chosen` names."""

    def __init__(self, undo, mistakes):
        self._undo, self._mistakes = undo, mistakes
        folder = os.environ["DOCA_SDK_LIB_PATH"]
        for name in ("common", "verbs"):
            self._sdk = ctypes.CDLL(f"{folder}/libdoca_{name}.so.2", os.RTLD_GLOBAL)
        self.memory = mmap.mmap(-1, 3 * PAGE)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        undo.callback(lambda: self.memory)  # it outlives its umems

    def chosen(self, name, right):
        return self._mistakes.get(name, right)

    def call(self, name, *arguments):
        wide = (c_uint64(one) if isinstance(one, int) else one for one in arguments)
        if error := getattr(self._sdk, f"doca_{name}")(*wide):
            raise Refused(name, error)

    def get(self, name, handle):
        return ctypes.CFUNCTYPE(c_void_p, c_void_p)((f"doca_{name}", self._sdk))(handle)

    def make(self, name, *arguments, destroy=None):
        made, destroy = c_void_p(), destroy or name.replace("_create", "_destroy")
        self.call(name, *arguments, byref(made))
        self._undo.callback(self.call, destroy, made)
        if self.chosen("after", None) == name:  # the object, not yet destroyed, for a later misuse
            self._misused = made
        return made

    def attributes(self, kind, *parents, **values):
        made = self.make(f"verbs_{kind}_attr_create", *parents)
        for name, right in values.items():
            if (value := self.chosen(name, right)) is not None:
                self.call(f"verbs_{kind}_attr_set_{name}", made, *(value if isinstance(value, tuple) else [value]))
        return made

    def umem(self, dev, offset):
        address = self._address + offset + self.chosen("misalignment", 0)
        return self.make("umem_create", dev, address, self.chosen("size", PAGE), self.chosen("access", 15)), 0

    def create(self):
        verbs = ctypes.CDLL("libibverbs.so.1")
        verbs.ibv_get_device_list.restype = ctypes.POINTER(c_void_p)
        devices = verbs.ibv_get_device_list(None)
        self._undo.callback(verbs.ibv_free_device_list, devices)
        self.context = self.make("verbs_bridge_verbs_context_create", devices[0], 0, destroy="verbs_context_destroy")
        pd = self.make("verbs_pd_create", self.context)
        plain = self.get("verbs_bridge_verbs_pd_get_ibv_pd", pd)
        dev = self.make("rdma_bridge_open_dev_from_pd", plain, destroy="dev_close")
        uar = self.make("uar_create", dev, self.chosen("uar_type", 2))
        self.memory[63 : 64 * DEPTH : 64] = bytes([self.chosen("last_byte", 0xF1)] * DEPTH)
        shared = {"external_datapath_en": 1, "external_uar": uar}
        asked = self.attributes("cq", external_umem=self.umem(dev, COMPLETIONS), cq_size=DEPTH, cq_overrun=1, **shared)
        cq = self.make("verbs_cq_create", self.context, asked)
        shared |= {"external_umem": self.umem(dev, ENTRIES), "external_dbr_umem": self.umem(dev, RECORD)}
        shared |= {"sq_wr": DEPTH, "rq_wr": DEPTH, "send_max_sges": 1, "receive_max_sges": 1, "send_dbr_mode": 0}
        asked = self.attributes("qp_init", pd=pd, send_cq=cq, receive_cq=cq, qp_type=0, **shared)
        self.qp = self.make("verbs_qp_create", self.context, asked)
        self.number = self.get("verbs_qp_get_qpn", self.qp) & 0xFFFFFFFF
        if misuse := self.chosen("misuse", None):
            self.call(misuse, self._misused)

    def connect(self):
        def move(name, mask, **values):
            if mask := self.chosen(name, mask):
                self.call("verbs_qp_modify", self.qp, self.attributes("qp", **values), mask)

        rights = {"allow_remote_write": 1, "allow_remote_read": 1, "atomic_mode": 1}
        move("to_init", 0x8037, next_state=1, pkey_index=0, port_num=1, **rights)
        path = {"ah_attr": self.attributes("ah", self.context, addr_type=3, dlid=1), "dest_qp_num": self.number}
        move("to_rtr", 0x245A8, next_state=2, path_mtu=4, rq_psn=0, min_rnr_timer=1, max_dest_rd_atomic=1, **path)
        move("to_rts", 0x13A20, next_state=3, sq_psn=0, ack_timeout=14, retry_cnt=7, rnr_retry=1, max_rd_atomic=1)

    def ring(self, end):
        """As a queue with no record is rung. Returns how many entries have completed a little after it was taken."""
        register = c_uint64.from_address(self.get("verbs_qp_get_uar_addr", self.qp))
        register.value = int.from_bytes(struct.pack(">II", end << 8, self.number << 8), "little")
        deadline = time.monotonic() + 30
        while (register.value or self.completed() < end) and time.monotonic() < deadline:
            time.sleep(0.001)
        time.sleep(0.02)
        return self.completed()

    def completed(self):
        return self.memory[63 : 64 * DEPTH : 64].count(0)


def connect(mistakes):
    """The call that was refused, and its error."""
    try:
        with contextlib.ExitStack() as undo:
            caller = Caller(undo, mistakes)
            caller.create()
            caller.connect()
    except Refused as refusal:
        return refusal.args
    return None


def ring_with_no_record(*ends):
    """Fills the ring with entries that do nothing, and says how many have completed after each doorbell."""
    with contextlib.ExitStack() as undo:
        caller = Caller(undo, {"send_dbr_mode": 1})
        caller.create()
        caller.connect()
        for index in range(DEPTH):
            struct.pack_into(">III", caller.memory, SEND_ENTRIES + 64 * index, index << 8, caller.number << 8 | 1, 8)
        return [caller.ring(end) for end in ends]


def leak():
    """Returns the handle of an object that it leaves alive."""
    made = c_void_p()
    Caller(contextlib.ExitStack(), {}).call("verbs_qp_attr_create", byref(made))
    return made.value


def destroy(handle):
    try:
        Caller(contextlib.ExitStack(), {}).call("verbs_qp_attr_destroy", handle)
    except Refused as refusal:
        return refusal.args
    return None
