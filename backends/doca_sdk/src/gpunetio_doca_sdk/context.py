"""A port, opened through the SDK. Buffers are plain verbs MRs in the SDK's protection domain."""

import dataclasses
from typing import Any

from gpunetio import Unavailable
from gpunetio.backend import Executor, Memory
from gpunetio_doca_sdk.config import OWN_CAPABILITIES, Config
from gpunetio_doca_sdk.gpu import Gpu
from gpunetio_doca_sdk.sdk import declarations
from gpunetio_doca_sdk.sdk.calls import Sdk, SdkError
from gpunetio_verbs_open.mlx5 import Mlx5Device, SharedUars, library, ports


class SdkContext(Mlx5Device):
    """Kernels may store to a doorbell page until they end. So the pages, and all made before them, go only then."""

    last_resort = "verbs_open asks less of the system: set backend = 'verbs_open'."
    config: Config
    gpu: Gpu | None = None
    congestion_group: Any = None

    def __init__(self, sdk: Sdk, port: ports.Port, config: Config, executor: Executor) -> None:
        for feature, setting in config.features().items():
            if feature not in sdk.features:
                raise Unavailable(f"The config names {setting}, which SDK {sdk.version} lacks. Upgrade, or unset it.")
        if "read_depth" not in sdk.features:  # we cannot learn the SDK's default, and every NIC serves one
            port = dataclasses.replace(port, reads_served=1)
        self.sdk = sdk
        self._uars = SharedUars[Any]()
        super().__init__(port, config, executor)
        self.capabilities |= sdk.features & set(OWN_CAPABILITIES)
        self.choices |= {
            "sdk_path": str(sdk.file.parent),
            "sdk_version": sdk.version,
            "ordering": config.ordering,
            "congestion_group": "yes" if self.congestion_group else "no",
        }

    def open_domain(self) -> tuple[Any, Any]:
        sdk, undo = self.sdk, self.after_kernels
        with ports.listed_device(self.fabric.port.device) as listed:
            create = "doca_verbs_bridge_verbs_context_create"
            device = sdk.pointer(library.address_of(listed))
            self.sdk_context = sdk.make(create, "doca_verbs_context_destroy", undo, device, 0)
        self.sdk_domain = sdk.make("doca_verbs_pd_create", "doca_verbs_pd_destroy", undo, self.sdk_context)
        plain = sdk.functions["doca_verbs_bridge_verbs_pd_get_ibv_pd"](self.sdk_domain)
        if not plain:
            raise Unavailable("doca_verbs_bridge_verbs_pd_get_ibv_pd failed: it gave no domain. Reinstall the SDK.")
        self.sdk_device = sdk.make("doca_rdma_bridge_open_dev_from_pd", "doca_dev_close", undo, plain)
        if self.executor.own_memory == "gpu":
            self.gpu = Gpu(sdk, self.executor, undo)
        if hint := self.config.congestion_hint:
            with sdk.attributes("cc_group", {"hint": (hint, len(hint))}) as attributes:
                calls = "doca_verbs_cc_group_create", "doca_verbs_cc_group_destroy"
                self.congestion_group = sdk.make(*calls, undo, self.sdk_context, attributes)
        cast, address = library.declarations().cast, sdk.address(plain)
        return cast("struct ibv_context**", address)[0], cast("struct ibv_pd*", address)  # a domain's first field

    def check_nic(self) -> None:
        """The SDK has accepted it."""

    def export_dmabuf(self, memory: Memory) -> tuple[int, int]:
        return self.gpu.export_dmabuf(memory) if self.gpu else super().export_dmabuf(memory)

    def close(self) -> None:
        if self.gpu:  # a closed queue's object, which holds its rings, may outlive the device
            self.after_kernels.callback(self.gpu.free_all)
        super().close()

    def doorbell_page(self) -> Any:
        return self._uars.take(self._create_uar)

    def _create_uar(self) -> Any:
        arguments = "doca_uar_create", "doca_uar_destroy", self.after_kernels, self.sdk_device
        try:
            return self.sdk.make(*arguments, declarations.UAR_NONCACHE_DEDICATED)
        except SdkError:  # older firmware has only the page that a context shares
            return self.sdk.make(*arguments, declarations.UAR_NONCACHE)
