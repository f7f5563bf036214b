"""What every queue that the firmware makes stands on: its objects, their memory, doorbell pages and CQs."""

import contextlib
import errno
import functools
import os
from collections.abc import Callable
from typing import Any

from gpunetio import Unavailable
from gpunetio_verbs_open.devx import commands
from gpunetio_verbs_open.devx.commands import Command
from gpunetio_verbs_open.devx.uars import SharedUars, Uar
from gpunetio_verbs_open.verbs import library
from gpunetio_verbs_open.verbs.memory import exported
from gpunetio_verbs_open.verbs.nic import Nic
from gpunetio_verbs_open.wqe.rings import NIC_PAGE, Parts

UAR_BLUEFLAME, UAR_UNCACHED, UAR_UNCACHED_DEDICATED = 0, 1, 1 << 31
UMEM_DMABUF = 1
AH, PD = 5, 6  # their places in a mlx5dv_obj


class Object:
    """It lasts until `undo` runs. `answer` has the fields with which the firmware made it."""

    def __init__(self, context: Any, command: Command, undo: contextlib.ExitStack, /, **values: int) -> None:
        mlx5 = library.load("mlx5")

        def create(*boxes: object) -> int:
            self.native = mlx5.mlx5dv_devx_obj_create(context, *boxes)
            return 0 if self.native else library.declarations().errno

        self.answer = _run(create, command, values)
        undo.callback(mlx5.mlx5dv_devx_obj_destroy, self.native)

    def modify(self, command: Command, /, **values: int) -> dict[str, int]:
        return _run(functools.partial(library.load("mlx5").mlx5dv_devx_obj_modify, self.native), command, values)

    def query(self, command: Command, /, **values: int) -> dict[str, int]:
        return _run(functools.partial(library.load("mlx5").mlx5dv_devx_obj_query, self.native), command, values)


