"""Prepares data with a tiny tokenizer, and shows the result as text."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

import pytest

from ftlaunch.config.schema import Config, DataConfig, GrpoSettings, TokenizerConfig, TrainConfig
from ftlaunch.data.prepare import prepare_data
from ftlaunch.data.row_keys import KnownRows
from ftlaunch.data.store import IGNORE_INDEX, Example, Examples
from ftlaunch.data.summary import DataSummary
from ftlaunch.findings import Finding, Refusal
from ftlaunch.model.shape import ModelShape
from ftlaunch.model.vocabulary import Vocabulary
from tests.tiny import tiny_tokenizer

SHARED = Path(__file__).parents[3] / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the public data in ../shared/data is missing")


@cache
def model(encoder_decoder: bool = False, positions: int | None = 4096) -> tuple[Any, Vocabulary, ModelShape]:
    tokenizer = tiny_tokenizer(encoder_decoder=encoder_decoder)
    rows = len(tokenizer)
    vocabulary = Vocabulary(model_rows=rows, rows=rows, pad_id=tokenizer.pad_token_id, end_ids=[tokenizer.eos_token_id])
    shape = ModelShape(model_type="tiny", vocab_size=rows, max_positions=positions, encoder_decoder=encoder_decoder)
    return tokenizer, vocabulary, shape


def user(content: str) -> dict:
    return {"role": "user", "content": content}


def assistant(content: str, **more: Any) -> dict:
    return {"role": "assistant", "content": content, **more}


def system(content: str) -> dict:
    return {"role": "system", "content": content}


def result(content: str, **more: Any) -> dict:
    return {"role": "tool", "content": content, **more}


def calling(*boxes: int, text: str = "", **more: Any) -> dict:
    calls = [{"type": "function", "function": {"name": "find", "arguments": {"box": box}}, **more} for box in boxes]
    return assistant(text, tool_calls=calls)


def write_jsonl(path: Path, rows: list) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def numbered(count: int, prefix: str = "q") -> list[dict]:
    return [{"prompt": f"{prefix}{number}", "completion": f"a{number}"} for number in range(count)]


def spans(tokenizer: Any, example: Example, learned: bool) -> list[str]:
    groups = groupby(zip(example.input_ids, example.labels, strict=True), lambda pair: pair[1] != IGNORE_INDEX)
    return [tokenizer.decode([token for token, _ in group]) for kind, group in groups if kind == learned]


@dataclass
class Prepared:
    config: Config
    tokenizer: Any
    summary: DataSummary
    findings: list[Finding]

    def examples(self, split: str = "train") -> list[Example]:
        stored = Examples(self.summary.folder, split)
        return [stored[index] for index in range(len(stored))]

    def texts(self, split: str = "train") -> list[str]:
        """Each example without the template's marks: `role:content|role:content|`."""
        decoded = (self.tokenizer.decode(example.input_ids) for example in self.examples(split))
        for role in ("system", "user", "assistant"):
            decoded = [text.replace(f"<|im_start|>{role}\n", f"{role}:") for text in decoded]
        return [text.replace("<|im_end|>\n", "|").replace("<|im_end|>", "|") for text in decoded]

    def learned(self) -> list[list[str]]:
        return [spans(self.tokenizer, example, True) for example in self.examples()]

    def marked(self) -> list[str]:
        """Each example with its learned tokens in double brackets."""

        def mark(example: Example) -> Iterator[str]:
            pairs = zip(example.input_ids, example.labels, strict=True)
            for is_learned, group in groupby(pairs, lambda pair: pair[1] != IGNORE_INDEX):
                yield ("[[{}]]" if is_learned else "{}").format(self.tokenizer.decode([token for token, _ in group]))

        return ["".join(mark(example)) for example in self.examples()]

    def codes(self, level: str = "warning") -> list[str]:
        return [finding.code for finding in self.findings if finding.level == level]

    def message(self, code: str) -> str:
        return next(finding.message for finding in self.findings if finding.code == code)


def prepare(
    path: Path | str | None,
    *,
    task: str = "sft",
    seed: int = 0,
    parts: tuple = (),
    template_args: dict | None = None,
    rewards: tuple = (),
    after: Prepared | None = None,
    **data: Any,
) -> Prepared:
    data = {"path": path and str(path), "eval_size": None if "eval_path" in data else 0} | data
    config = Config(
        task=task,
        data=DataConfig(**data),
        train=TrainConfig(seed=seed),
        grpo=GrpoSettings(rewards=list(rewards)),
        tokenizer=TokenizerConfig(template_args=template_args or {}),
    )
    parts = parts or model()
    earlier = after and KnownRows.read(Path(after.summary.folder))
    return Prepared(config, parts[0], *prepare_data(config, *parts, earlier))


def refusal(path: Path | str | None, **settings: Any) -> str:
    with pytest.raises(Refusal) as caught:
        prepare(path, **settings)
    return "\n".join(f"{each.message}\nfix: {each.fix}" for each in caught.value.findings if each.level == "error")
