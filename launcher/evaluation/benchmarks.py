"""`eval.benchmarks`: lm-eval's tasks, on a model that is already loaded."""

import math
import statistics
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ftlaunch.common.terminal import install_extra
from ftlaunch.evaluation.measures import Measure
from ftlaunch.findings import did_you_mean, refuse
from ftlaunch.inference.models import TrainedRun


class Benchmarks:
    """It finds the tasks and fetches their data before any weights load."""

    def __init__(self, trained: TrainedRun) -> None:
        if not find_spec("lm_eval"):
            raise refuse("missing_package", "eval.benchmarks needs lm-eval", install_extra("benchmarks"))
        if trained.config.task_spec.gives_scores:
            raise refuse("config", "a reward model writes no text to benchmark", "leave eval.benchmarks out")
        from lm_eval.tasks import TaskManager

        self._trained = trained
        self._names = trained.config.eval.benchmarks
        # Indexing lm-eval's own tasks takes seconds.
        self._manager = TaskManager(include_defaults=not all(Path(name).is_file() for name in self._names))
        for name in self._names:
            self._check(name)

    def _check(self, name: str) -> None:
        known = self._manager.all_tasks
        if name not in known and not Path(name).is_file():
            fix = did_you_mean(name, known, "`lm-eval ls tasks` lists them; a YAML file will do too")
            raise refuse("config", f"lm-eval has no task {name!r}", fix)
        try:
            self._manager.load([name])
        except Exception as problem:  # A task is a config, a data set and perhaps code.
            message = f"the benchmark {name} cannot be loaded: {type(problem).__name__}: {problem}"
            raise refuse("access", message, "check the task, and that its data set can be reached") from None

    def score(self, model: Any) -> dict[str, Measure]:
        """Returns each task's first metric as `benchmarks/TASK`, and its others as `benchmarks/TASK/METRIC`."""
        from lm_eval import simple_evaluate
        from lm_eval.models.huggingface import HFLM

        config = self._trained.config
        backend = "seq2seq" if self._trained.record.shape.encoder_decoder else "causal"
        asked = HFLM(model, tokenizer=self._trained.tokenizer, backend=backend, batch_size=config.eval.batch_size)
        found = simple_evaluate(
            asked, tasks=self._names, limit=config.eval.benchmark_rows, task_manager=self._manager, bootstrap_iters=0
        )
        measures = {}
        for task, figures in found["results"].items():
            metrics = [key for key, value in figures.items() if _is_score(key, value)]
            for key in metrics:
                suffix = "" if key == metrics[0] else "/" + key.removesuffix(",none")
                values = _by_row(key, figures[key], found["samples"].get(task, []))
                higher_is_better = found["higher_is_better"].get(task, {}).get(key.partition(",")[0])
                measures[f"benchmarks/{task}{suffix}"] = Measure(values, lower_is_better=higher_is_better is False)
        return measures


def _is_score(key: str, value: Any) -> bool:
    """lm-eval names each score `METRIC,FILTER`."""
    return "," in key and "_stderr," not in key and isinstance(value, float | int)


def _by_row(key: str, score: float, samples: list[dict[str, Any]]) -> list[float]:
    """Returns the rows' values, which give an interval, if the score is their mean."""
    metric, _, answer_filter = key.partition(",")
    rows = sorted((each for each in samples if each["filter"] == answer_filter), key=lambda each: each["doc_id"])
    values = [each.get(metric) for each in rows]
    numbers = [float(value) for value in values if isinstance(value, float | int)]
    is_mean = numbers and len(numbers) == len(values) and math.isclose(statistics.fmean(numbers), score, abs_tol=1e-9)
    return numbers if is_mean else [score]
