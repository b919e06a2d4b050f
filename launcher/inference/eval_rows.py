"""The rows that a run is scored on: those that it held out, or a file's."""

from dataclasses import dataclass, field, replace

from ftlaunch.common.files import digest_of
from ftlaunch.data.prepare import prepare_eval_file
from ftlaunch.data.store import Examples, Row, image_digests
from ftlaunch.findings import Finding, refuse
from ftlaunch.inference.models import TrainedRun


@dataclass(frozen=True)
class EvalRows:
    examples: Examples
    numbers: list[int]
    rows: list[Row]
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
    stored, data = trained.run.config().data, trained.config.data
    if data != stored and data.eval_path:
        examples, findings = prepare_file(trained, data.eval_path)
        count = len(examples)
    else:
        if replace(data, limit=stored.limit, eval_size=stored.eval_size) != stored:
            raise refuse("config", "these data settings need a file to apply to", "name it with data.eval_path")
        examples, findings = Examples(trained.run.data, "eval"), []
        count = len(examples)
        if data != stored:
            count = min(count, data.limit or count, int(data.eval_size or 0) or count)
    if not count:
        raise refuse("data", f"{trained.run.path} held no rows out", "name a file with data.eval_path")
    return EvalRows(examples, list(range(count)), [examples.row(number) for number in range(count)], findings)


def prepare_file(trained: TrainedRun, path: str, detect: bool = False) -> tuple[Examples, list[Finding]]:
    config, record = trained.config, trained.record
    stored, data = trained.run.config().data, config.data
    # The run's own `data.limit` was meant for its training rows.
    counted = int(data.eval_size) if data.eval_size and data.eval_size >= 1 else None
    limit = data.limit if data.limit != stored.limit else counted if data.eval_size != stored.eval_size else None
    config = replace(config, data=replace(data, limit=limit), task="sft" if detect else config.task)
    summary, findings = prepare_eval_file(
        config, trained.tokenizer, record.vocabulary, record.shape, path, detect=detect
    )
    return Examples(summary.folder, "eval"), findings
