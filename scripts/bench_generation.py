"""The built-in generator beside transformers' `generate`, `serve` with one client and with eight, and slow tools."""

import argparse
import json
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import torch
from measuring import FTLAUNCH, events
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from ftlaunch.common.system import free_port, keep_freed_memory
from ftlaunch.config.schema import Config
from ftlaunch.generation.built_in import BuiltInGenerator
from ftlaunch.generation.generator import Request, Sampling
from ftlaunch.model.describe import describe_model
from ftlaunch.model.files import fetch_weights, locate_model
from ftlaunch.model.vocabulary import Vocabulary

SEQUENCES = 32
GROUP = 8
CASES = {
    "32 sequences of 64 tokens": [64] * SEQUENCES,
    "32 sequences of 8 to 128 tokens": [8, 8, 8, 16, 16, 32, 64, 128] * (SEQUENCES // GROUP),
}
SLOW_DESK = """
import time
from ftlaunch.examples.orders import OrderDesk

class Desk(OrderDesk):
    def look_up(self, order: int) -> str:
        time.sleep({seconds})
        return super().look_up(order)
    look_up.__doc__ = OrderDesk.look_up.__doc__
"""


def sampling(options: argparse.Namespace) -> None:
    """Four questions with eight answers each, as in GRPO. Each answer's length is fixed, and the same for both."""
    files = locate_model(Config().model)
    fetch_weights(files)
    folder = files.folder
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    adapter = LoraConfig(r=16, target_modules="all-linear")
    model: Any = get_peft_model(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), adapter).eval()
    lines = (options.data / "gsm8k/train.jsonl").read_text().splitlines()[: SEQUENCES // GROUP]
    chats = [[{"role": "user", "content": json.loads(line)["question"]}] for line in lines for _ in range(GROUP)]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    vocabulary = Vocabulary(model_rows=len(tokenizer), rows=len(tokenizer), pad_id=0, end_ids=[])
    keep_freed_memory()  # As in a worker. Both ways gain from it.
    generator = BuiltInGenerator(model, describe_model(Config(), folder), vocabulary, SEQUENCES)
    generator.generate([Request(prompts[0])], Sampling(max_new_tokens=2))

    def ours(lengths: list[int]) -> None:
        with generator.session() as session:
            for seed, (prompt, length) in enumerate(zip(prompts, lengths, strict=True)):
                session.submit(Request(prompt, seed), Sampling(max_new_tokens=length, temperature=1.0))
            while session.step():
                pass

    def theirs(lengths: list[int]) -> None:
        batch = tokenizer.pad({"input_ids": prompts}, return_tensors="pt")
        model.generate(**batch, do_sample=True, top_k=0, min_new_tokens=max(lengths), max_new_tokens=max(lengths))

    for name, lengths in CASES.items():
        own, plain = (sum(lengths) / _seconds(lambda: way(lengths)) for way in (ours, theirs))  # noqa: B023
        print(f"{name}: {own:.0f} tokens/s, and `generate` {plain:.0f}: {own / plain:.1f}x", flush=True)


def serving(options: argparse.Namespace) -> None:
    port = free_port()
    url = f"http://127.0.0.1:{port}/v1"

    def ask(number: int) -> int:
        messages = [{"role": "user", "content": f"Tell a long story about {number + 2} cats."}]
        body = {"model": name, "messages": messages, "max_tokens": 64, "temperature": 1, "seed": number}
        body["logit_bias"] = {"2": -100}  # The end token
        return int(httpx.post(f"{url}/chat/completions", json=body, timeout=None).json()["usage"]["completion_tokens"])

    with subprocess.Popen([*FTLAUNCH, "serve", options.run, f"--port={port}"]) as server:
        try:
            name = None
            while not name and server.poll() is None:
                time.sleep(0.2)
                with suppress(httpx.TransportError):
                    name = httpx.get(f"{url}/models").json()["data"][0]["id"]
            ask(0)
            rates = []
            for clients in (1, 8):
                began = time.perf_counter()
                with ThreadPoolExecutor(clients) as threads:
                    rates.append(sum(threads.map(ask, range(clients))) / (time.perf_counter() - began))
        finally:
            server.terminate()
    print(f"serve: {rates[0]:.0f} tokens/s for one client, {rates[1]:.0f} for eight: {rates[1] / rates[0]:.1f}x")


def tools(options: argparse.Namespace) -> None:
    """The same steps with a tool that is instant, and with one that takes a second. `--run` must know the tool."""
    for seconds in (0, 1):
        with tempfile.TemporaryDirectory() as scratch:
            desk = Path(scratch) / "desk.py"
            desk.write_text(SLOW_DESK.format(seconds=seconds))
            words = ["example=agent", f"model.name={options.run}", f"grpo.environment={desk}:Desk", "data.eval_size=0"]
            words += ["hardware.threads=1", "train.batch_size=32", "train.max_steps=3", f"run.dir={scratch}/run"]
            subprocess.run([*FTLAUNCH, *words], check=True, capture_output=True)
            steps = events(Path(scratch) / "run", "step")[1:]
        took, turns = (median(step[name] for step in steps) for name in ("seconds", "turns"))
        print(f"a tool of {seconds} s: {took:.1f} s for a step of 32 episodes, with {turns:.1f} turns each", flush=True)


def _seconds(work: Any) -> float:
    """Returns the CPU's time, which a shared host disturbs less than the clock."""
    began = time.process_time()
    work()
    return time.process_time() - began


if __name__ == "__main__":
    parts = {each.__name__: each for each in (sampling, serving, tools)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--data", type=Path, help="for `sampling`: a folder with gsm8k/train.jsonl")
    parser.add_argument("--run", help="for the others: a finished run")
    arguments = parser.parse_args()
    parts[arguments.part](arguments)
