"""The baselines that teams race against."""

import sys
from pathlib import Path

from gpunetio_benchmarks.teams import sides
from gpunetio_benchmarks.teams.processes.race import Baseline
from gpunetio_benchmarks.teams.sides import builds

NATIVE, TORCH = f"{sides.__name__}.native", f"{sides.__name__}.pytorch"

NVSHMEM = Baseline(
    "NVSHMEM",
    f"{NATIVE}:Nvshmem",
    build=builds.nvshmem,
    variables={  # one GPU has no use for a network, NCCL or NVLink's multicast
        "NVSHMEM_REMOTE_TRANSPORT": "none",
        "NVSHMEM_DISABLE_NCCL": "1",
        "NVSHMEM_DISABLE_NVLS": "1",
        "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": "lo",
    },
)
PYTORCH = Baseline("PyTorch", f"{TORCH}:SymmetricMemory", variables={"TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1"})
VLLM = Baseline("vLLM", f"{NATIVE}:Vllm", build=builds.vllm)
TENSORRT_LLM = Baseline("TensorRT-LLM", f"{NATIVE}:TensorRtLlm", build=builds.tensorrt_llm)
GLOO = Baseline("gloo", f"{TORCH}:Gloo", needs_gpu=False)

DISTRIBUTED = f"{sides.__name__}.distributed"
GLOO_BACKEND = Baseline("gloo", f"{DISTRIBUTED}:Gloo", needs_gpu=False)
TEAM = Baseline("team", f"{DISTRIBUTED}:Team")


def nccl(multiprocessors: int) -> Baseline:
    """The first wheel's library on sys.path takes the place of PyTorch's own. All of a rank's blocks must fit it."""
    libraries = [str(found) for folder in sys.path if (found := Path(folder, "nvidia/nccl/lib/libnccl.so.2")).exists()]
    variables = {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_MAX_CTAS": str(min(multiprocessors, 64))}
    variables |= {"NCCL_NVLS_ENABLE": "0", "NCCL_IB_DISABLE": "1", "NCCL_SOCKET_IFNAME": "lo"}
    return Baseline(
        "NCCL", f"{DISTRIBUTED}:Nccl", variables=variables | dict(zip(["LD_PRELOAD"], libraries, strict=False))
    )


NAMES = (*(one.name.lower() for one in (NVSHMEM, PYTORCH, VLLM, TENSORRT_LLM, GLOO, TEAM)), "nccl")
