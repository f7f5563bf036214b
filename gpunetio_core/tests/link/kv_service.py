"""Runs docs/examples/kv_service, and kills its workers."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[3] / "docs/examples/kv_service"
PROMPTS = [
    "The quickest way to move data between two computers is",
    "Once upon a time",
    "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15,",
]
SAVE_SMALL_MODEL = """
import sys, torch, transformers, tokenizers
vocabulary = {each: number for number, each in enumerate(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()))}
transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(sys.argv[1])
torch.manual_seed(0)
sizes = {"vocab_size": 257, "n_embd": 64, "n_layer": 4, "n_head": 4, "bos_token_id": 256, "eos_token_id": 256}
config = transformers.GPT2Config(**sizes, initializer_range=0.3)  # large weights, so that the context matters
transformers.GPT2LMHeadModel(config).save_pretrained(sys.argv[1])
"""


@pytest.fixture
def model(missing_tool, tmp_path):
    """The folder of distilgpt2, or of a small seeded GPT-2 under HF_HUB_OFFLINE."""
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        missing_tool("Install torch and transformers.")
    if os.environ.get("HF_HUB_OFFLINE") == "1":
        subprocess.run([sys.executable, "-c", SAVE_SMALL_MODEL, tmp_path], check=True)
        return tmp_path
    return snapshot_download("distilbert/distilgpt2", allow_patterns=["*.json", "merges.txt", "model.safetensors"])


class Worker:
    def __init__(self, stack, python, name, *arguments):
        """`python` is the command that starts the interpreter."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [*python, FOLDER / f"{name}.py", *map(str, arguments)]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        self.process = subprocess.Popen(command, **pipes, bufsize=1, env=environment, start_new_session=True)
        stack.enter_context(self.process)
        stack.callback(self.send, signal.SIGKILL)

    def send(self, blow):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, blow)

    def line(self):
        return self.process.stdout.readline() or pytest.fail(self.process.stderr.read())

    def says(self, words):
        lines = []
        while not lines or words not in lines[-1]:
            lines.append(self.process.stderr.readline() or pytest.fail("".join(lines)))
        return lines[-1]

    def ask(self):
        print(*PROMPTS, sep="\n", file=self.process.stdin)

    def answers(self):
        answers = [json.loads(self.line()) for _ in PROMPTS]
        assert [answer["as_one_process"] for answer in answers] == [True] * len(PROMPTS)
        return {answer["prompt"]: answer["continuation"] for answer in answers}


def survive_kills(model, prefills_python, decodes_python, host, port, backend):
    options = "--model", model, "--host", host, "--port", port
    with contextlib.ExitStack() as stack:
        prefill = Worker(stack, prefills_python, "prefill", *options)
        decode, doomed = (Worker(stack, decodes_python, "decode", *options, "--check") for _ in range(2))
        prefill.line()
        for worker in (decode, doomed):
            assert f"through {backend}." in worker.says("Connected")
        doomed.ask()
        doomed.line()
        doomed.ask()
        doomed.send(signal.SIGKILL)
        prefill.says("A decode worker")

        decode.ask()
        before = decode.answers()
        assert len(set(before.values())) == len(PROMPTS)
        prefill.send(signal.SIGSTOP)  # so that it dies with requests in hand
        decode.ask()
        print(file=decode.process.stdin)
        decode.says("not 0")  # the prompts before this one have been sent
        prefill.send(signal.SIGKILL)
        assert f"with {len(PROMPTS)} requests unanswered" in decode.says("Lost the prefill worker")
        Worker(stack, prefills_python, "prefill", *options).line()
        assert decode.answers() == before
        decode.process.stdin.close()
        assert decode.process.wait(60) == 0
