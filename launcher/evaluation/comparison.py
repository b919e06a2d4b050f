"""Several runs on the same rows: their scores, the best, and whether each other one is really worse."""

from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ftlaunch.common.terminal import err, findings_json, say
from ftlaunch.evaluation.eval_rows import HELD_OUT_ROWS, EvalRows, eval_rows, scoring_config
from ftlaunch.evaluation.measures import Measure
from ftlaunch.evaluation.row_scores import save_row_scores, saved_row_scores
from ftlaunch.evaluation.scores import LoadedModel, Scoring
from ftlaunch.findings import Finding, note, refuse
from ftlaunch.inference.given_models import open_weights
from ftlaunch.inference.models import TrainedRun
from ftlaunch.run.folder import RunFolder

Measures = dict[str, Measure]
DECIDING = ("reward", "preference_accuracy", "label_accuracy", "tool_arguments_accuracy")
LOWER_IS_BETTER = ("loss", "forgetting_loss", "invalid_labels", "unwanted_tool_calls")


def compare_runs(paths: list[Path], overrides: list[str], by: str | None) -> dict[str, Any]:
    runs = [open_weights(run, scoring_config(run, overrides)) for run in map(RunFolder, paths)]
    findings: list[Finding] = []
    shared = _shared_rows([eval_rows(trained) for trained in runs], findings)
    scores = []
    for trained, rows in zip(runs, shared, strict=True):
        measures, own_findings = _scores(trained, rows)
        scores.append(measures)
        findings += [_naming_the_run(finding, trained) for finding in own_findings]
    names = _comparable(scores, findings)
    if by and by not in names:
        raise refuse("usage", f"these runs have no measure {by!r} in common", f"choose from {', '.join(names)}")
    by = by or _deciding(names)

    def merit(place: int) -> list[float]:
        return [_merit(name, scores[place][name]) for name in (by, "loss") if name in names]

    best = max(range(len(runs)), key=merit)
    described = []
    for place, (trained, own) in enumerate(zip(runs, scores, strict=True)):
        by_row = [name for name in names if len(own[name].values) > 1]
        differences = {name: asdict(own[name].difference(scores[best][name])) for name in by_row if place != best}
        described.append(
            {
                "run": trained.name,
                "step": trained.result.step,
                "seen": shared[place].seen,
                "scores": {name: own[name].mean for name in names},
                "intervals": {name: own[name].interval() for name in by_row},
                "differences": differences,
            }
        )
    paths_of_data = {rows.source for rows in shared}
    return findings_json(list(dict.fromkeys(findings))) | {
        "runs": described,
        "best": runs[best].name,
        "measure": by,
        "rows": len(shared[0].rows),
        "data": (len(paths_of_data) == 1 and paths_of_data.pop()) or HELD_OUT_ROWS,
    }


def _merit(name: str, measure: Measure) -> float:
    return -measure.mean if name in LOWER_IS_BETTER or measure.lower_is_better else measure.mean


def _shared_rows(each_run: list[EvalRows], findings: list[Finding]) -> list[EvalRows]:
    """A row that only some runs held out is one that the others may have trained on."""
    keys = [rows.keys() for rows in each_run]
    common = set(keys[0]).intersection(*keys[1:])
    fix = "score them on one file, with data.eval_path=FILE"
    if not common:
        raise refuse("data", "these runs held out no rows in common", fix)
    if len(common) < max(map(len, keys)):
        findings.append(note("data", f"these runs held out different rows, and have {len(common):,} in common", fix))
    return [rows.only([key for key in keys[0] if key in common]) for rows in each_run]


def _scores(trained: TrainedRun, rows: EvalRows) -> tuple[Measures, list[Finding]]:
    if saved := saved_row_scores(trained, rows):
        return saved, rows.findings
    scoring = Scoring(trained, rows)
    say(f"scoring {trained.name}", console=err)
    measures = scoring.score(LoadedModel(trained, "tuned")).measures
    with suppress(OSError):  # The run may be read-only.
        save_row_scores(trained.run, trained, rows, measures)
    return measures, scoring.findings


def _naming_the_run(finding: Finding, trained: TrainedRun) -> Finding:
    """Says whose finding it is, unless it is about the rows that all runs share."""
    is_of_the_run = finding.code in ("held_out_seen", "answer_cut", "code_changed")
    return replace(finding, message=f"{trained.name}: {finding.message}") if is_of_the_run else finding


def _comparable(scores: list[Measures], findings: list[Finding]) -> list[str]:
    names = [name for name in scores[0] if all(name in each for each in scores)]
    if any("reward" in each for each in scores):
        names.remove("loss")  # It is only the reward with its sign turned.
    elif len({tuple(each["loss"].weights or ()) for each in scores}) > 1 and len(names) > 1:
        findings.append(note("data", "the loss is left out, since these runs learn different tokens of a row"))
        names = [name for name in names if not name.endswith("loss")]
    if not names:
        raise refuse("data", "these runs have no measure in common", "compare runs of one task")
    return names


def _deciding(names: list[str]) -> str:
    """The task's own measure. Long answers seldom match, and their loss tells more than their overlap."""
    of_text = ("loss", "rougeL") if "rougeL" in names else ("exact_match", "loss")
    return next(name for name in (*DECIDING, *of_text, *names) if name in names)
