import csv
import json
import signal

import openpyxl
import pyarrow.parquet
import pytest

from ftlaunch.api import Run
from ftlaunch.inference.prediction import Journal
from ftlaunch.inference.tables import WRITERS
from tests.driving import finish, ftlaunch, ftlaunch_json, started, train, wait_for
from tests.inference.tasks import INPUTS, TEAMS, TICKETS, TOOLS, read_lines, write_lines


def read_csv(path, **options):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, **options))


def test_rows_keep_their_order_and_columns_and_get_a_label(tickets, tmp_path):
    rows = [
        {"id": f"{n:03}", "prompt": "about my dog", "text": text, "prediction": "mine"}
        for n, (text, _) in enumerate(TICKETS[100:140])
    ]
    rows[7]["text"] = ""
    source, out = write_lines(tmp_path / "new.jsonl", rows), tmp_path / "out" / "answered.csv"
    result = ftlaunch_json("predict", tickets, source, "-o", out)
    found = read_csv(out)
    assert list(found[0]) == ["id", "prompt", "text", "prediction_1", "prediction", "confidence"]
    assert [list(row.values())[:4] for row in found] == [list(row.values()) for row in rows]
    assert [row["prediction"] for row in found] == [team * (n != 7) for n, (_, team) in enumerate(TICKETS[100:140])]
    assert all(0.5 < float(row["confidence"]) <= 1 for row in found if row["text"])
    assert "new.jsonl line 8" in result["findings"][-1]["message"] and result["rows"] == 40
    assert list(out.parent.iterdir()) == [out]


def test_only_real_labels_come_even_from_a_model_that_knows_none(untaught, tmp_path):
    held = read_csv(Run(untaught).predict(INPUTS / "new.csv", tmp_path / "held.csv"))
    assert len(held) == 6 and {row["prediction"] for row in held} <= set(TEAMS.values())
    ftlaunch("predict", untaught, INPUTS / "new.csv", "--free", "-o", tmp_path / "free.jsonl")
    free = read_lines(tmp_path / "free.jsonl")
    assert list(free[0]) == ["id", "text", "prediction"] and not {row["prediction"] for row in free} & {*TEAMS.values()}


@pytest.mark.parametrize("name", ["new.csv", "new.jsonl"])
def test_generate_reads_a_table_as_training_does(tickets, name):
    expected = [row["text"] for row in (read_csv if name == "new.csv" else read_lines)(INPUTS / name)]
    answers = ftlaunch_json("generate", tickets, "--file", INPUTS / name, "--max-new-tokens=1")
    assert [
        each["prompt"][-1]["content"] if isinstance(each["prompt"], list) else each["prompt"] for each in answers
    ] == expected


def test_tools_are_offered_from_a_file_or_a_flag(caller, tmp_path):
    row = {"tools": TOOLS, "messages": [{"role": "user", "content": "Weather in Lima?"}]}
    answer = ftlaunch_json("generate", caller, "Weather in Lima?", "--tools", json.dumps(row["tools"]))["tuned"]
    ftlaunch("predict", caller, write_lines(tmp_path / "in.jsonl", [row]), "-o", tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text()) == [row | {"prediction": answer}]
    assert '"name": "get_weather"' in answer
    assert "not a JSON list of tools" in ftlaunch("generate", caller, "Hi", "--tools=[1", expect=2).stderr


def test_a_template_and_the_system_message_are_those_of_training(job, tiny, tmp_path):
    """A model that is almost random answers differently to any other token."""
    rows = [{"a": f"What is {n}", "b": f"the {n} dog", "c": f"It is {n} " * 3} for n in range(8)]
    data = write_lines(tmp_path / "rows.jsonl", rows)
    words = [f"data.path={data}", "data.prompt='{a} or {b}?'", "data.response=c", "data.system=Be brief."]
    run = train(tmp_path / "run", *job, *words, f"model.name={tiny(initializer_range=0.15)}", "train.max_steps=1")
    ftlaunch("predict", run, data, "eval.max_new_tokens=6", "-o", tmp_path / "out.jsonl")
    ftlaunch("eval", run, f"data.eval_path={data}", "eval.max_new_tokens=6", "--suspects=0")
    predicted = [row["prediction"] for row in read_lines(tmp_path / "out.jsonl")]
    scored = {row["prompt"]: row["tuned"] for row in read_lines(run / "eval-answers.jsonl")}
    assert predicted == [scored[f"{row['a']} or {row['b']}?"] for row in rows] and len(set(predicted)) > 2
    asked = ["generate", run, json.dumps(rows[0]), "--max-new-tokens=6"]
    assert ftlaunch_json(*asked)["tuned"] == predicted[0] != ftlaunch_json(*asked, "--system=Say much.")["tuned"]
    lacking = write_lines(tmp_path / "lacking.jsonl", [{"a": "What"}])
    assert '"b"' in ftlaunch("predict", run, lacking, "-o", tmp_path / "no.csv", expect=2).stderr


