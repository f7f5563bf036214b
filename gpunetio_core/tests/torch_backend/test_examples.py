"""The programs in docs/examples/pytorch. They run on a GPU where there is one."""

import os
import re
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.slow

EXAMPLES, MODEL = Path(__file__).parents[3] / "docs/examples/pytorch", "distilbert/distilgpt2"
# Importing transformers is much of the cost, so each rank runs several commands.
IN_TURN = """
import os, runpy, shlex, sys
for command in sys.argv[1:]:
    sys.argv = shlex.split(command)
    sys.path.insert(0, os.path.dirname(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


def torchrun(ranks, *arguments):
    return (
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--local-addr=127.0.0.1",
        *arguments,
    )


def losses_in(printed):
    return [float(loss) for loss in re.findall(r"^step \d+: loss (\S+)$", printed, re.MULTILINE)]


@pytest.fixture(scope="module", params=["small", MODEL])
def model(request, tmp_path_factory):
    """A folder, since the ranks' namespace has no network."""
    if not os.environ.get("CI"):
        pytest.importorskip("transformers")
    if request.param == "small":
        from .against_gloo import save_small_model

        save_small_model(folder := tmp_path_factory.mktemp("model"))
        return folder
    if os.environ.get("HF_HUB_OFFLINE") == "1" and not os.environ.get("CI"):
        pytest.skip("This downloads distilgpt2: unset HF_HUB_OFFLINE.")
    from huggingface_hub import snapshot_download

    return snapshot_download(MODEL, allow_patterns=["*.json", "merges.txt", "model.safetensors"])


@pytest.mark.parametrize("model", ["small"], indirect=True)
def test_four_ranks_give_gloo_s_losses(launch, model, tmp_path):
    printed = launch(*torchrun(4, Path(__file__).with_name("against_gloo.py"), tmp_path))
    where = "cuda" if torch.cuda.is_available() else "cpu"
    assert printed.count(f"gave gloo's losses for 20 steps, through dma,dma,dma,dma, on {where}") == 4


@pytest.mark.parametrize("model", ["small", pytest.param(MODEL, marks=pytest.mark.thorough)], indirect=True)
def test_fine_tuning_and_tensor_parallel_inference(launch, model):
    training = f"{EXAMPLES}/finetune.py --model {model} --steps 2 --length 8"
    commands = training, f"{training} --fsdp", f"{EXAMPLES}/tensor_parallel.py --model {model}"
    printed = launch(*torchrun(3, "--no-python", sys.executable, "-c", IN_TURN, *commands))
    losses = losses_in(printed)
    assert len(losses) == 4
    assert losses[:2] == pytest.approx(losses[2:], rel=1e-4)
    assert re.findall(r": (\d+) of \d+ logits differ in a batch", printed) == ["0"] * 3


@pytest.mark.parametrize("model", ["small", pytest.param(MODEL, marks=pytest.mark.thorough)], indirect=True)
def test_training_that_loses_a_rank_has_the_losses_of_one_that_does_not(launch, model):
    command = sys.executable, EXAMPLES / "survive.py", "--model", model, "--steps", "5", "--length", "16"
    printed = launch(*command, "--ranks", "3", "--kill-at", "3", OMP_NUM_THREADS="1")
    assert re.search("2 ranks repeat step 3, after: .*lost rank 1", printed, re.DOTALL)
    assert losses_in(printed) == pytest.approx(losses_in(launch(*command, "--ranks", "1")), rel=1e-4)
    assert len(losses_in(printed)) == 5


def test_hello(launch):
    assert launch(*torchrun(2, EXAMPLES / "hello.py")).count("tensor([2., 2., 2.])") == 2
