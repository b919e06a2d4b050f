"""Every measure of one model on a set of rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ftlaunch.common.user_code import changed_files
from ftlaunch.evaluation.benchmarks import Benchmarks
from ftlaunch.evaluation.classes import macro_f1
from ftlaunch.evaluation.episodes import HeldOutEpisodes
from ftlaunch.evaluation.eval_rows import EvalRows, rows_of_file
from ftlaunch.evaluation.json_answers import are_objects, json_measures, text_fields
from ftlaunch.evaluation.labels import Choice, label_set
from ftlaunch.evaluation.likelihood import Labelled, Likelihood
from ftlaunch.evaluation.measures import Measure, own_measure, plain, text_measures
from ftlaunch.evaluation.tool_calls import call_measures
from ftlaunch.evaluation.turns import turns_of
from ftlaunch.findings import note, warning
from ftlaunch.generation.built_in import BuiltInGenerator
from ftlaunch.generation.generator import Completion, Request, Sampling
from ftlaunch.generation.responses import response_template
from ftlaunch.inference.models import Side, TrainedRun
from ftlaunch.inference.progress import Advance, progress
from ftlaunch.model.loading import free_memory
from ftlaunch.rl.figures import readable


@dataclass
class Scores:
    measures: dict[str, Measure] = field(default_factory=dict)
    """By row."""
    preference: list[float] = field(default_factory=list)
    """For each row, the log-probability of its good answer less that of its bad one, where it has those."""
    # The rest is by turn.
    answers: list[str] = field(default_factory=list)
    correct: list[bool] = field(default_factory=list)
    grades: Sequence[float] = ()
    """How good each answer is, where that is a matter of degree."""
    choices: list[Choice] = field(default_factory=list)
    episodes: list[dict[str, Any]] = field(default_factory=list)
    """With all their turns, where there are tools or an environment."""


class LoadedModel:
    def __init__(self, trained: TrainedRun, side: Side) -> None:
        free_memory()
        model: Any = trained.load(side)
        self.side = side
        self.model = model
        self._trained = trained

    @cached_property
    def likelihood(self) -> Likelihood:
        return Likelihood(self.model, self._trained.record.shape)

    @cached_property
    def generator(self) -> BuiltInGenerator:
        return self._trained.generator(self.side, self.model)

    def likeliest_answers(
        self, prompts: Sequence[list[int]], max_tokens: int, advance: Advance, grammar: str | None = None
    ) -> list[Completion]:
        requests = [Request(prompt) for prompt in prompts]
        return self.generator.generate(
            requests, Sampling(max_new_tokens=max_tokens, grammar=grammar), on_finished=advance
        )


class Scoring:
    """It finds what is wrong with the rows, the rewards and the metrics before any weights load."""

    def __init__(self, trained: TrainedRun, rows: EvalRows) -> None:
        self._trained = trained
        self._config = trained.config
        self.rows = rows
        self.findings = list(rows.findings)
        only_scores = self._config.task_spec.gives_scores
        self.turns = [] if only_scores else turns_of(trained, rows.examples, rows.numbers, rows.rows)
        self.references = [turn.reference or "" for turn in self.turns]
        self.expects_json = are_objects(self.references)
        self.text_fields = text_fields(self.references) if self.expects_json else set()
        self.labels = label_set(trained)
        if self.labels and not _are_labels(self.references, self.labels.names):
            self.labels = None  # This file is of another task.
        self._other = None
        if other := self._config.eval.forgetting_path:
            other_rows = rows_of_file(trained, other, detect=True)
            self._other = other_rows.examples
            self.findings += other_rows.findings
        self._episodes = HeldOutEpisodes(trained, rows) if self._config.workload.has_episodes else None
        if self._episodes and (changed := changed_files(trained.result.code, self._episodes.code_checksums)):
            message = f"the code in {changed} has changed since training, so these rewards are not the ones trained on"
            self.findings.append(warning("code_changed", message))
        self._benchmarks = Benchmarks(trained) if self._config.eval.benchmarks else None
        self._template = None
        has_calls = any("tool_calls" in each for row in rows.rows for each in row.messages)
        if (trained.record.data.has_tools or has_calls) and not self._episodes:
            self._template, reads_calls = response_template(trained.encoder(), trained.record.vocabulary.end_ids)
            if not reads_calls:
                message = "this model's form of tool calls is not known, so they are compared as text"
                self.findings.append(warning("tool_calls", message, "give its tokenizer a response_template"))
        for spec in self._config.eval.metric:
            some = self.turns[:3]
            own_measure(spec, self.references[:3], [rows.rows[t.row] for t in some], [t.reference for t in some])

    def score(self, model: LoadedModel) -> Scores:
        if self._config.task_spec.gives_scores:
            return Scores(self._score_pairs(model))
        found = Scores()
        self._score_likelihood(found, model)
        if (self._episodes and self.turns) or any(turn.reference is not None for turn in self.turns):
            by_turn = self._score_answers(found, model) | self._score_labels(found, model)
            places = [turn.row for turn in self.turns]
            found.measures |= {name: each.by_row(places, len(self.rows.rows)) for name, each in by_turn.items()}
        if self._benchmarks:
            found.measures |= self._benchmarks.score(model.model)
        return found

    def _score_pairs(self, model: LoadedModel) -> dict[str, Measure]:
        """For a reward model. A tie counts as half right."""
        pairs = [self.rows.examples[number] for number in self.rows.numbers]
        sequences = [each.input_ids for each in pairs] + [each.rejected_ids or [] for each in pairs]
        with progress(f"{model.side}: scores", len(sequences)) as advance:
            margins = np.subtract(*np.reshape(model.likelihood.rewards(sequences, advance), (2, -1)))
        wanted = np.array([each.margin or 0.0 for each in pairs])
        found = {"loss": np.logaddexp(0, wanted - margins), "preference_accuracy": (np.sign(margins) + 1) / 2}
        return {name: Measure(values.tolist()) for name, values in found.items()}

    def _score_likelihood(self, found: Scores, model: LoadedModel) -> None:
        def loss(sequences: Sequence[Labelled], what: str) -> Measure:
            with progress(f"{model.side}: {what}", len(sequences)) as advance:
                return model.likelihood.losses(sequences, advance)

        examples = [self.rows.examples[number] for number in self.rows.numbers]
        if self._config.task_spec.has_labels and examples:
            found.measures["loss"] = loss([(each.input_ids, each.labels) for each in examples], "loss")
        if self._config.task_spec.examples == "pairs":
            rejected = loss([(each.rejected_ids or [], each.rejected_labels or []) for each in examples], "rejected")
            found.preference = [
                bad - good for good, bad in zip(found.measures["loss"].sums, rejected.sums, strict=True)
            ]
            # By token, since a sum over all of them would mostly say which answer is shorter.
            by_token = zip(found.measures["loss"].values, rejected.values, strict=True)
            found.measures["preference_accuracy"] = Measure([float(good < bad) for good, bad in by_token])
        if self._config.task_spec.examples == "verdicts":
            every = found.measures["loss"]
            is_good = np.array([each.desirable for each in examples])
            found.preference = (np.where(is_good, -1, 1) * every.sums).tolist()
            if is_good.any():  # A lower loss on bad answers would be no gain.
                found.measures["loss"] = Measure(every.values, (is_good * every.weights).tolist())
        if self._other:
            others = [self._other[number] for number in range(len(self._other))]
            found.measures["forgetting_loss"] = loss([(each.input_ids, each.labels) for each in others], "second file")

    def _score_answers(self, found: Scores, model: LoadedModel) -> dict[str, Measure]:
        trained = self._trained
        turns = self.turns
        measures = dict[str, Measure]()
        longest = max(map(len, trained.tokenizer(self.references)["input_ids"]))
        room = _answer_room(trained, longest)
        with progress(f"{model.side}: answers", len(turns)) as advance:
            if self._episodes:
                episodes = self._episodes.play(model.generator, [turn.row for turn in turns], room, advance)
                texts = [each.text for each in episodes]
                unfinished = sum(each.is_cut_off for each in episodes)
            else:
                completions = model.likeliest_answers([turn.prompt_ids for turn in turns], room, advance)
                texts = [trained.to_text(each.tokens) for each in completions]
                unfinished = sum(not each.has_ended for each in completions)
        if unfinished and model.side == "tuned":
            message = f"{unfinished:,} of {len(texts):,} tuned answers had not ended, and are scored as far as they got"
            self.findings.append(
                note("answer_cut", message, f"allow more than {room:,} tokens with eval.max_new_tokens")
            )
        found.answers = [text.strip() for text in texts]
        rows = [self.rows.rows[turn.row] for turn in turns]
        if any(turn.reference is not None for turn in turns):
            measures |= (json_measures if self.expects_json else text_measures)(found.answers, self.references)
            found.correct = list(map(bool, measures["exact_match"].values))
            found.grades = measures["rougeL"].values if "rougeL" in measures else ()
        if self._template and (calls := call_measures(self._template, found.answers, self.references)):
            measures |= calls
            arguments = calls["tool_arguments_accuracy"]
            verdicts = zip(arguments.values, arguments.weights or [], found.correct, strict=True)
            found.correct = [bool(as_call) if is_call else as_text for as_call, is_call, as_text in verdicts]
        if self._episodes:
            measures |= self._episodes.measures(episodes)
            found.correct = []  # The rewards judge these answers, and not their wording.
            found.grades = measures["reward"].values
            found.episodes = list(map(readable, episodes)) if self._config.grpo.has_turns else []
        for spec in self._config.eval.metric:
            measures |= own_measure(spec, found.answers, rows, [turn.reference for turn in turns])
        return measures

    def _score_labels(self, found: Scores, model: LoadedModel) -> dict[str, Measure]:
        if not self.labels:
            return {}
        with progress(f"{model.side}: labels", len(self.turns)) as advance:
            found.choices = self.labels.choose(model.generator, [turn.prompt_ids for turn in self.turns], advance)
        known = set(map(plain, self.labels.names))
        chosen = [choice.label for choice in found.choices]
        pairs = zip(chosen, self.references, strict=True)
        return {
            "invalid_labels": Measure([float(plain(answer) not in known) for answer in found.answers]),
            "label_accuracy": Measure([float(plain(label) == plain(reference)) for label, reference in pairs]),
            "macro_f1": Measure([macro_f1(chosen, self.references)]),
        }


def _are_labels(references: list[str], labels: list[str]) -> bool:
    known = set(map(plain, labels))
    return 2 * sum(plain(reference) in known for reference in references) > len(references)


def _answer_room(trained: TrainedRun, longest_reference: int) -> int:
    """How many tokens an answer may have where it is compared with a reference: a little more than the longest."""
    config = trained.config
    usual = longest_reference * 5 // 4 + 4
    return config.eval.max_new_tokens or config.workload.generated_tokens or usual
