"""An exchange's sizes, and where they put each thing in a slot of its arena."""

from typing import NamedTuple, Self

from gpunetio._core.checks import whole_number
from gpunetio._errors import UsageError
from gpunetio._native import ffi, lib

LINE = 128  # rows start on cache lines
CHANNELS = 8  # as in moe/rows.cuh
MOST_HIDDEN = 1 << 17
GROUP: int = lib.GPUNETIO_MOE_GROUP
HEADER_BYTES = ffi.sizeof("gpunetio_moe_header")


class Sizes(NamedTuple):
    ranks: int
    experts: int
    hidden: int
    top_k: int
    max_tokens: int

    @classmethod
    def checked(cls, ranks: int, experts: int, hidden: int, top_k: int, max_tokens: int) -> Self:
        sizes = cls(
            within("The number of ranks", ranks, lib.GPUNETIO_MOE_MOST_RANKS),
            within("experts", experts, lib.GPUNETIO_MOE_MOST_EXPERTS),
            within("hidden", hidden, MOST_HIDDEN),
            within("top_k", top_k, lib.GPUNETIO_MOE_MOST_CHOICES),
            within("max_tokens", max_tokens, lib.GPUNETIO_MOE_MOST_TOKENS),
        )
        if sizes.experts % sizes.ranks:
            raise UsageError(f"{experts} experts do not divide among {ranks} ranks. Round up, and leave some unused.")
        within("The number of experts on a rank", sizes.local_experts, lib.GPUNETIO_MOE_MOST_LOCAL_EXPERTS)
        if sizes.hidden % CHANNELS:
            raise UsageError(f"hidden must be a multiple of {CHANNELS}, not {hidden}. Pad the tokens.")
        if sizes.experts * sizes.max_tokens >= 2**31:
            raise UsageError(f"experts times max_tokens must be below 2**31, not {experts} * {max_tokens}.")
        return sizes

    @property
    def local_experts(self) -> int:
        return self.experts // self.ranks

    @property
    def capacity(self) -> int:
        return self.ranks * self.max_tokens

    @property
    def manifest_bytes(self) -> int:
        return round_up(HEADER_BYTES + 4 * self.local_experts + 8 * self.max_tokens * (self.top_k + 1))

    @property
    def token_bytes(self) -> int:
        return round_up(2 * self.hidden)

    @property
    def cell_bytes(self) -> int:
        return round_up(2 * self.hidden + 4 * self.top_k)

    def cells_per_token(self, mask: bool) -> int:
        return min(self.top_k, self.local_experts) if mask else self.top_k

    def slot_bytes(self, *, mask: bool, areas: int, sums_by_host: bool) -> int:
        """`areas` is how many ranks' tokens lie on one rank at most, its own included."""
        inbox = self.max_tokens * self.cells_per_token(mask) * self.cell_bytes
        if mask:
            return self.ranks * (2 * self.manifest_bytes + inbox)
        rows = max(areas * self.max_tokens * self.token_bytes, inbox * (areas if sums_by_host else 1))
        return self.ranks * 2 * self.manifest_bytes + rows

    def layout(self, slot_bytes: int, mask: bool) -> dict[str, int]:
        """Fields of a gpunetio_moe_plan. With masks, each rank writes only its own equal part of a slot, whatever the
        sizes, so a masked rank that wakes spoils nothing."""
        fields = {
            name: getattr(self, name)
            for name in (
                "manifest_bytes",
                "token_bytes",
                "cell_bytes",
                "local_experts",
                "hidden",
                "top_k",
                "max_tokens",
            )
        }
        fields["cells_per_token"] = self.cells_per_token(mask)
        if mask:
            part = slot_bytes // self.ranks // LINE * LINE
            strides = dict.fromkeys(("manifest_stride", "area_stride", "inbox_stride"), part)
            return fields | strides | {"rows_at": 2 * self.manifest_bytes}
        return fields | {
            "manifest_stride": 2 * self.manifest_bytes,
            "rows_at": 2 * self.manifest_bytes * self.ranks,
            "area_stride": self.max_tokens * self.token_bytes,
            "inbox_stride": self.max_tokens * self.top_k * self.cell_bytes,
        }


def staging_bytes(
    ranks: int,
    *,
    experts: int,
    hidden: int,
    top_k: int,
    max_tokens: int,
    mask: bool = False,
    ranks_per_host: int = 1,
    sum_order: str = "rank",
) -> int:
    """The `nbytes` of an arena that serves an exchange of these sizes. `ranks_per_host` is the smallest host's."""
    sizes = Sizes.checked(ranks, experts, hidden, top_k, max_tokens)
    areas = areas_for(sizes.ranks, within("ranks_per_host", ranks_per_host, sizes.ranks))
    return 2 * sizes.slot_bytes(mask=mask, areas=areas, sums_by_host=sum_order == "host")


def areas_for(ranks: int, ranks_on_host: int) -> int:
    return -(-ranks // ranks_on_host)


def within(name: str, value: int, most: int, least: int = 1) -> int:
    if not least <= (number := whole_number(value, name)) <= most:
        raise UsageError(f"{name} must be {least} to {most:,}, not {number:,}.")
    return number


def round_up(nbytes: int) -> int:
    return nbytes + -nbytes % LINE
