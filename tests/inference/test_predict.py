import csv
import json
import signal

import pytest

from ftlaunch import Run
from ftlaunch.common.outputs import Output
from ftlaunch.data.prompts import encode_prompt
from ftlaunch.inference.models import TrainedRun
from ftlaunch.prediction.journal import Journal
from ftlaunch.prediction.prediction import open_prediction
from ftlaunch.run.folder import RunFolder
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


@pytest.mark.release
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


@pytest.mark.release
def test_tools_are_offered_from_a_file_or_a_flag(caller, tmp_path):
    row = {"tools": TOOLS, "messages": [{"role": "user", "content": "Weather in Lima?"}]}
    answer = ftlaunch_json("generate", caller, "Weather in Lima?", "--tools", json.dumps(row["tools"]))["tuned"]
    ftlaunch("predict", caller, write_lines(tmp_path / "in.jsonl", [row]), "-o", tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text()) == [row | {"prediction": answer}]
    assert '"name": "get_weather"' in answer
    assert "not a JSON list of tools" in ftlaunch("generate", caller, "Hi", "--tools=[1", expect=2).stderr


@pytest.mark.release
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
    assert sorted(tmp_path.iterdir()) == [source, out]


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


def test_a_file_that_is_sorted_meanwhile_keeps_each_answer_with_its_row(tickets, tmp_path):
    rows = [{"text": text, "team": team} for text, team in TICKETS[:40]]
    source = write_lines(tmp_path / "live.jsonl", rows)
    trained = TrainedRun.open(RunFolder(tickets), RunFolder(tickets).config())
    with open_prediction(trained, str(source), (), Output(tmp_path / "out.csv"), free=False) as prediction:
        prediction._answer_the_rest()
        write_lines(source, sorted([*rows, rows[0]], key=lambda row: row["team"]))
        (finding,) = prediction.run()
    assert [(row["text"], row["prediction"]) for row in read_csv(tmp_path / "out.csv")] == TICKETS[:40]
    assert "changed meanwhile" in finding.message


def test_a_key_counts_also_where_it_has_the_value_of_training(job, tmp_path):
    (source := tmp_path / "rows.csv").write_text("question,answer\nжди,шлюз\nшлюз,жди\n", encoding="cp1251")
    words = [f"data.path={source}", "data.encoding=cp1251", "data.eval_size=0", "train.max_steps=1"]
    run = train(tmp_path / "run", *job, *words)
    ftlaunch("predict", run, source, "data.encoding=cp1251", "eval.max_new_tokens=1", "-o", tmp_path / "out.jsonl")
    assert [row["question"] for row in read_lines(tmp_path / "out.jsonl")] == ["жди", "шлюз"]


@pytest.mark.release
def test_a_renamed_column_fills_the_template_of_training(job, tiny, tmp_path):
    texts = [f"What is {n} and the {n} dog" for n in range(6)]
    data = write_lines(tmp_path / "rows.jsonl", [{"text": text, "c": text.upper()} for text in texts])
    renamed = write_lines(tmp_path / "renamed.jsonl", [{"my msg": text, "c": text.upper()} for text in texts])
    words = [f"data.path={data}", "data.prompt='Say it: {text}?'", "data.response=c", "data.eval_size=0"]
    run = train(tmp_path / "run", *job, *words, f"model.name={tiny(initializer_range=0.15)}", "train.max_steps=1")
    given = ["data.prompt=my msg", "eval.max_new_tokens=6"]
    ftlaunch("predict", run, renamed, *given, "-o", tmp_path / "out.jsonl")
    (run / "eval-answers.jsonl").write_text('{"my_review": "keep this"}\n')
    ftlaunch("eval", run, f"data.eval_path={renamed}", *given, "--suspects=0")
    scored = {row["prompt"]: row["tuned"] for row in read_lines(run / "eval-answers.jsonl")}
    assert [row["prediction"] for row in read_lines(tmp_path / "out.jsonl")] == [scored[f"Say it: {t}?"] for t in texts]
    assert read_lines(run / "eval-answers-kept.jsonl") == [{"my_review": "keep this"}]

    trained = TrainedRun.open(RunFolder(run), RunFolder(run).config())
    message = json.dumps({"text": "hello", "urgent": "my PIN"})
    assert message in trained.tokenizer.decode(encode_prompt(trained.tokenizer, run / "data", trained.config, message))
