"""The rows that a run is scored on: those that it held out, or a file's."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ftlaunch.common.files import digest_of
from ftlaunch.config.schema import Config
from ftlaunch.data.prepare import prepare_eval_file
from ftlaunch.data.store import Examples, Row, image_digests
from ftlaunch.findings import Finding, refuse
from ftlaunch.inference.models import TrainedRun
from ftlaunch.inference.renamed_columns import with_trained_templates
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.known_rows import rows_known_to_run

HELD_OUT_ROWS = "the held-out rows"
ROW_CHOICES = ("eval_path", "split", "subset", "limit", "eval_size")
"""The keys under `data` that choose rows. Those that a run has stored were meant for its training."""


def scoring_config(run: RunFolder, overrides: Sequence[str]) -> Config:
    """Returns the run's config with these overrides, in which only the overrides choose rows."""
    return with_trained_templates(run, run.config([*(f"~data.{key}" for key in ROW_CHOICES), *overrides]))


@dataclass(frozen=True)
class EvalRows:
    source: str
    """The file that the rows are from, or `HELD_OUT_ROWS`."""
    examples: Examples
    numbers: list[int]
    rows: list[Row]
    seen: int
    """How many rows of the source have a prompt that the model was trained on."""
    findings: list[Finding] = field(default_factory=list)

    def keys(self) -> list[str]:
        """What each row says, whatever a run made of it. Repeats, and the parts of a long row, are numbered."""
        seen: dict[str, int] = {}
        keys = []
        for row in self.rows:
            content = digest_of([row.columns, image_digests(row.prompt_ids)])
            seen[content] = seen.get(content, 0) + 1
            keys.append(f"{content}-{seen[content]}")
        return keys

    def only(self, keys: list[str]) -> "EvalRows":
        places = {key: place for place, key in enumerate(self.keys())}
        chosen = [places[key] for key in keys]
        return replace(self, numbers=[self.numbers[at] for at in chosen], rows=[self.rows[at] for at in chosen])


def eval_rows(trained: TrainedRun) -> EvalRows:
    """Returns the rows that a `scoring_config` chooses."""
    data = trained.config.data
    if data.eval_path:
        return rows_of_file(trained, data.eval_path)
    plain = scoring_config(trained.run, []).data
    if replace(data, limit=None, eval_size=None) != plain:
        raise refuse("config", "these data settings need a file to apply to", "name it with data.eval_path")
    examples = Examples(trained.run.data, "eval")
    if trained.config.eval.benchmarks and not (len(examples) and trained.has_data):
        return EvalRows(HELD_OUT_ROWS, examples, [], [], 0)
    if not len(examples):
        raise refuse("data", f"{trained.name} held no rows out", "name a file with data.eval_path")
    numbers = list(range(len(examples)))[: _row_limit(trained.config)]
    rows = [examples.row(number) for number in numbers]
    summary = trained.record.data
    source = trained.run.settings().data.eval_path or HELD_OUT_ROWS
    return EvalRows(source, examples, numbers, rows, summary.eval_seen, summary.seen_findings())


def rows_of_file(trained: TrainedRun, path: str, *, detect: bool = False) -> EvalRows:
    """Prepares a file as the run prepared its own; or, with `detect`, as a file that has nothing to do with it."""
    config = trained.config
    data = replace(config.data, limit=_row_limit(config))
    stored = trained.run.settings().data
    if path == stored.path and not data.subset:
        data = replace(data, subset=stored.subset)
    record = trained.record
    summary, findings = prepare_eval_file(
        replace(config, data=data),
        trained.tokenizer,
        record.vocabulary,
        record.shape,
        path,
        detect=detect,
        known=rows_known_to_run(trained.run),
    )
    examples = Examples(summary.folder, "eval")
    numbers = list(range(len(examples)))
    return EvalRows(path, examples, numbers, list(map(examples.row, numbers)), summary.eval_seen, findings)


def _row_limit(config: Config) -> int | None:
    size = config.data.eval_size
    if size is not None and size < 1:
        raise refuse("config", f"data.eval_size={size:g} is no number of rows", "choose how many with data.limit")
    return config.data.limit or (None if size is None else int(size))
