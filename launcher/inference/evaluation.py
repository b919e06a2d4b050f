"""Original against tuned, on the same rows. One model is in memory at a time."""

import json
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from rich.progress import track

from ftlaunch.common.files import atomic_write, write_problem
from ftlaunch.common.serialization import write_json
from ftlaunch.common.terminal import err, say
from ftlaunch.common.user_code import changed_files, code_checksums
from ftlaunch.compute.sampling import Sampling
from ftlaunch.compute.scoring import Scorer, padded_batch
from ftlaunch.data.batches import split_by_budget
from ftlaunch.data.prepare import prepare_eval_file
from ftlaunch.data.store import IGNORE_INDEX, Examples, Row
from ftlaunch.findings import Finding, refuse, warning
from ftlaunch.inference.answers import generate_ids, to_text
from ftlaunch.inference.measures import Measure, own_measure, text_measures
from ftlaunch.inference.models import Side, TrainedRun
from ftlaunch.model.internals import transformers_model
from ftlaunch.model.loading import free_memory
from ftlaunch.rewards.calls import RewardError, load_rewards, weighted_totals
from ftlaunch.run.folder import RunFolder

T = TypeVar("T")
TOKENS_PER_PASS = 2048
LONGEST_ANSWER = 512
SIDES: tuple[Side, Side] = ("original", "tuned")
Labelled = tuple[list[int], list[int]]


@dataclass
class _Side:
    measures: dict[str, Measure] = field(default_factory=dict)
    answers: list[str] = field(default_factory=list)
    preference: list[float] = field(default_factory=list)
    """For each pair, the log-probability of the chosen answer less that of the rejected one."""


