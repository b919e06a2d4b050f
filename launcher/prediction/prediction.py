"""Answers every row of a file, and writes the rows back with their answers."""

import shutil
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from itertools import islice
from pathlib import Path

import xxhash

from ftlaunch.common.files import checksum, digest_of, naming_errors
from ftlaunch.common.outputs import Output, locked
from ftlaunch.data.images.files import is_path
from ftlaunch.data.images.stamps import stamp_line
from ftlaunch.data.rows import BadRow
from ftlaunch.evaluation.json_answers import Schema, trained_schema
from ftlaunch.evaluation.labels import label_set
from ftlaunch.evaluation.scores import LoadedModel
from ftlaunch.findings import Finding, warning
from ftlaunch.generation.grammars import json_grammar
from ftlaunch.inference.models import TrainedRun
from ftlaunch.inference.progress import Advance, progress
from ftlaunch.prediction.fields import FieldColumns
from ftlaunch.prediction.journal import Entry, Journal
from ftlaunch.prediction.prompt_files import Place, PromptEncoder, PromptFile
from ftlaunch.prediction.tables.answered import Answer, AnsweredTable
from ftlaunch.prediction.tables.originals import Original
from ftlaunch.prediction.tables.writing import check_fits, write_table

BATCHES_SORTED_TOGETHER = 16
PROBLEMS = {
    "row_cut": ("is longer than data.max_length, and was cut as in training", "set data.max_length=null"),
    "answer_cut": ("has an answer that reached the length limit", "raise eval.max_new_tokens"),
}


@contextmanager
def open_prediction(
    trained: TrainedRun, source: str, typed: Collection[str], output: Output, free: bool, schema: Schema | None = None
) -> Iterator["Prediction"]:
    """Locks the journal beside the output, and copies `source` there: a spreadsheet may save it again, sorted."""
    journal = output.path.with_name(f".{output.path.stem}.partial")
    copies = journal.with_name(f"{journal.name}-input")
    with naming_errors(output.path), locked(journal):
        shutil.rmtree(copies, ignore_errors=True)
        try:
            yield Prediction(trained, PromptFile(trained, source, typed, copies), output, journal, free, schema)
        finally:
            shutil.rmtree(copies, ignore_errors=True)


class Prediction:
    """It has checked all that it can before any weights load."""

    def __init__(
        self, trained: TrainedRun, file: PromptFile, output: Output, journal: Path, free: bool, schema: Schema | None
    ) -> None:
        self._trained = trained
        self._output = output
        self._ending = output.path.suffix.lower()
        self._room = trained.longest_answer
        self.file = file
        self.labels = None if free or schema is not None else label_set(trained)
        self.schema = trained_schema(trained) if schema is None else schema
        is_held = self.schema is not None and not self.labels and (schema is not None or not free)
        self.grammar = json_grammar(self.schema) if is_held else None
        added: dict[str, type] = {"prediction": float if trained.config.task_spec.gives_scores else str}
        if self.labels:
            added["confidence"] = float
        self._fields = FieldColumns(self.schema, [*file.columns, *added])
        added |= self._fields.types
        self.table = AnsweredTable([Original(each, file.header_score) for each in file.readers], added, self._saved)
        check_fits(self.table, self._ending)
        self.journal = Journal(journal, self._key(free))

    def _key(self, free: bool) -> str:
        """Stands for all that the answers depend on."""
        config = self._trained.config
        result = self._trained.result
        weights = [result.weights or str(self._trained.run.path.resolve()), result.step]
        contents = [(reader.content_hash, reader.encoding, reader.sheet) for reader in self.file.readers]
        settings = [asdict(config.data), asdict(config.tokenizer), self._room, free, self.grammar]
        return digest_of([weights, contents, self._image_stamps(), settings])

    def _image_stamps(self) -> str:
        digest = xxhash.xxh3_128()
        if self._trained.record.shape.takes_images:
            for _, conversation in self.file.conversations():
                images = [] if isinstance(conversation, BadRow) else conversation.images
                for image in filter(is_path, images):
                    digest.update(stamp_line(0, str(image), Path()).encode())
        return digest.hexdigest()

    def run(self) -> list[Finding]:
        if self.journal.done < self.file.count:
            self._answer_the_rest()
        with self._output.writing() as staging:
            findings = write_table(staging, self.table, self._ending)
        findings += [*self.table.findings(), *self._row_findings(), *self._changed_files()]
        self.journal.path.unlink()
        return findings

    def _saved(self) -> Iterator[Answer]:
        for entry in self.journal.entries():
            values = {name: entry.get(name) for name in self.table.added}
            yield Answer(entry["file"], entry["line"], values | self._fields.cells(entry.get("prediction")))

    def _answer_the_rest(self) -> None:
        trained = self._trained
        size = self._trained.config.eval.batch_size
        model = LoadedModel(trained, "tuned")
        encoder = PromptEncoder(trained, self._room)
        chunk = size * (1 if trained.record.data.images else BATCHES_SORTED_TOGETHER)
        remaining = self.file.conversations(skip=self.journal.done)
        with progress("predicting", self.file.count, self.journal.done) as advance:
            while rows := list(islice(remaining, chunk)):
                prompts = encoder.encode([conversation for _, conversation in rows])
                good = [each.ids for each in prompts if not isinstance(each, BadRow)]
                answers = iter(self._answers(model, good, advance))
                entries = []
                for (place, _), prompt in zip(rows, prompts, strict=True):
                    if isinstance(prompt, BadRow):
                        entry = {"problem": f"{prompt.problem}, and so no prediction", "fix": prompt.fix}
                    else:
                        entry = next(answers) | ({"problem": "row_cut"} if prompt.is_cut else {})
                    entries.append(place._asdict() | entry)
                advance(len(rows) - len(good))
                self.journal.add(entries)

    def _answers(self, model: LoadedModel, prompts: list[list[int]], advance: Advance) -> list[Entry]:
        if self._trained.config.task_spec.gives_scores:
            return [{"prediction": score} for score in model.likelihood.rewards(prompts, advance)]
        if self.labels:
            choices = self.labels.choose(model.generator, prompts, advance)
            return [{"prediction": label, "confidence": confidence} for label, confidence in choices]
        return [
            {"prediction": self._trained.to_text(each.tokens).strip()}
            | ({} if each.has_ended else {"problem": "answer_cut"})
            for each in model.likeliest_answers(prompts, self._room, advance, self.grammar)
        ]

    def _row_findings(self) -> list[Finding]:
        counts = Counter[str]()
        first: dict[str, Entry] = {}
        for entry in self.journal.entries():
            if problem := entry.get("problem"):
                counts[problem] += 1
                first.setdefault(problem, entry)
        findings = []
        for problem, number in counts.items():
            entry = first[problem]
            row = self.file.name_of(Place(entry["file"], entry["line"]))
            words, fix = PROBLEMS.get(problem, (problem, entry.get("fix", "")))
            others = f"; the same goes for {number - 1:,} more" if number > 1 else ""
            findings.append(warning("data_rows", f"{row} {words}{others}", fix))
        return findings

    def _changed_files(self) -> Iterator[Finding]:
        for reader in self.file.readers:
            if reader.path and reader.path.is_file() and checksum(reader.path) != reader.content_hash:
                message = f"{reader.name} was changed meanwhile; the output has its rows as they were at the start"
                yield warning("data_changed", message, "run the command again for the new rows")
