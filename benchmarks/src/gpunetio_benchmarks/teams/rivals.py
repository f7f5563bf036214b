"""The baselines that teams race against."""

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

NAMES = tuple(one.name.lower() for one in (NVSHMEM, PYTORCH, VLLM, TENSORRT_LLM, GLOO))
