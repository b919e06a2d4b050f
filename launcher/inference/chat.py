"""What `ftlaunch generate` prints: streamed answers, JSON, or a chat."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from rich.text import Text
from transformers import TextStreamer

from ftlaunch.common.terminal import err, print_findings, print_json, say
from ftlaunch.compute.sampling import Sampling
from ftlaunch.data.chat.messages import Tools
from ftlaunch.data.prompts import encode_prompt
from ftlaunch.findings import note
from ftlaunch.inference.answers import generate_ids, to_text
from ftlaunch.inference.models import Side, TrainedRun
from ftlaunch.model.loading import free_memory

BATCH = 16


def _asked(prompt: Any) -> Any:
    """A prompt without the tools that it offers."""
    return prompt["messages"] if isinstance(prompt, dict) else prompt


class _Streamer(TextStreamer):  # type: ignore[misc]
    def __init__(self, tokenizer: Any, end_ids: list[int]) -> None:
        super().__init__(tokenizer, skip_prompt=True)
        self._end_ids, self._has_begun = end_ids, False

    def put(self, value: torch.Tensor) -> None:
        if self.next_tokens_are_prompt or value.item() not in self._end_ids:
            super().put(value)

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
        self._trained, self._sampling, self._seed = trained, sampling, seed
        self._system, self._tools, self._images = system, tools, list(images)
        self._sides: list[Side] = ["original", "tuned"] if compare else ["tuned"]

    def print_json(self, prompts: list[Any], many: bool) -> None:
        trained, encoded = self._trained, [self._encode(prompt) for prompt in prompts]
        results = [{"prompt": _asked(prompt)} for prompt in prompts]
        for side, model in self._one_at_a_time():
            for start in range(0, len(prompts), BATCH):
                answers = generate_ids(model, trained.record_for(side), encoded[start : start + BATCH], self._sampling)
                for result, ids in zip(results[start:], answers, strict=False):
                    result[side] = self._text(side, ids).strip()
            del model
        print_json(results if many else results[0])

    def stream(self, prompts: list[Any]) -> None:
        self._encode(prompts[0])  # What is wrong with it shows before any weights load.
        for side, model in self._one_at_a_time():
            for prompt in prompts:
                if len(prompts) > 1:
                    say(f"\n> {_asked(prompt)}")
                self._reply(side, model, prompt)
            del model

    def interact(self) -> None:
        models = {side: self._trained.load(side) for side in self._sides}
        histories: dict[Side, list[dict[str, str]]] = {side: [] for side in self._sides}
        self._reseed()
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
                    history.append({"role": "assistant", "content": self._reply(side, models[side], history)})

    def _one_at_a_time(self) -> Iterator[tuple[Side, Any]]:
        for side in self._sides:
            free_memory()
            self._reseed()
            yield side, self._trained.load(side)

    def _reseed(self) -> None:
        torch.manual_seed(torch.seed() if self._seed is None else self._seed)

    def _encode(self, prompt: Any) -> list[int]:
        asked, tools = _asked(prompt), prompt.get("tools") if isinstance(prompt, dict) else None
        messages = [{"role": "user", "content": asked}] if isinstance(asked, str) else asked
        if self._system:
            messages = [{"role": "system", "content": self._system}, *messages[messages[0]["role"] == "system" :]]
        images = self._images or (prompt.get("images") if isinstance(prompt, dict) else None)
        trained, whole = self._trained, {"messages": messages, "tools": self._tools or tools, "images": images}
        return encode_prompt(trained.tokenizer, trained.run.data, trained.config, whole, image_folder=Path.cwd())

    def _reply(self, side: Side, model: Any, prompt: Any) -> str:
        tokenizer, record = self._trained.tokenizer, self._trained.record_for(side)
        if len(self._sides) > 1:
            say(Text(f"{side + ':':<10}", style="bold"), end="")
        streamer = _Streamer(tokenizer, record.vocabulary.end_ids)
        return self._text(side, generate_ids(model, record, [self._encode(prompt)], self._sampling, streamer)[0])

    def _text(self, side: Side, ids: list[int]) -> str:
        """Decodes an answer, and says so if the tuned model had not ended it."""
        record = self._trained.record
        if side == "tuned" and ids[-1] not in record.vocabulary.end_ids:
            message = f"the answer had not ended after {len(ids):,} tokens"
            print_findings([note("answer_cut", message, "allow more with --max-new-tokens")])
        return to_text(self._trained.tokenizer, record, ids)
