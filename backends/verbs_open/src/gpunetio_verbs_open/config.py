"""[backends.verbs_open]."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from gpunetio.backend import Section

MTUS = (256, 512, 1024, 2048, 4096)


def _number_or_auto(value: Any) -> Any:
    """None stands for "auto". A variable may spell a number in hexadecimal."""
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    return None if text == "auto" else int(text, 16) if text.startswith("0x") else text


def _mtu(value: int | None) -> int | None:
    if value is not None and value not in MTUS:
        raise ValueError(f"an RDMA MTU is one of {MTUS}")
    return value


Automatic = Annotated[int | None, BeforeValidator(_number_or_auto)]


class NicConfig(Section):
    """The keys of any backend that makes reliable connections."""

    doorbell: str = "auto"
    rings: Literal["auto", "gpu", "host"] = "auto"
    flush: Literal["auto", "always"] = "auto"
    pcie_ordering: Literal["auto", "strict"] = "auto"
    atomics: Literal["auto", "never"] = "auto"
    data_direct: Literal["auto", "never"] = "auto"
    gid_index: Automatic = Field(default=None, ge=0, le=255)
    mtu: Annotated[Automatic, AfterValidator(_mtu)] = None
    pkey: Automatic = Field(default=None, ge=1, le=0xFFFF)
    service_level: Automatic = Field(default=None, ge=0, le=15)
    traffic_class: Automatic = Field(default=None, ge=0, le=255)
    # As in NCCL: eight tries of 4.096 us * 2**20 take 34 s, which outlasts a congested fabric's pauses.
    ack_timeout: int = Field(default=20, ge=1, le=31)


class Config(NicConfig):
    driver: Literal["auto", "mlx5", "proxy", "soft"] = "auto"
    doorbell: Literal["auto", "regular", "blueflame", "cpu"] = "auto"
    queues: Literal["auto", "devx", "verbs"] = "auto"  # who makes mlx5's QPs

    def why_only_mlx5(self) -> str:
        """Why a driver whose host thread drains the rings cannot follow this config, if it cannot."""
        if self.doorbell in ("regular", "blueflame"):
            return f"the config names the doorbell '{self.doorbell}', which only the mlx5 driver has"
        if self.queues == "devx":
            return "the config names queues = 'devx', which only the mlx5 driver has"
        if self.rings == "gpu":
            return "the config names rings = 'gpu', which only the mlx5 driver has"
        return ""
