"""Original against tuned, on the same rows, and what went wrong. One model is in memory at a time."""

import json
import tempfile
from pathlib import Path
from typing import Any

from ftlaunch.common.files import write_problem
from ftlaunch.common.outputs import write_own_file
from ftlaunch.common.serialization import write_json
from ftlaunch.config.paths import as_absolute
from ftlaunch.data.images.files import thumbnails
from ftlaunch.evaluation.classes import class_table, confusions
from ftlaunch.evaluation.eval_rows import eval_rows
from ftlaunch.evaluation.json_answers import differing_fields, parsed
from ftlaunch.evaluation.measures import Measure, plain
from ftlaunch.evaluation.row_scores import save_row_scores
from ftlaunch.evaluation.scores import LoadedModel, Scores, Scoring
from ftlaunch.evaluation.suspects import find_suspects, rows_to_search
from ftlaunch.findings import warning
from ftlaunch.inference.models import Side, TrainedRun
from ftlaunch.run.evaluations import scorecards_beside
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.history import stored
from ftlaunch.run.mirror_state import note_change

FORMAT = 3
MOST_MISTAKES = 20


class Evaluation:
    def __init__(self, trained: TrainedRun, suspect_rows: int | None = None) -> None:
        self._trained = trained
        self._suspect_rows = suspect_rows
        self._scoring = Scoring(trained, eval_rows(trained))
        self.findings = self._scoring.findings
        self._folder = trained.run
        if problem := write_problem(trained.run.path):
            self._folder = RunFolder(Path(tempfile.mkdtemp(prefix="ftlaunch-eval-")))
            message = f"{trained.run.path} cannot be written to ({problem}), so the scores go to {self._folder.path}"
            self.findings.append(warning("access", message))

    def run(self) -> dict[str, Any]:
        trained = self._trained
        scoring = self._scoring
        before = scoring.score(LoadedModel(trained, "original")) if "original" in trained.sides else None
        model = LoadedModel(trained, "tuned")
        tuned = scoring.score(model)
        original = before or tuned
        save_row_scores(self._folder, trained, scoring.rows, tuned.measures)
        if tuned.preference and before:
            gains = zip(tuned.preference, original.preference, strict=True)
            tuned.measures["reward_accuracy"] = Measure([float(after > before) for after, before in gains])

        sides: dict[Side, Scores] = {"original": original, "tuned": tuned}
        answers = [self._answer(place, original, tuned) for place in range(len(scoring.turns))]
        file = self._folder.path / "eval-answers.jsonl"
        write_own_file(file, "".join(json.dumps(answer, ensure_ascii=False) + "\n" for answer in answers))
        result: dict[str, Any] = {"rows": len(scoring.rows.rows), "turns": len(answers), "answers": str(file)}
        result |= {} if before else {"model": trained.name}
        result["intervals"] = {}
        for side, found in sides.items():
            means = {name: measure.mean for name, measure in found.measures.items()}
            result[side] = {"loss": None, "exact_match": None} | means
            result["intervals"][side] = {name: m.interval() for name, m in found.measures.items() if len(m.values) > 1}
        result["data"] = as_absolute(scoring.rows.source)
        result["seen"] = scoring.rows.seen
        result |= {"step": trained.result.step, "weights": trained.result.weights, **_mistakes(answers)}
        for mistake in result["mistakes"]:
            mistake |= thumbnails(scoring.turns[answers.index(mistake)].prompt_ids)
        if scoring.labels:
            chosen = [choice.label for choice in tuned.choices]
            result["labels"] = scoring.labels.names
            result["classes"] = class_table(chosen, scoring.references)
            result["confusions"] = confusions(chosen, scoring.references)
        result["others"] = scorecards_beside(trained.run, result)
        earlier = stored(trained.run.eval_file)
        write_json(self._folder.eval_file, {"format": FORMAT, **result})  # The search may be long, and be interrupted.
        result |= self._suspects(model, earlier)
        write_json(self._folder.eval_file, {"format": FORMAT, **result})
        note_change(self._folder, "eval has written scores since")
        return result

    def _answer(self, place: int, original: Scores, tuned: Scores) -> dict[str, Any]:
        turn = self._scoring.turns[place]
        rows = self._scoring.rows
        origin = rows.examples.origin(rows.numbers[turn.row])
        fields: dict[str, Any] = {
            "row": origin,
            "turn": turn.number,
            "prompt": turn.prompt,
            "reference": turn.reference,
        }
        if tuned.answers:
            fields |= {"original": original.answers[place], "tuned": tuned.answers[place]}
        if tuned.answers and self._scoring.expects_json and parsed(tuned.answers[place]) is not None:
            of_text = self._scoring.text_fields
            fields["differing_fields"] = differing_fields(tuned.answers[place], turn.reference or "", of_text)
        if tuned.episodes:
            fields["episode"] = tuned.episodes[place]
            fields["prompt"] = tuned.episodes[place]["prompt"][-1]["content"]
        if tuned.correct:
            fields |= {"correct": tuned.correct[place], "original_correct": original.correct[place]}
        if tuned.choices:
            choice = tuned.choices[place]
            fields |= choice._asdict() | {"label_correct": plain(choice.label) == plain(turn.reference or "")}
        elif tuned.grades:
            fields["score"] = tuned.grades[place]
        return fields

    def _suspects(self, model: LoadedModel, earlier: dict[str, Any]) -> dict[str, Any]:
        """They depend on the weights alone, so those of an earlier evaluation serve again."""
        trained = self._trained
        weights = self._trained.result.weights
        if not (numbers := rows_to_search(trained, self._suspect_rows)):
            return {}
        if weights and (earlier.get("weights"), earlier.get("rows_searched")) == (weights, len(numbers)):
            suspects = earlier["suspects"]
        else:
            suspects = find_suspects(trained, numbers, model.likelihood, model.generator, self._scoring.labels)
        return {"suspects": suspects, "rows_searched": len(numbers), "training_rows": trained.record.data.train}


def _mistakes(answers: list[dict[str, Any]]) -> dict[str, Any]:
    """The wrong answers that tell most: the lowest scores, or the labels that the model was surest of."""
    wrong = [each for each in answers if not each.get("correct", "score" not in each)]
    wrong.sort(key=lambda each: each.get("score", -each.get("confidence", 0) * (not each.get("label_correct"))))
    is_marked = any("correct" in each for each in answers)
    return {"wrong": len(wrong) if is_marked else None, "mistakes": wrong[:MOST_MISTAKES]}
