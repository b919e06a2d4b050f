"""Scores say which rows they are of, and whether the model was trained on those."""

import json
import shutil

import pytest

from ftlaunch.data.row_keys import KnownRows
from ftlaunch.data.store import Examples
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.known_rows import rows_known_to_run
from tests.data.helpers import assistant, user, write_jsonl
from tests.driving import ftlaunch, ftlaunch_json, train

QUICK = ["--suspects=0", "eval.max_new_tokens=2"]


def tickets(numbers):
    return [{"text": f"Ticket {number}", "team": ("money", "things")[number % 2]} for number in numbers]


@pytest.fixture(scope="module")
def stage(job):
    return [*job, "data.prompt=Sort: {text}", "data.response=team", "data.eval_size=null", "train.max_steps=1"]


@pytest.fixture(scope="module")
def first(stage, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stages")
    file = write_jsonl(folder / "small.jsonl", tickets(range(40)))
    return train(folder / "first", *stage, f"data.path={file}", "data.system=Be brief.", "data.limit=39")


def held_out(run):
    examples = Examples(run / "data", "eval")
    return {examples.row(number).columns["text"] for number in range(len(examples))}


@pytest.mark.parametrize("through", ["model", "export", "copy"])
@pytest.mark.release
def test_a_later_stage_holds_out_no_row_of_an_earlier_one(first, stage, tmp_path, through):
    start = tmp_path / "start"
    if through == "export":
        ftlaunch("export", first, start)
    else:
        start = shutil.copytree(first / "model", start) if through == "copy" else first / "model"
    assert not list(start.glob("*.keys"))
    grown = write_jsonl(tmp_path / "grown.jsonl", tickets(range(60, -1, -1)))
    words = [*stage, f"model.name={start}", f"data.path={grown}", "data.eval_size=20", "train.seed=1"]
    ftlaunch("data", *words, "--dump", tmp_path / "dump.jsonl")
    second = train(tmp_path / "second", *words)
    lines = {Examples(first / "data", "train").origin(number).rpartition(" ")[2] for number in range(36)}
    trained_on = {f"Ticket {int(line) - 1}" for line in lines}
    assert held_out(first) < held_out(second) and not held_out(second) & trained_on
    assert (tmp_path / "dump.jsonl").read_text().count('"split": "eval"') == len(held_out(second))


def test_each_file_keeps_its_scores_and_those_on_training_rows_say_so(first, tmp_path):
    run = shutil.copytree(first, tmp_path / "run")
    (tmp_path / "de").mkdir()
    files = [
        write_jsonl(tmp_path / "test.jsonl", tickets(range(100, 145))),
        write_jsonl(tmp_path / "de" / "test.jsonl", [{"text": "2 + 2", "team": "It is four."}]),
    ]
    # This limit equals the one that the run has stored.
    clean = ftlaunch_json("eval", run, f"data.eval_path={files[0]}", "data.limit=39", *QUICK)
    assert (clean["rows"], clean["seen"]) == (39, 0) and "label_accuracy" in clean["tuned"]
    assert "label_accuracy" not in ftlaunch_json("eval", run, f"data.eval_path={files[1]}", *QUICK)["tuned"]
    done = ftlaunch("eval", run, f"data.eval_path={first.parent / 'small.jsonl'}", *QUICK)
    assert "36 of the 40 scored rows" in done.stderr and "36 of them were trained on" in done.stdout

    card = (run / "model" / "README.md").read_text()
    assert f"` label_accuracy ` on 39 rows of ` {tmp_path.name}/test.jsonl `" in card
    assert "` exact_match ` on 1 rows of ` de/test.jsonl `" in card and "small.jsonl `, 36 of them trained on" in card
    page = (run / "report.html").read_text()
    assert page.count("<h2>Evaluation") == 3 and "36 of these rows were trained on" in page

    trained_on = f"data.eval_path={first.parent / 'small.jsonl'}"
    compared = ftlaunch_json("compare", run, first, trained_on, QUICK[1], cwd=tmp_path)
    assert [each["seen"] for each in compared["runs"]] == [36, 36]
    assert sum(each["code"] == "held_out_seen" for each in compared["findings"]) == 2


def test_a_held_out_file_with_training_rows_is_said_with_the_result(job, rows, tmp_path):
    done = ftlaunch(*job, f"data.eval_path={rows}", "train.max_steps=1", f"run.dir={tmp_path}")
    assert "warning: 4 of the 4 scored rows" in done.stdout
    assert [each["code"] for each in ftlaunch_json("status", tmp_path)["warnings"]] == ["held_out_seen"]
    assert "held_out_seen" in (tmp_path / "model" / "README.md").read_text()


@pytest.mark.parametrize("kind", ["template", "chat", "text"])
@pytest.mark.release(but_first=1)
def test_the_rows_of_a_run_that_stored_no_keys_are_recovered_from_its_tokens(first, job, tmp_path, kind):
    if kind == "template":
        run = shutil.copytree(first, tmp_path / "run")
    else:
        chats = [{"messages": [user(f"q{n}"), assistant("a"), user("More"), assistant("b")]} for n in range(9)]
        file = write_jsonl(tmp_path / "a.jsonl", chats if kind == "chat" else [{"text": f"t {n}"} for n in range(9)])
        run = train(tmp_path / "run", *job, f"data.path={file}", "train.max_steps=1")
    stored = KnownRows.read(run / "data")
    for file in (run / "data").glob("*.keys"):
        file.unlink()
    manifest = json.loads((run / "data" / "manifest.json").read_text())
    manifest["sizes"] = {name: size for name, size in manifest["sizes"].items() if name.startswith(("train.", "eval."))}
    (run / "data" / "manifest.json").write_text(json.dumps(manifest))
    recovered = rows_known_to_run(RunFolder(run))
    assert len(recovered.trained) == len(Examples(run / "data", "train"))
    assert set(recovered.trained) < set(stored.trained) and set(recovered.held_out) < set(stored.held_out)
