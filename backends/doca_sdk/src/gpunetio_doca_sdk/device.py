from gpunetio.backend import QueueRequest
from gpunetio_doca_sdk.context import SdkContext
from gpunetio_doca_sdk.queue import SdkQueue
from gpunetio_verbs_open.mlx5 import Plan


class SdkDevice(SdkContext):
    def makers(self) -> tuple[str, ...]:
        return ("sdk",)

    def make_queue(self, request: QueueRequest, plan: Plan) -> SdkQueue:
        return SdkQueue(self, request, plan)
