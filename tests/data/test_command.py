import json

import pytest
from huggingface_hub.utils import are_progress_bars_disabled, enable_progress_bars

from ftlaunch.commands.data import main
from ftlaunch.findings import Refusal
from tests.data.helpers import numbered, write_jsonl
from tests.tiny import tiny_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return f"model.name={tiny_model(tmp_path_factory.mktemp('model'))}"


def test_json_and_dump_agree(model, tmp_path, capsys):
    path = write_jsonl(tmp_path / "a.jsonl", numbered(20))
    assert main([model, f"data.path={path}", "--json", "--dump", str(tmp_path / "dump")]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["ok"], result["train"], result["eval"], result["skipped"]) == (True, 18, 2, 0)
    assert sum(each["examples"] for each in result["histogram"]) == 18

    main([model, f"data.path={path}", "--dump", "-"])
    dumped = capsys.readouterr().out
    assert dumped == (tmp_path / "dump").read_text()
    lines = [json.loads(line) for line in dumped.splitlines()]
    assert [line["split"] for line in lines] == ["train"] * 18 + ["eval"] * 2
    assert all(line["labels"][0] == -100 and line["labels"][-1] == line["input_ids"][-1] for line in lines)


def test_learned_tokens_are_marked_and_rows_cannot_drive_the_terminal(model, tmp_path, capsys):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "[red]q[/red] \x1b[2J", "completion": "fine"}])
    main([model, f"data.path={path}"])
    shown = capsys.readouterr().out
    assert "[red]q[/red] \\x1b[2J" in shown and "[[fine<|im_end|>]]" in shown


def test_dump_never_overwrites_the_data(model, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", numbered(1))
    with pytest.raises(Refusal, match="overwrite"):
        main([model, f"data.path={path}", "--dump", str(path)])


def test_it_does_not_advise_running_itself_and_shows_no_progress_bars(model, tmp_path, capfd):
    (tmp_path / "a.csv").write_text("question,answer\nOù est le café?,Là-bas\n", encoding="utf-16")
    enable_progress_bars()
    main([model, f"data.path={tmp_path / 'a.csv'}"])
    said = capfd.readouterr().err
    assert "set data.encoding" in said and "ftlaunch data" not in said
    assert are_progress_bars_disabled()


def test_a_long_text_that_is_held_out_counts_as_one_row(model, tmp_path, capsys):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": f"{number} fox " * 50} for number in range(3)])
    main([model, f"data.path={path}", "data.eval_size=1", "data.max_length=16"])
    assert "1 row held out, as " in capsys.readouterr().out
