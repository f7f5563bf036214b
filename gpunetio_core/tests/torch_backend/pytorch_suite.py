"""Runs PyTorch's own distributed_test, from its wheel. As a program, it prints each test's outcome on a backend:

    python -m torch_backend.pytorch_suite gpunetio [PART PARTS]

The module is loaded as for gloo, so that it admits all that gloo is given, and is then told the backend."""

import functools
import os
import re
import sys
import unittest
from pathlib import Path

from .ranks import Ranks, join

SIZE = 4
# These are given only to MPI or NCCL, but call nothing of theirs.
BEYOND_GLOO = re.compile(
    "all_to_all|reduce_scatter|gather|test_scatter|coalesc|test_batch_isend|test_send_recv|reduce_sum"
)


@functools.cache
def load():
    import torch

    os.environ["BACKEND"] = "gloo"
    if torch.cuda.is_available() and torch.cuda.device_count() < SIZE:
        from . import one_gpu

        one_gpu.pretend_to_have(SIZE)
    from torch.testing._internal.distributed import distributed_test as module

    for backends in module.DistTestCases.backend_feature.values():
        backends.add("gpunetio")
    torch.backends.cudnn.flags(enabled=True, allow_tf32=False).__enter__()  # as PyTorch's own runner does
    return module, type("Suite", (module.TestDistBackend, module.DistributedTest._DistTestBase), {})


def list_tests():
    """Each name, with whether gloo is given it."""
    _, suite = load()
    return {
        name: not getattr(getattr(suite, name), "__unittest_skip__", 0) for name in dir(suite) if name[:5] == "test_"
    }


def run_on_rank(name, backend):
    import torch.distributed as dist
    from torch.testing._internal import common_distributed, common_utils

    module, suite = load()
    if "cuda" in name and not module.torch.cuda.is_available():
        return "skipped"
    folder, test = Path(os.environ["TEMP_DIR"]), suite(name)
    for part in ("barrier", "test_dir"):
        (folder / part).mkdir(exist_ok=True)
    module.BACKEND = "gloo" if "accumulate_gradients" in name else backend  # those build a model only for known names
    module.INIT_METHOD, module.Barrier.barrier_id = f"file://{folder}/again", 0
    os.environ["BACKEND"] = "mpi"  # tests of subgroups want eight ranks for any other, but use three
    test.rank, test.file_name = int(os.environ["RANK"]), str(folder / "store")
    os.environ.pop("TORCH_DISTRIBUTED_DEBUG", None)  # an earlier test may have left it set
    dist.set_debug_level_from_env()
    join(module.CUSTOM_PG_TIMEOUT.get(name, module.default_pg_timeout), backend=backend)
    test._barrier(wait_for=SIZE, timeout=60)
    common_utils.set_rng_seed()
    try:
        getattr(test, name)()
    except unittest.SkipTest:
        return "skipped"
    except SystemExit as ending:
        if ending.code not in [skip.exit_code for skip in common_distributed.TEST_SKIPS.values()]:
            raise
        return "skipped"
    test._barrier(wait_for=SIZE, timeout=60)
    return "passed"


def start():
    return Ranks(SIZE, LOCAL_RANK="0")


def outcome(ranks, name, backend):
    """Raises AssertionError if the test fails."""
    return max(ranks.run("pytorch_suite", "run_on_rank", {"name": name, "backend": backend}))


def outcomes(backend, part=0, parts=1):
    ranks = start()
    try:
        tests = ranks.run("pytorch_suite", "list_tests", {})[0]
        names = [
            name
            for name in tests
            if tests[name] or (backend != "gloo" and BEYOND_GLOO.search(name) and "_err" not in name)
        ]
        for name in names[part::parts]:
            try:
                yield name, outcome(ranks, name, backend)
            except AssertionError as error:
                yield name, f"failed: {error}"
    finally:
        ranks.end()


if __name__ == "__main__":
    for name, said in outcomes(sys.argv[1], *map(int, sys.argv[2:])):
        print(name, said, flush=True)
