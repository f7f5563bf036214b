"""The mlx5 driver: the CPU makes and connects queues, and then kernels post and poll with no CPU on the path."""

from gpunetio import Unavailable
from gpunetio.backend import MemoryKind, Queue, QueueRequest
from gpunetio_verbs_open.mlx5 import objects
from gpunetio_verbs_open.mlx5.context import Mlx5Context
from gpunetio_verbs_open.mlx5.queue import Mlx5Queue, Plan, VerbsQueue
from gpunetio_verbs_open.verbs import library

FIRST_BULK_COPY = 90  # the architecture from which a thread can store 64 bytes at once


class Mlx5Device(Mlx5Context):
    wants_devx = True
    last_resort = "The proxy driver asks less of the system: set driver = 'proxy'."

    def prepare(self) -> None:
        self.check_nic()
        if self.config.doorbell == "blueflame":
            if (self.executor.architecture or FIRST_BULK_COPY) < FIRST_BULK_COPY:
                raise Unavailable("Below sm_90 a kernel cannot copy a WQE in one write. Set doorbell to 'auto'.")
            self.defines = {"GPUNETIO_MLX5_BLUEFLAME": "1"}
        self._plan = plan = self._first_that_works()
        if plan.doorbell != "cpu":
            self.capabilities.add("gpu_doorbell")
        self.flushes = self.config.flush == "always" or (self.needs_flush and "gpu_memory" in self.capabilities)
        self.choices |= {"doorbell": plan.doorbell, "queues": plan.maker, "rings": plan.rings}
        self.choices["flush"] = "yes" if self.flushes else "no"

    def check_nic(self) -> None:
        library.load("mlx5")
        if not self.port.is_mlx5:
            raise Unavailable("It is no ConnectX or BlueField. The proxy driver serves other NICs.")
        objects.check_environment()

    def queue(self, request: QueueRequest) -> Queue:
        return self.make_queue(request, self._plan)

    def make_queue(self, request: QueueRequest, plan: Plan) -> Mlx5Queue:
        return (VerbsQueue if plan.maker == "verbs" else Mlx5Queue)(self, request, plan)

    def makers(self) -> tuple[str, ...]:
        named = getattr(self.config, "queues", "auto")
        return ("devx", "verbs") if named == "auto" else (named,)

    def _plans(self) -> list[Plan]:
        """The best first. `auto` never takes BlueFlame: whether a GPU's copy reaches a NIC as one write is unproven."""
        doorbells = ("regular", "cpu") if self.config.doorbell == "auto" else (self.config.doorbell,)
        best: tuple[MemoryKind, ...] = tuple(dict.fromkeys((self.executor.own_memory, "host")))
        kinds = best if self.config.rings == "auto" else (self.config.rings,)
        plans = [Plan(doorbell, maker, kind) for doorbell in doorbells for maker in self.makers() for kind in kinds]
        return [plan for plan in plans if (plan.maker, plan.rings) != ("verbs", "gpu")] or plans

    def _first_that_works(self) -> Plan:
        plans, refused = self._plans(), dict[Plan, str]()
        for plan in plans:
            try:
                with QueueRequest.for_trial(self.executor) as request:
                    self.make_queue(request, plan).close()
            except Unavailable as error:
                refused[plan] = self.choices[f"not {plan}"] = str(error)
                continue
            warnings = []
            if plan.doorbell != plans[0].doorbell:
                why = [why for other, why in refused.items() if other.doorbell != plan.doorbell][-1]
                warnings.append(f"kernels cannot ring the NIC, so a host thread will. {why}")
            if plan.rings != plans[0].rings:
                why = next(why for other, why in refused.items() if other.doorbell == plan.doorbell)
                warnings.append(f"its queues lie in host memory, which makes posts slower. {why}")
            self.fallback = " Also, ".join(warnings)
            return plan
        raise Unavailable(f"{' '.join(dict.fromkeys(refused.values()))} {self.last_resort}")
