"""What a run saves prompts its model as training did."""

import json
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from ftlaunch.commands import generate
from ftlaunch.data.prompts import encode_prompt
from ftlaunch.data.store import Examples
from ftlaunch.run.folder import RunFolder
from ftlaunch.serving import chat
from tests.data.helpers import assistant, calling, result, user, write_jsonl
from tests.data.templating import IMITATED
from tests.driving import ftlaunch, train

STORED = Path(__file__).parents[1] / "run" / "format_1"
TOOLS = [{"type": "function", "function": {"name": "find", "description": "Finds a box."}}]
HISTORY = [user("Where?"), calling(1), result("2")]


def test_the_result_the_export_and_generate_all_prompt_with_tools_and_arguments(tiny, tmp_path, monkeypatch, capsys):
    rows = write_jsonl(tmp_path / "a.jsonl", [{"messages": [*HISTORY, assistant("a")], "tools": TOOLS}])
    words = [f"model.name={tiny()}", f"data.path={rows}", "data.train_on=last", "train.max_steps=1"]
    words += [f"tokenizer.chat_template={IMITATED / 'thinking_switch.jinja'}", "hardware.device=cpu"]
    run = train(tmp_path / "run", *words, "tokenizer.template_args.enable_thinking=false")
    ftlaunch("export", run, tmp_path / "merged")
    trained = Examples(run / "data", "train")[0].input_ids[:-2]
    for folder in (run / "model", tmp_path / "merged"):
        plain = AutoTokenizer.from_pretrained(folder)
        assert plain.apply_chat_template(HISTORY, TOOLS, add_generation_prompt=True)["input_ids"] == trained
    assert "Finds a box." in plain.decode(trained) and plain.decode(trained).endswith("<think></think>")

    sent, request = [], chat.Request
    monkeypatch.setattr(chat, "Request", lambda prompt, seed: sent.append(prompt) or request(prompt, seed))
    prompts = write_jsonl(tmp_path / "b.jsonl", [{"messages": HISTORY, "tools": TOOLS}])
    generate.main([str(run), "--file", str(prompts), "--json", "--max-new-tokens=1"])
    assert sent == [trained] and json.loads(capsys.readouterr().out)[0]["prompt"] == HISTORY


@pytest.mark.parametrize("name", ["run", "dpo/run", "focal/run"])
def test_a_run_of_the_first_release_is_prompted_as_it_was_trained(name):
    run = RunFolder(STORED / name)
    tokenizer, examples = AutoTokenizer.from_pretrained(run.tokenizer), Examples(run.data, "train")
    example = examples[0]
    prompt = example.input_ids[: example.labels.count(-100)]
    typed = tokenizer.decode(prompt).partition("user\n")[2].partition("<|im_end|>")[0]
    assert encode_prompt(tokenizer, run.data, run.config(), typed) == prompt
