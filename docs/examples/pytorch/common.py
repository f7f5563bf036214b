"""What these examples share: their arguments, a GPT-2, and text to train on."""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

BATCH = 12  # sequences in a step, over all ranks


def parser(description):
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2's name or folder")
    arguments.add_argument("--backend", default="gpunetio")
    arguments.add_argument("--text", type=Path, help="a file to train on; by default, Python's own help")
    arguments.add_argument("--steps", type=int, default=20)
    arguments.add_argument("--length", type=int, default=64, help="tokens in a sequence")
    return arguments


def choose_device():
    if not torch.cuda.is_available():
        return torch.device("cpu")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def load(name, device):
    """With no dropout, so that runs can be compared."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.GPT2LMHeadModel.from_pretrained(name, use_cache=False).to(device).eval()
    return model, transformers.AutoTokenizer.from_pretrained(name)


def batches(tokenizer, options, device):
    """One for each step, the same on every rank."""
    text = options.text.read_text(encoding="utf-8-sig") if options.text else topics["specialnames"]
    sequences = torch.tensor(tokenizer.encode(text)).unfold(0, options.length, 1)
    chosen = torch.randint(len(sequences), (options.steps, BATCH), generator=torch.Generator().manual_seed(0))
    return sequences[chosen].to(device)
