import pytest
from hypothesis import given
from hypothesis import strategies as st

import ftlaunch as api
from ftlaunch.config.compose import load_config
from ftlaunch.run.folder import RunFolder
from tests.driving import ftlaunch_json


@given(st.text())
def test_text_from_python_arrives_as_it_is(text):
    keys = ("data.system", "tokenizer.add_tokens", "tokenizer.template_args.style")
    config = load_config(list(zip(keys, (text, [text], text), strict=True)))
    assert (config.data.system, config.tokenizer.add_tokens) == (text, [text])
    assert config.tokenizer.template_args == {"style": text}


@pytest.mark.release
def test_a_run_from_python(job, rows, tmp_path, capsys):
    run = api.train(
        *job,
        {"recovery.drill": "cuda_fault@2", "trainer_args.weight_decay": "0.1", "recipe": "sft_full"},
        run={"dir": tmp_path / "run"},
        train={"max_steps": 3},
        tokenizer={"add_tokens": ("é", 'a "b", c')},
        data={"path": None, "system": "null", "sources": [{"path": rows, "weight": 2}]},
    )
    assert (run.status, run.model) == ("finished", tmp_path / "run" / "model")
    assert "cuda_fault" in capsys.readouterr().out
    config = RunFolder(run.path).config()
    assert (config.tokenizer.add_tokens, config.data.system) == (["é", 'a "b", c'], "null")
    assert [(source.path, source.weight) for source in config.data.sources] == [(str(rows), 2)]
    assert (config.trainer_args, config.lora.enabled) == ({"weight_decay": 0.1}, False)
    expected = ftlaunch_json("generate", run.path, "Grüße", "--max-new-tokens=4")["tuned"]
    assert run.generate("Grüße", max_new_tokens=4) == expected != ""
    assert run.generate(["Hello", [{"role": "user", "content": "Grüße"}]], max_new_tokens=4)[1] == expected
    with pytest.raises(api.Refusal, match="out of range"):
        run.generate("Hello", temperature=-1)
    run.close()


def test_refusals_keep_their_findings(job, tmp_path):
    with pytest.raises(api.Refusal, match="no setting"):
        api.train(train={"lrr": 1})
    (tmp_path / "notes.txt").touch()
    with pytest.raises(api.Refusal, match="holds notes") as refusal:
        api.train(*job, run={"dir": tmp_path})
    assert [(each.code, each.fix) for each in refusal.value.findings] == [("run", "choose another run.dir")]


@pytest.mark.release
def test_a_failed_run_raises(job, tmp_path):
    with pytest.raises(api.TrainingFailed, match="disk_full"):
        api.train(*job, "recovery.drill=disk_full@1", f"run.dir={tmp_path / 'failed'}")
