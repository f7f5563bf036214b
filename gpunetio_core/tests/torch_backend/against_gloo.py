"""Under torchrun: the fine-tuning example with a small seeded GPT-2, on gpunetio and on gloo. It takes a folder."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from tokenizers.pre_tokenizers import ByteLevel

import gpunetio.torch

EXAMPLES = Path(__file__).parents[3] / "docs/examples/pytorch"


def save_small_model(folder):
    vocabulary = {character: number for number, character in enumerate(sorted(ByteLevel.alphabet()))}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    torch.manual_seed(0)
    ends = {"bos_token_id": 256, "eos_token_id": 256}
    config = transformers.GPT2Config(vocab_size=257, n_positions=64, n_embd=48, n_layer=2, n_head=12, **ends)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)


def main(folder):
    sys.path.insert(0, str(EXAMPLES))
    import common
    import finetune

    save_small_model(own := f"{folder}/{os.environ['RANK']}")
    options, device = common.parser("").parse_args(["--model", own, "--length", "32"]), common.choose_device()
    losses = {}
    for backend in ("gpunetio", "gloo"):
        dist.init_process_group(backend)
        if backend == "gpunetio":
            team = gpunetio.torch.team()
            through = ",".join(team.queue(rank).backend for rank in range(team.size))
        for options.fsdp in (False, True):
            losses[backend, options.fsdp] = torch.tensor(finetune.train(options, device))
        dist.barrier()
        dist.destroy_process_group()
    for fsdp in (False, True):
        ours, gloos = losses["gpunetio", fsdp], losses["gloo", fsdp]
        torch.testing.assert_close(ours, gloos, rtol=2e-6, atol=0)
        assert ours[-1] < ours[0] - 0.1
    print(f"DDP and FSDP2 gave gloo's losses for {len(ours)} steps, through {through}, on {device.type}")


if __name__ == "__main__":
    main(sys.argv[1])
