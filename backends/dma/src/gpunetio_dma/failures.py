"""Puts the codes of include/gpunetio_dma/layout.h into words."""

import errno
import os

from gpunetio_dma._native import ffi

_WORDS = {
    "LOCAL_CLOSED": "a buffer of the post was closed. Keep buffers open until their tickets are complete",
    "LOCAL_READ_ONLY": "the target's array is read-only. Register a writable one",
    "REMOTE_CLOSED": "the remote memory was closed by its owner. Attach a descriptor of an open buffer",
    "REMOTE_ACCESS": "the remote memory's owner does not allow that remote access. It needs another access=",
    "PEER_CLOSED": "the peer's queue was closed or reset. Reset both ends, and connect them with their new addresses",
    "PEER_EXITED": "the peer's process exited without closing its queue. Reset this one, and connect it to another",
    "NO_PEER_ACCESS": "this GPU has no peer access to the buffer's, so its threads cannot copy it. Use engine='auto', "
    "which goes through host memory",
    "FILE_CLOSED": "the file was closed. Keep it open until its tickets are complete",
    "END_OF_FILE": "{job} goes past the end of the file. Stay within its size()",
    "READ_FAILED": "{job} failed: {reason}",
    "WRITE_FAILED": "{job} failed: {reason}",
    "CUFILE_FAILED": "{job} failed with cuFile error {detail}. Set CUFILE_LOGFILE_PATH for its log, or set "
    "files = 'pinned'",
    "CUDA_FAILED": "a copy failed with CUDA error {detail}. If a kernel faulted, compute-sanitizer finds the line",
    "NO_THREAD": "no thread could start to serve {job}. Raise ulimit -u",
    "DAMAGED_JOB": "its ring was overwritten. Look for a stray store in the kernel",
}
_REMEDIES = {
    errno.ENOSPC: ". Free some space",
    errno.EDQUOT: ". Free some space, or raise the quota",
    errno.EFBIG: ". Write at a smaller offset, or raise ulimit -f",
}


def describe(code: int, job: str = "a post") -> str:
    name = ffi.string(ffi.cast("enum gpunetio_dma_failure", code & 0xFF)).removeprefix("GPUNETIO_DMA_")
    detail = code >> 8
    reason = os.strerror(detail) + _REMEDIES.get(detail, "")
    return _WORDS.get(name, f"its report was overwritten ({code:#x})").format(job=job, reason=reason, detail=detail)
