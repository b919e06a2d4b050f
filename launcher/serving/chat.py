"""What `ftlaunch generate` prints: streamed answers, JSON, or a chat."""

import random
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from rich.text import Text
from transformers import TextStreamer

from ftlaunch.common.terminal import err, print_findings, print_json, say
from ftlaunch.data.chat.messages import Tools
from ftlaunch.data.prompts import encode_prompt
from ftlaunch.findings import note
from ftlaunch.generation.built_in import BuiltInGenerator
from ftlaunch.generation.generator import Completion, Request, Sampling
from ftlaunch.inference.models import Side, TrainedRun
from ftlaunch.model.loading import free_memory


def _asked(prompt: Any) -> Any:
    """A prompt without the tools that it offers."""
    return prompt["messages"] if isinstance(prompt, dict) else prompt


class _Printer(TextStreamer):  # type: ignore[misc]
    """Prints an answer as its tokens come, without the white space before it."""

    def __init__(self, tokenizer: Any, end_ids: list[int]) -> None:
        super().__init__(tokenizer)
        self._end_ids = end_ids
        self._has_begun = False

    def add(self, token: int) -> None:
        if token not in self._end_ids:
            self.put(torch.tensor([token]))

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        text = text if self._has_begun else text.lstrip()
        self._has_begun = self._has_begun or bool(text)
        say(text, end="\n" if stream_end else "")


class Chat:
    def __init__(
        self,
        trained: TrainedRun,
        sampling: Sampling,
        compare: bool,
        seed: int | None,
        system: str | None = None,
        tools: Tools = None,
        images: Sequence[str] = (),
    ) -> None:
        self._trained = trained
        self._sampling = sampling
        self._seed = seed
        self._system = system
        self._tools = tools
        self._images = list(images)
        self._seeds = random.Random(seed)
        self._sides: list[Side] = ["original", "tuned"] if compare else ["tuned"]

    def print_json(self, prompts: list[Any], many: bool) -> None:
        encoded = [self._encode(prompt) for prompt in prompts]
        results = [{"prompt": _asked(prompt)} for prompt in prompts]
        for side, generator in self._one_at_a_time():
            completions = generator.generate([self._request(each) for each in encoded], self._sampling)
            for result, completion in zip(results, completions, strict=True):
                result[side] = self._text(side, completion).strip()
            del generator
        print_json(results if many else results[0])

    def stream(self, prompts: list[Any]) -> None:
        self._encode(prompts[0])  # What is wrong with it shows before any weights load.
        for side, generator in self._one_at_a_time():
            for prompt in prompts:
                if len(prompts) > 1:
                    say(f"\n> {_asked(prompt)}")
                self._reply(side, generator, prompt)
            del generator

    def interact(self) -> None:
        generators = {side: self._load(side) for side in self._sides}
        histories: dict[Side, list[dict[str, str]]] = {side: [] for side in self._sides}
        say("Type a message. /new starts again, and Ctrl-D ends the chat.", console=err)
        while True:
            say(Text("> ", style="bold"), console=err, end="")
            if not (line := sys.stdin.readline()):
                return
            for side, history in histories.items():
                if line.strip() == "/new":
                    history.clear()
                elif line.strip():
                    history.append({"role": "user", "content": line.strip()})
                    history.append({"role": "assistant", "content": self._reply(side, generators[side], history)})

    def _one_at_a_time(self) -> Iterator[tuple[Side, BuiltInGenerator]]:
        for side in self._sides:
            free_memory()
            self._seeds.seed(self._seed)
            yield side, self._load(side)

    def _load(self, side: Side) -> BuiltInGenerator:
        return self._trained.generator(side, self._trained.load(side))

    def _request(self, prompt: list[int]) -> Request:
        return Request(prompt, self._seeds.getrandbits(32))

    def _encode(self, prompt: Any) -> list[int]:
        asked = _asked(prompt)
        tools = prompt.get("tools") if isinstance(prompt, dict) else None
        messages = [{"role": "user", "content": asked}] if isinstance(asked, str) else asked
        if self._system:
            messages = [{"role": "system", "content": self._system}, *messages[messages[0]["role"] == "system" :]]
        images = self._images or (prompt.get("images") if isinstance(prompt, dict) else None)
        trained = self._trained
        whole = {"messages": messages, "tools": self._tools or tools, "images": images}
        return encode_prompt(trained.tokenizer, trained.run.data, trained.config, whole, image_folder=Path.cwd())

    def _reply(self, side: Side, generator: BuiltInGenerator, prompt: Any) -> str:
        request = self._request(self._encode(prompt))
        if len(self._sides) > 1:
            say(Text(f"{side + ':':<10}", style="bold"), end="")
        printer = _Printer(self._trained.tokenizer, self._trained.record.vocabulary.end_ids)
        (completion,) = generator.generate([request], self._sampling, on_token=printer.add)
        printer.end()
        return self._text(side, completion)

    def _text(self, side: Side, completion: Completion) -> str:
        """Decodes an answer, and says so if the tuned model had not ended it."""
        if side == "tuned" and not completion.has_ended:
            message = f"the answer had not ended after {len(completion.tokens):,} tokens"
            print_findings([note("answer_cut", message, "allow more with --max-new-tokens")])
        return self._trained.to_text(completion.tokens)
