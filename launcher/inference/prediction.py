"""Answers every row of a file. A journal keeps the answers until the last, so an interruption costs little."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from itertools import count, islice
from pathlib import Path
from typing import Any

from ftlaunch.common.files import digest_of
from ftlaunch.common.outputs import Output, locked
from ftlaunch.data.rows import BadRow
from ftlaunch.findings import Finding, refuse, warning
from ftlaunch.inference.answers import to_text
from ftlaunch.inference.labels import label_set
from ftlaunch.inference.models import TrainedRun
from ftlaunch.inference.progress import Advance, progress
from ftlaunch.inference.prompt_files import PromptEncoder, PromptFile
from ftlaunch.inference.scores import LoadedModel, answer_room
from ftlaunch.inference.tables import WORKBOOK_ROWS, WRITERS

BATCHES_SORTED_TOGETHER = 16
Entry = dict[str, Any]
"""A row's new columns, and perhaps a `problem` and its `place`."""
PROBLEMS = {
    "prompt_cut": ("has a prompt that is too long, and lost its middle", "raise data.max_length"),
    "answer_cut": ("has an answer that reached the length limit", "raise eval.max_new_tokens"),
}


class Journal:
    """JSON lines: a key for all that the answers depend on, and then an entry for each row."""

    def __init__(self, path: Path, key: str) -> None:
        self.path, self.done = path, 0
        heading, size = json.dumps(key).encode() + b"\n", 0
        with path.open("a+b") as file:
            file.seek(0)
            if file.readline() == heading:
                size = len(heading)
                for line in file:
                    if not line.endswith(b"}\n") or b"\0" in line:  # A crash tore it.
                        break
                    size, self.done = size + len(line), self.done + 1
            file.truncate(size)
            file.write(b"" if size else heading)

    def add(self, entries: list[Entry]) -> None:
        with self.path.open("ab") as file:
            file.write("".join(json.dumps(entry) + "\n" for entry in entries).encode())
        self.done += len(entries)

    def entries(self) -> Iterator[Entry]:
        with self.path.open("rb") as file:
            yield from map(json.loads, islice(file, 1, None))


class Prediction(ExitStack):
    """It holds the lock on `out`, and has checked all that it can before any weights load."""

    def __init__(self, trained: TrainedRun, source: str, output: Output, free: bool) -> None:
        super().__init__()
        self._trained = trained
        self._output = output
        self.file = PromptFile(trained, source)
        out = output.path
        if out.suffix.lower() == ".xlsx" and self.file.count > WORKBOOK_ROWS:
            message = f"there are {self.file.count:,} rows, and a workbook takes {WORKBOOK_ROWS:,}"
            raise refuse("usage", message, "write a .csv or .parquet file")
        self.labels = None if free else label_set(trained)
        self._room = answer_room(trained, trained.record.data.longest_labels)
        config, result = trained.config, trained.result
        contents = [reader.content_hash for reader in self.file.readers]
        weights = [result.weights or str(trained.run.path.resolve()), result.step]
        key = digest_of([weights, contents, asdict(config.data), asdict(config.tokenizer), self._room, free])
        journal = out.with_name(f".{out.stem}.partial")
        self.enter_context(locked(journal))
        self.journal = Journal(journal, key)

    def run(self) -> list[Finding]:
        if self.journal.done < self.file.count:
            self._answer_the_rest()
        added = ["prediction", *(["confidence"] if self.labels else [])]
        names = {name: self._free_name(name) if name in added else name for name in self.file.columns}

        def rows() -> Iterator[dict[str, Any]]:
            for row, entry in zip(self.file.rows(), self.journal.entries(), strict=True):
                yield {names[name]: value for name, value in row.items()} | {name: entry.get(name) for name in added}

        with self._output.writing() as staging:
            WRITERS[self._output.path.suffix.lower()](staging, [*names.values(), *added], rows)
        findings = self._findings()
        self.journal.path.unlink()
        return findings

    def _free_name(self, name: str) -> str:
        """For the file's own column of a name that the answers take."""
        return next(other for number in count(1) if (other := f"{name}_{number}") not in self.file.columns)

    def _answer_the_rest(self) -> None:
        trained, size = self._trained, self._trained.config.eval.batch_size
        model, encoder = LoadedModel(trained, "tuned"), PromptEncoder(trained, self._room)
        chunk = size * (1 if trained.record.data.images else BATCHES_SORTED_TOGETHER)
        remaining = self.file.conversations(skip=self.journal.done)
        with progress("predicting", self.file.count, self.journal.done) as advance:
            while rows := list(islice(remaining, chunk)):
                prompts = encoder.encode([conversation for _, conversation in rows])
                good = [each.ids for each in prompts if not isinstance(each, BadRow)]
                answers, entries = iter(self._answers(model, good, advance)), []
                for (place, _), prompt in zip(rows, prompts, strict=True):
                    if isinstance(prompt, BadRow):
                        entry = {"problem": f"{prompt.problem}, and so no prediction"}
                    else:
                        entry = next(answers) | ({"problem": "prompt_cut"} if prompt.is_cut else {})
                    entries.append(entry | ({"place": place} if "problem" in entry else {}))
                advance(len(rows) - len(good))
                self.journal.add(entries)

    def _answers(self, model: LoadedModel, prompts: list[list[int]], advance: Advance) -> list[Entry]:
        if self._trained.config.task_spec.gives_scores:
            return [{"prediction": score} for score in model.likelihood.rewards(prompts, advance)]
        decoder = model.decoder
        if self.labels:
            choices = self.labels.choose(decoder, prompts, advance)
            return [{"prediction": label, "confidence": confidence} for label, confidence in choices]
        record = self._trained.record
        return [
            {"prediction": to_text(self._trained.tokenizer, record, ids).strip()}
            | ({} if ids[-1] in record.vocabulary.end_ids else {"problem": "answer_cut"})
            for ids in decoder.greedy(prompts, self._room, advance)
        ]

    def _findings(self) -> list[Finding]:
        counts, first = Counter[str](), dict[str, str]()
        for entry in self.journal.entries():
            if problem := entry.get("problem"):
                counts[problem] += 1
                first.setdefault(problem, entry["place"])
        findings = []
        for problem, number in counts.items():
            words, fix = PROBLEMS.get(problem, (problem, ""))
            others = f"; the same goes for {number - 1:,} more" if number > 1 else ""
            findings.append(warning("data_rows", f"{first[problem]} {words}{others}", fix))
        return findings
