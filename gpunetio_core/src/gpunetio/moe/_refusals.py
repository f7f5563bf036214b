"""How a call that Python refuses tells the other ranks why."""

from typing import TypeVar

from gpunetio._native import lib

EARLIER, STALE, TOO_MANY = lib.GPUNETIO_MOE_FAULT_EARLIER, lib.GPUNETIO_MOE_FAULT_STALE, lib.GPUNETIO_MOE_FAULT_TOO_MANY

AnyError = TypeVar("AnyError", bound=Exception)


def because(fault: int, error: AnyError, detail: int = 0) -> AnyError:
    vars(error)["_moe_fault"] = fault, detail
    return error


def reason(error: Exception) -> tuple[int, int]:
    """A gpunetio_moe_fault, and its detail."""
    fault, detail = vars(error).pop("_moe_fault", (lib.GPUNETIO_MOE_FAULT_ARGUMENTS, 0))
    return fault, detail


def too_many(error: AnyError, tokens: int) -> AnyError:
    """So that a caller can tell this error from others on every rank, and make a larger exchange."""
    vars(error)["too_many_tokens"] = tokens
    return error
