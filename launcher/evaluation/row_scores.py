"""Keeps the tuned model's score on each row, so that `compare` need not compute what `eval` or it has before."""

from dataclasses import asdict

from ftlaunch.common.files import digest_of
from ftlaunch.common.serialization import from_json, write_json
from ftlaunch.data.store import image_digests
from ftlaunch.evaluation.eval_rows import EvalRows
from ftlaunch.evaluation.measures import Measure
from ftlaunch.inference.models import TrainedRun
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.history import stored

FILE = "eval-rows.json"
FORMAT = 2


def _key(trained: TrainedRun, rows: EvalRows) -> str | None:
    """None where the scores depend on more than is known here: users' code, a second file, or unnamed weights."""
    config = trained.config
    reads_more = config.eval.metric or config.eval.forgetting_path or config.eval.benchmarks
    if reads_more or config.workload.has_episodes or not trained.result.weights:
        return None
    tokens = [vars(rows.examples[number]) for number in rows.numbers]
    tokens += [{"images": digests} for row in rows.rows if (digests := image_digests(row.prompt_ids))]
    return digest_of([FORMAT, trained.result.weights, asdict(config.eval), asdict(config.model), tokens])


def save_row_scores(folder: RunFolder, trained: TrainedRun, rows: EvalRows, measures: dict[str, Measure]) -> None:
    if key := _key(trained, rows):
        write_json(folder.path / FILE, {"format": FORMAT, "key": key, "measures": measures})


def saved_row_scores(trained: TrainedRun, rows: EvalRows) -> dict[str, Measure] | None:
    saved = stored(trained.run.path / FILE)
    if not saved.get("key") or saved["key"] != _key(trained, rows):
        return None
    return from_json(dict[str, Measure], saved["measures"])