class Evaluation:
    def __init__(self, trained: TrainedRun) -> None:
        self._trained, self._config = trained, trained.config
        self.findings: list[Finding] = []
        is_own_split = trained.config.data == trained.run.config().data
        path = self._config.data.eval_path
        self._examples = Examples(trained.run.data, "eval") if is_own_split or not path else self._prepare(path)
        count = len(self._examples)
        if not (is_own_split or path):
            stored, data = trained.run.config().data, self._config.data
            if replace(data, limit=stored.limit, eval_size=stored.eval_size) != stored:
                raise refuse("config", "these data settings need a file to apply to", "name it with data.eval_path")
            count = min(count, data.limit or count, int(data.eval_size or 0) or count)
        if not count:
            raise refuse("data", "this run held no rows out", "name a file with data.eval_path")
        self._rows = [self._examples.row(number) for number in range(count)]
        other = self._config.eval.forgetting_path
        self._other = self._prepare(other, detect=True) if other else None
        self._rewards = load_rewards(self._config) if self._config.task_spec.generates else []
        if changed := changed_files(trained.result.code, code_checksums(each.spec for each in self._rewards)):
            message = f"the code in {changed} has changed since training, so these rewards are not the ones trained on"
            self.findings.append(warning("code_changed", message))
        self._folder = trained.run.path
        if problem := write_problem(self._folder):
            self._folder = Path(tempfile.mkdtemp(prefix="ftlaunch-eval-"))
            message = f"{trained.run.path} cannot be written to ({problem}), so the scores go to {self._folder}"
            self.findings.append(warning("access", message))
        for spec in self._config.eval.metric:  # A broken metric is found before any weights load.
            own_measure(spec, [row.reference or "" for row in self._rows[:3]], self._rows[:3])

    def _prepare(self, path: str, detect: bool = False) -> Examples:
        config, record = self._config, self._trained.record
        stored, data = self._trained.run.config().data, config.data
        # The run's own `data.limit` was meant for its training rows.
        counted = int(data.eval_size) if data.eval_size and data.eval_size >= 1 else None
        limit = data.limit if data.limit != stored.limit else counted if data.eval_size != stored.eval_size else None
        config = replace(config, data=replace(data, limit=limit), task="sft" if detect else config.task)
        summary, findings = prepare_eval_file(
            config, self._trained.tokenizer, record.vocabulary, record.shape, path, detect=detect
        )
        self.findings += findings
        return Examples(summary.folder, "eval")

    def run(self) -> dict[str, Any]:
        sides = {side: self._measure(side) for side in SIDES}
        if self._config.task_spec.examples == "pairs":
            gains = zip(sides["tuned"].preference, sides["original"].preference, strict=True)
            sides["tuned"].measures["reward_accuracy"] = Measure([float(tuned > original) for tuned, original in gains])
        answers_file = self._save_answers(sides)
        result: dict[str, Any] = {"rows": len(self._rows), "answers": str(answers_file), "intervals": {}}
        for side, found in sides.items():
            means = {name: measure.mean for name, measure in found.measures.items()}
            result[side] = {"loss": None, "exact_match": None} | means
            result["intervals"][side] = {name: m.interval() for name, m in found.measures.items() if len(m.values) > 1}
        result["data"] = self._config.data.eval_path or "the held-out rows"
        result |= {"step": self._trained.result.step, "weights": self._trained.result.weights}
        write_json(RunFolder(self._folder).eval_file, {"format": 1, **result})
        return result

    def _measure(self, side: Side) -> _Side:
        free_memory()
        model, found, rows = self._trained.load(side), _Side(), self._rows
        scorer = Scorer(transformers_model(model))
        device = model.get_input_embeddings().weight.device
        if self._trained.record.shape.packable and model.config._attn_implementation == "sdpa":
            scorer.try_packing(device)

        def loss(sequences: Sequence[Labelled], what: str) -> Measure:
            return _mean_losses(scorer, sequences, device, f"{side}: {what}")

        pairs = [self._examples[number] for number in range(len(rows))]
        if not self._config.task_spec.generates:
            found.measures["loss"] = loss([(each.input_ids, each.labels) for each in pairs], "loss")
        if self._config.task_spec.examples == "pairs":
            rejected = loss([(each.rejected_ids or [], each.rejected_labels or []) for each in pairs], "rejected")
            found.preference = [
                bad - good for good, bad in zip(_sums(found.measures["loss"]), _sums(rejected), strict=True)
            ]
            found.measures["preference_accuracy"] = Measure([float(margin > 0) for margin in found.preference])
        if self._other:
            others = [self._other[number] for number in range(len(self._other))]
            found.measures["forgetting_loss"] = loss([(each.input_ids, each.labels) for each in others], "second file")
        if self._rewards or any(row.reference is not None for row in rows):
            self._score_answers(found, side, self._generate(model, side))
        return found

    def _generate(self, model: Any, side: Side) -> list[list[int]]:
        trained, rows, size = self._trained, self._rows, self._config.eval.batch_size
        longest = max(len(ids) for ids in trained.tokenizer([row.reference or "" for row in rows])["input_ids"])
        usual = self._config.grpo.max_completion_length if self._rewards else min(LONGEST_ANSWER, longest * 5 // 4 + 4)
        sampling = Sampling(max_new_tokens=self._config.eval.max_new_tokens or usual)
        order = sorted(range(len(rows)), key=lambda number: -len(rows[number].prompt_ids))
        answers: dict[int, list[int]] = {}
        for start in _tracked(range(0, len(rows), size), f"{side}: answers"):
            prompts = [rows[number].prompt_ids for number in order[start : start + size]]
            answers |= zip(
                order[start:], generate_ids(model, trained.record_for(side), prompts, sampling), strict=False
            )
        return [answers[number] for number in range(len(rows))]

    def _score_answers(self, found: _Side, side: Side, ids: list[list[int]]) -> None:
        rows = self._rows
        texts = [to_text(self._trained.tokenizer, self._trained.record_for(side), each) for each in ids]
        found.answers = [text.strip() for text in texts]
        if any(row.reference is not None for row in rows):
            found.measures |= text_measures(found.answers, [row.reference or "" for row in rows])
        if self._rewards:
            try:
                scores = [reward(rows, texts, ids) for reward in self._rewards]
            except RewardError as problem:
                raise refuse("reward", str(problem), "correct the reward") from problem
            totals = weighted_totals(self._config, scores)
            found.measures |= {"loss": Measure([0 - total for total in totals]), "reward": Measure(totals)}
            for reward, each in zip(self._rewards, scores, strict=True):
                found.measures[f"rewards/{reward.name}"] = Measure([score or 0.0 for score in each])
        for spec in self._config.eval.metric:
            found.measures |= own_measure(spec, found.answers, rows)

    def _save_answers(self, sides: dict[Side, _Side]) -> Path:
        def line(number: int, row: Row) -> str:
            answers = {str(side): found.answers[number] for side, found in sides.items() if found.answers}
            prompt = row.messages[-1]["content"] if row.messages else None
            fields = {"row": self._examples.origin(number), "prompt": prompt, "reference": row.reference, **answers}
            return json.dumps(fields, ensure_ascii=False) + "\n"

        file = self._folder / "eval-answers.jsonl"
        atomic_write(file, "".join(line(number, row) for number, row in enumerate(self._rows)))
        return file


def _tracked(work: Sequence[T], what: str) -> Iterable[T]:
    if err.is_terminal:
        return track(work, what, console=err, transient=True)
    say(f"{what} ...", console=err)
    return work


def _sums(loss: Measure) -> list[float]:
    return [mean * tokens for mean, tokens in zip(loss.values, loss.weights or [], strict=True)]


@torch.no_grad()
def _mean_losses(scorer: Scorer, sequences: Sequence[Labelled], device: torch.device, what: str) -> Measure:
    first = 0 if scorer.model.config.is_encoder_decoder else 1
    counts = [max(1, sum(label != IGNORE_INDEX for label in labels[first:])) for _, labels in sequences]
    means = [0.0] * len(sequences)
    for part in _tracked(split_by_budget([len(ids) for ids, _ in sequences], 64, TOKENS_PER_PASS, scorer.packed), what):
        ids, labels = zip(*(sequences[number] for number in part), strict=True)
        totals = scorer.score(**padded_batch(ids, labels, device)).log_probs.sum(1).tolist()
        for number, total in zip(part, totals, strict=True):
            means[number] = -total / counts[number]
    return Measure(means, counts)
