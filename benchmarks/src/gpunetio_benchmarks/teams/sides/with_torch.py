"""What the sides that use PyTorch share: its process group, stream and graphs."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed

from gpunetio_benchmarks.teams.sides.side import Case, Floats, Form, Side


class TorchSide(Side):
    backend = "gloo"

    def _join(self) -> int:
        """Gives the number of SMs."""
        if self.on_gpu:
            torch.cuda.set_device(0)
        torch.distributed.init_process_group(self.backend)
        self.group, self.where, self.stream = torch.distributed.group.WORLD, "cpu", None
        if not self.on_gpu:
            return 0
        self.where, self.stream = "cuda:0", torch.cuda.Stream()
        torch.cuda.set_stream(self.stream)
        return int(torch.cuda.get_device_properties(0).multi_processor_count)

    def _synchronize(self) -> None:
        if self.stream is not None:
            self.stream.synchronize()

    def _tensor(self, case: Case) -> Any:
        return torch.zeros(case.count, dtype=torch.float32, device=self.where)

    def _repeated(self, case: Case, call: Callable[[], object]) -> Callable[[], object]:
        def loop() -> None:
            for _ in range(case.calls):
                call()

        if case.mode != "graph":
            return loop
        self.place.gather(None)
        call()  # a first call may do what no capture allows
        self._synchronize()
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        loop()
        graph.capture_end()
        replay: Callable[[], object] = graph.replay
        return replay

    def _on_tensors(self, case: Case, call: Callable[[], object], operand: Any, result: Any) -> Form:
        def reset(values: Floats) -> None:
            result.fill_(torch.nan)
            operand.copy_(torch.from_numpy(values))

        return Form(self._repeated(case, call), reset, lambda: result.cpu().numpy(), in_place=operand is result)