class Firmware:
    """A NIC's, whose context has DEVX."""

    def __init__(self, nic: Nic) -> None:
        ffi, mlx5 = library.declarations(), library.load("mlx5")
        if nic.why_no_devx:
            raise Unavailable(nic.why_no_devx)
        if not hasattr(mlx5, "mlx5dv_devx_umem_reg_ex"):
            raise Unavailable("libmlx5 is older than rdma-core 35. Upgrade it.")
        self.nic = nic
        self.pd: int = _view(PD, nic.domain, "struct mlx5dv_pd*").pdn
        eqn = ffi.new("uint32_t*")
        library.check(mlx5.mlx5dv_devx_query_eqn(nic.context, 0, eqn), "Finding the NIC's event queue")
        self._eqn = eqn[0]
        general = self.run(commands.QUERY_GENERAL_CAPS, op_mod=commands.GENERAL)
        self.has_ece = bool(general["ece_support"])
        roce = self.run(commands.QUERY_ROCE_CAPS, op_mod=commands.ROCE) if general["roce"] else {}
        self.qp_stamps = roce.get("qp_ts_format", 0)
        self._shared_uars = SharedUars[Uar]()
        self._spare_uars: list[Uar] = []

    def create(self, command: Command, undo: contextlib.ExitStack, /, **values: int) -> Object:
        return Object(self.nic.context, command, undo, **values)

    def run(self, command: Command, /, **values: int) -> dict[str, int]:
        """One that concerns no object."""
        return _run(functools.partial(library.load("mlx5").mlx5dv_devx_general_cmd, self.nic.context), command, values)

    def shared_uar(self) -> Uar:
        return self._shared_uars.take(lambda: self._allocate_uar(UAR_UNCACHED_DEDICATED, UAR_UNCACHED, UAR_BLUEFLAME))

    def blueflame_uar(self, undo: contextlib.ExitStack) -> Uar:
        """The caller's own, until `undo` runs."""
        uar = self._spare_uars.pop() if self._spare_uars else self._allocate_uar(UAR_BLUEFLAME)
        undo.callback(self._spare_uars.append, uar)
        return uar

    def pin(self, rings: Parts, part: str, undo: contextlib.ExitStack) -> int:
        """Gives the id of a umem: memory that the NIC may use for its own structures. GPU memory goes by dma-buf,
        else by the peer-memory module."""
        memory, address, nbytes = rings.memory_of(part), rings.address(part), rings.room(part)
        refusal = ""
        if memory.kind == "gpu":
            self.nic.executor.share_with_nic(memory)
            try:
                with exported(memory, self.nic.export_dmabuf) as (fd, offset):
                    return self._register(offset + address - memory.address, nbytes, undo, fd)
            except Unavailable as error:
                refusal = str(error).partition(". ")[0].rstrip(".")
        try:
            return self._register(address, nbytes, undo, pinning=0 if refusal else nbytes)
        except Unavailable as error:
            if not refusal:
                raise
            raise Unavailable(
                f"The NIC cannot take rings in GPU memory (by dma-buf: {refusal}; by peer memory: "
                f"{str(error).partition('. ')[0]}). Use NVIDIA's open kernel modules with Linux 6.1 and rdma-core 43 "
                "or later, or load nvidia-peermem."
            ) from None

    def create_cq(self, umem: int, depth: int, record: tuple[int, int], uar: Uar, undo: contextlib.ExitStack) -> int:
        """Gives its number. `record` is a umem and an offset. Kernels never tell the NIC how far they have read, and
        need not: a CQ has a slot for each WQE that can be under way."""
        where = {"cq_umem_id": umem, "cq_umem_valid": 1, **record_fields(*record)}
        sizes = {"log_cq_size": depth.bit_length() - 1, "oi": 1}
        return self.create(commands.CREATE_CQ, undo, **where, **sizes, uar_page=uar.id, c_eqn=self._eqn).answer["cqn"]

    def mac_on(self, path: dict[str, Any]) -> int:
        """Has Linux find the next hop's MAC, for the fields of an ibv_ah_attr. Raises OSError if it cannot."""
        ffi, verbs = library.declarations(), library.load("verbs")
        if not (handle := verbs.ibv_create_ah(self.nic.domain, ffi.new("struct ibv_ah_attr*", path))):
            raise OSError(ffi.errno, os.strerror(ffi.errno))
        try:
            return int.from_bytes(bytes(_view(AH, handle, "struct mlx5dv_ah*").av.rmac), "big")
        finally:
            verbs.ibv_destroy_ah(handle)

    def _register(self, start: int, nbytes: int, undo: contextlib.ExitStack, fd: int = -1, pinning: int = 0) -> int:
        ffi, mlx5 = library.declarations(), library.load("mlx5")
        fields = {"addr": ffi.cast("void*", start), "size": nbytes, "access": mlx5.IBV_ACCESS_LOCAL_WRITE}
        # With pages of the NIC's own size, a ring starts its first one whatever size Linux's have.
        fields |= {"pgsz_bitmap": NIC_PAGE, "comp_mask": UMEM_DMABUF * (fd >= 0), "dmabuf_fd": fd}
        made = mlx5.mlx5dv_devx_umem_reg_ex(self.nic.context, ffi.new("struct mlx5dv_devx_umem_in*", fields))
        undo.callback(mlx5.mlx5dv_devx_umem_dereg, library.made(made, "Registering a ring", pinning))
        return int(made.umem_id)

    def _allocate_uar(self, *kinds: int) -> Uar:
        """Of the first kind that libmlx5 and the firmware have. Kernels may store to it until they end."""
        mlx5 = library.load("mlx5")
        made = next(filter(None, (mlx5.mlx5dv_devx_alloc_uar(self.nic.context, kind) for kind in kinds)), None)
        library.made(made, "Allocating a doorbell page")
        assert made
        self.nic.after_kernels.callback(mlx5.mlx5dv_devx_free_uar, made)
        return Uar(made.page_id, library.address_of(made.reg_addr))


def record_fields(umem: int, offset: int) -> dict[str, int]:
    """How every kind of queue names its doorbell record."""
    return {"dbr_umem_id": umem, "dbr_addr": offset, "dbr_umem_valid": 1}


def _run(send: Callable[..., int], command: Command, values: dict[str, int]) -> dict[str, int]:
    ffi = library.declarations()
    outbox = ffi.new("uint8_t[]", command.answer_nbytes)
    error = send(command.encode(**values), command.nbytes, outbox, command.answer_nbytes)
    answer = command.decode(bytes(outbox))
    if answer["status"]:
        raise Unavailable(
            f"The NIC's firmware refused {command.name}, with status {answer['status']:#x} and syndrome "
            f"{answer['syndrome']:#x}. Report those, with the firmware's version."
        )
    if error:
        raise library.failure(f"The firmware command {command.name}", error if error > 0 else errno.EIO)
    return answer


def _view(place: int, native: Any, kind: str) -> Any:
    """libmlx5's own facts of a verbs object."""
    ffi = library.declarations()
    view, request = ffi.new(kind), ffi.new("struct mlx5dv_obj*")
    ffi.cast("void**", request)[2 * place : 2 * place + 2] = [native, view]
    library.check(library.load("mlx5").mlx5dv_init_obj(request, 1 << place), "Reading a verbs object's layout")
    return view
