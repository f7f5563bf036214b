"""Loads libibverbs and libmlx5 by name, and turns their failures into sentences."""

import errno
import functools
import os
import re
import resource
from pathlib import Path
from typing import Any

import cffi

from gpunetio import Unavailable
from gpunetio.backend import load_library

ABI = Path(__file__).parents[1] / "include/gpunetio_verbs_open/verbs/abi.h"
DEVX_ABI = ABI.parents[1] / "devx/abi.h"

FUNCTIONS = """
struct ibv_device** ibv_get_device_list(int* count);
void ibv_free_device_list(struct ibv_device**);
struct ibv_context* ibv_open_device(struct ibv_device*);
int ibv_close_device(struct ibv_context*);
int ibv_query_device(struct ibv_context*, struct ibv_device_attr*);
int ibv_query_port(struct ibv_context*, uint8_t port, struct ibv_port_attr*);
int _ibv_query_gid_ex(struct ibv_context*, uint32_t port, uint32_t index, struct ibv_gid_entry*, uint32_t, size_t);
int ibv_query_pkey(struct ibv_context*, uint8_t port, int index, uint16_t* big_endian);
struct ibv_pd* ibv_alloc_pd(struct ibv_context*);
int ibv_dealloc_pd(struct ibv_pd*);
struct ibv_mr* ibv_reg_mr_iova2(struct ibv_pd*, void* address, size_t, uint64_t iova, unsigned access);
struct ibv_mr* ibv_reg_dmabuf_mr(struct ibv_pd*, uint64_t offset, size_t, uint64_t iova, int fd, int access);
int ibv_dereg_mr(struct ibv_mr*);
struct ibv_cq* ibv_create_cq(struct ibv_context*, int entries, void*, void*, int);
int ibv_destroy_cq(struct ibv_cq*);
struct ibv_qp* ibv_create_qp(struct ibv_pd*, struct ibv_qp_init_attr*);
int ibv_modify_qp(struct ibv_qp*, struct ibv_qp_attr*, int mask);
int ibv_destroy_qp(struct ibv_qp*);
int ibv_query_ece(struct ibv_qp*, struct ibv_ece*);
int ibv_set_ece(struct ibv_qp*, struct ibv_ece*);
int ibv_get_async_event(struct ibv_context*, struct ibv_async_event*);
void ibv_ack_async_event(struct ibv_async_event*);

bool mlx5dv_is_supported(struct ibv_device*);
struct ibv_context* mlx5dv_open_device(struct ibv_device*, struct mlx5dv_context_attr*);
struct ibv_cq* mlx5dv_create_cq(struct ibv_context*, struct ibv_cq_init_attr_ex*, struct mlx5dv_cq_init_attr*);
struct ibv_qp* mlx5dv_create_qp(struct ibv_context*, struct ibv_qp_init_attr_ex*, struct mlx5dv_qp_init_attr*);
int mlx5dv_init_obj(struct mlx5dv_obj*, uint64_t kinds);
int mlx5dv_query_device(struct ibv_context*, struct mlx5dv_context*);
int mlx5dv_get_clock_info(struct ibv_context*, struct mlx5dv_clock_info*);
void* mlx5dv_devx_obj_create(struct ibv_context*, const void* command, size_t, void* answer, size_t);
int mlx5dv_devx_obj_query(void* object, const void* command, size_t, void* answer, size_t);
int mlx5dv_devx_obj_destroy(void* object);
void* mlx5dv_create_flow_matcher(struct ibv_context*, struct mlx5dv_flow_matcher_attr*);
int mlx5dv_destroy_flow_matcher(void* matcher);
struct ibv_flow* mlx5dv_create_flow(void* matcher, void* value, size_t, struct mlx5dv_flow_action_attr*);
"""

# Newer than the rdma-core that we need, so callers look for them first.
DATA_DIRECT_FUNCTIONS = """
int mlx5dv_get_data_direct_sysfs_path(struct ibv_context*, char* path, size_t);
struct ibv_mr* mlx5dv_reg_dmabuf_mr(struct ibv_pd*, uint64_t offset, size_t, uint64_t iova, int fd, int, int flags);
"""

# The file, the newest function that we cannot do without, and the remedy.
LIBRARIES = {
    "verbs": ("libibverbs.so.1", "_ibv_query_gid_ex", "Install rdma-core 32 or later: apt install ibverbs-providers."),
    "mlx5": ("libmlx5.so.1", "mlx5dv_is_supported", "Install it: apt install ibverbs-providers."),
}


@functools.cache
def declarations() -> Any:
    """Parsed at first use, so a machine with no NIC never pays for it."""
    ffi = cffi.FFI()
    ffi.cdef(re.sub(r"^#.*$", "", ABI.read_text() + DEVX_ABI.read_text(), flags=re.MULTILINE) + FUNCTIONS)
    ffi.cdef(DATA_DIRECT_FUNCTIONS)
    return ffi


@functools.cache
def load(name: str) -> Any:
    """One of LIBRARIES. Each also has the constants of both headers."""
    file, newest, remedy = LIBRARIES[name]
    return load_library(file, needs=[newest], remedy=remedy).bind(declarations())


def address_of(pointer: Any) -> int:
    return int(declarations().cast("uintptr_t", pointer))


def later_verbs(context: Any) -> Any:
    """The table of calls that verbs.h makes inline. Every libmlx5 that can be loaded has the entries that we use."""
    ffi = declarations()
    return ffi.cast("struct verbs_context*", address_of(context) - ffi.offsetof("struct verbs_context", "context"))


def locked_memory_limit() -> int | None:
    """In bytes; None if there is none."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def failure(doing: str, error: int, pinning: int = 0) -> Unavailable:
    """`pinning` is how many bytes the call had to lock in memory."""
    limit = locked_memory_limit()
    remedy = "The kernel's log (dmesg) may say why."
    past_limit = error in (errno.ENOMEM, errno.EAGAIN) or (error == errno.EPERM and limit == 0)
    if pinning and limit is not None and past_limit:
        remedy = (
            f"It locks {pinning:,} bytes of memory, and the locked-memory limit is {limit:,} bytes in all. Raise it: "
            "ulimit -l unlimited, or docker run --ulimit memlock=-1."
        )
    elif error in (errno.EACCES, errno.EPERM):
        remedy = "Check access to /dev/infiniband; a container needs --device /dev/infiniband and --cap-add IPC_LOCK."
    return Unavailable(f"{doing} failed: {os.strerror(error)}. {remedy}")


def made(pointer: Any, doing: str, pinning: int = 0) -> Any:
    """For calls that give null and set errno."""
    if not pointer:
        raise failure(doing, declarations().errno, pinning)
    return pointer


def check(result: int, doing: str) -> None:
    """For calls that give an errno, or -1 and set it."""
    if result:
        raise failure(doing, result if result > 0 else declarations().errno)