def test_it_continues_after_a_stop_and_after_a_kill(tickets, tmp_path):
    source = write_lines(tmp_path / "many.jsonl", [{"n": n, "text": text} for n, (text, _) in enumerate(TICKETS * 4)])
    out, journal = tmp_path / "out.jsonl", tmp_path / ".out.partial"
    words = ["predict", tickets, source, "eval.batch_size=2", "-o", out]
    for number, status in ((signal.SIGTERM, 75), (signal.SIGKILL, -9)):
        before = journal.stat().st_size if journal.exists() else 100
        with started(*words) as process:
            wait_for(lambda size=before: journal.exists() and journal.stat().st_size > size, process)
            process.send_signal(number)
            finish(process, status)
        assert not out.exists()
    assert "of 600 rows were answered before" in ftlaunch(*words).stderr
    assert [(row["n"], row["prediction"]) for row in read_lines(out)] == list(enumerate(t for _, t in TICKETS * 4))


def test_a_journal_drops_a_torn_line_and_answers_to_other_questions(tmp_path):
    path = tmp_path / "journal"
    Journal(path, "key").add([{"prediction": "a"}, {"prediction": "b"}])
    path.write_bytes(path.read_bytes()[:-3])
    assert list(Journal(path, "key").entries()) == [{"prediction": "a"}]
    assert Journal(path, "other key").done == 0


def test_refusals_lose_nothing(tickets, tmp_path):
    (source := tmp_path / "new.csv").write_text(text := "left,right\n1,2\n")
    for words, expected in (
        (["-o", tmp_path / "out.txt"], "end it in one of .csv"),
        (["-o", tmp_path / "out.csv"], "data.prompt=COLUMN"),
        (["-o", source, "data.prompt=left"], "is the file that is read"),
    ):
        assert expected in ftlaunch("predict", tickets, source, *words, expect=2).stderr
    assert list(tmp_path.iterdir()) == [source] and source.read_text() == text


def test_a_lone_column_of_another_name_is_the_prompt_unless_it_holds_ids(tickets, tmp_path):
    (source := tmp_path / "new.csv").write_text(f"Subject\n{TICKETS[1][0]}\n")
    assert 'the prompt is "Subject"' in ftlaunch("predict", tickets, source, "-o", tmp_path / "out.csv").stderr
    assert read_csv(tmp_path / "out.csv")[0]["prediction"] == TICKETS[1][1]
    source.write_text("id\n1\n2\n")
    assert "data.prompt=COLUMN" in ftlaunch("predict", tickets, source, "-o", tmp_path / "out.csv", expect=2).stderr


def written(path, rows):
    WRITERS[path.suffix](path, list(rows[0]), lambda: iter(rows))
    return path


def test_text_is_never_a_formula(tmp_path):
    texts = ["=1+1", "@SUM(A1)", "+cmd|x", " -2+3", "\t=1", "-3.5", 'Zoë,\n"two"']
    rows = [{"=head": text} for text in texts]
    for name, delimiter in (("out.csv", ","), ("out.tsv", "\t")):
        found = [row["'=head"] for row in read_csv(written(tmp_path / name, rows), delimiter=delimiter)]
        assert found == [f"'{text}" for text in texts[:5]] + texts[5:]
    (cells,) = openpyxl.load_workbook(written(tmp_path / "out.xlsx", rows)).active.columns
    assert [(cell.value, cell.data_type) for cell in cells] == [(text, "s") for text in ["=head", *texts]]


def test_parquet_keeps_types_and_takes_mixed_columns_as_text(tmp_path):
    rows = [{"n": 1, "mixed": 1, "list": None}, {"n": 2.5, "mixed": "x", "list": [{"a": 1}]}]
    found = pyarrow.parquet.read_table(written(tmp_path / "out.parquet", rows)).to_pylist()
    assert found == [rows[0] | {"mixed": "1"}, rows[1]]
