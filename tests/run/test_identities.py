"""What a run depends on and what it makes each have one recorded identity, which is checked wherever it is used."""

import errno
import json
import os
import shutil
import signal
import stat
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file

import ftlaunch as api
from ftlaunch.cli import main
from ftlaunch.common.terminal import findings_json
from ftlaunch.config.compose import load_config
from ftlaunch.data.cache import cached
from ftlaunch.data.store import write_manifest
from ftlaunch.evaluation import evaluation
from ftlaunch.export.export import export
from ftlaunch.failures.diagnosis import refusal_from
from ftlaunch.findings import Refusal
from ftlaunch.inference.models import TrainedRun
from ftlaunch.launch.preflight import identify_model, inspect
from ftlaunch.model.files import locate_model
from ftlaunch.model.identity import identify, is_same
from ftlaunch.model.source import ModelFiles
from ftlaunch.report.page import write_report
from ftlaunch.report.status import run_status
from ftlaunch.run.card import model_card
from ftlaunch.run.continuation import asks_for_more
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.outcome import result_of
from tests.driving import assert_same_weights, events, finish, ftlaunch, started, train, wait_for

MEDDLER = """
import os, pathlib, signal
from ftlaunch.recipes.sft import SftRecipe

class Meddler(SftRecipe):
    def local_batch(self, step, rows):
        run = self.context.run.path
        if step == 3 and not (once := pathlib.Path(__file__ + ".done")).exists():
            once.touch()
            {}
        return super().local_batch(step, rows)
"""


def meddling(folder, action):
    """A recipe that does `action` in its third step, once."""
    (folder / "meddler.py").write_text(MEDDLER.format(action))
    return f"trainer={folder / 'meddler.py'}:Meddler"


@pytest.fixture
def run(on_cpu, tmp_path):
    return Path(shutil.copytree(on_cpu, tmp_path / "run"))


def opened(run):
    return TrainedRun.open(RunFolder(run), RunFolder(run).config())


@torch.no_grad()
def logits(model):
    return model(input_ids=torch.arange(5, 25)[None]).logits


def overwrite(file, at=-64, data=b"\x01" * 8):
    with file.open("r+b") as opened_file:
        opened_file.seek(at, os.SEEK_END if at < 0 else os.SEEK_SET)
        opened_file.write(data)


@pytest.mark.release
def test_an_adapter_keeps_to_its_base_when_that_run_goes_on(job, tmp_path):
    first = train(tmp_path / "first", *job, "recipe=sft_full", "train.max_steps=2")
    second = train(tmp_path / "second", *job, f"model.name={first / 'model'}", "train.max_steps=2")
    expected = logits(opened(second).load("tuned"))
    ftlaunch("resume", first, "train.max_steps=4")
    assert torch.equal(logits(opened(second).load("tuned")), expected)

    later = inspect(load_config([*job, f"model.name={second / 'model'}"]), tmp_path / "tokenizer", None).model
    assert (later.folder, later.adapter) == (str(first / "model-step-000002"), str(second / "model"))
    assert "keeps to the earlier result" in ftlaunch("resume", second, "train.max_steps=3").stderr
    base = json.loads((second / "model" / "adapter_config.json").read_text())["base_model_name_or_path"]
    assert base == str(first / "model-step-000002")
    assert "Adapter for | ` first/model-step-000002" in (second / "model" / "README.md").read_text()

    overwrite(Path(base) / "model.safetensors")
    with pytest.raises(Refusal, match="has changed since"):
        opened(second).load("tuned")


def test_a_restart_refuses_a_base_that_changed_in_mid_run(job, tiny, tmp_path):
    model = Path(shutil.copytree(tiny(), tmp_path / "base-model"))
    damage = f"os.pwrite(os.open({str(model / 'model.safetensors')!r}, os.O_WRONLY), b'1234', 9000); os._exit(1)"
    done = ftlaunch(*job, f"model.name={model}", meddling(tmp_path, damage), f"run.dir={tmp_path / 'run'}", expect=1)
    assert f"the model in {model} has changed" in done.stderr


def test_a_change_between_the_samples_of_a_large_file_is_noticed(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with (weights := tmp_path / "model.safetensors").open("wb") as file:
        file.truncate(2**25)
    known = identify(files := ModelFiles.local(tmp_path))
    os.utime(weights, (1, 1))
    assert is_same(files, known)
    overwrite(weights, 2**16 + 8)
    assert identify(files).sampled == known.sampled and not is_same(files, known)


def test_a_damaged_entry_of_the_cache_is_made_again():
    def build(folder):
        (folder / "train.tokens").write_bytes(b"whole tokens")
        write_manifest(folder, {})

    overwrite(cached("damaged", build) / "train.tokens", 0, bytes(4))
    assert (cached("damaged", build) / "train.tokens").read_bytes() == b"whole tokens"


def test_a_runs_damaged_tokens_are_refused_and_made_again(run, on_cpu):
    overwrite(run / "data" / "train.tokens", 0, bytes(512))
    with pytest.raises(Refusal, match=r"train\.tokens does not match") as refusal:
        opened(run)
    assert "ftlaunch resume" in refusal.value.findings[0].fix
    os.truncate(run / "data" / "eval.tokens", 4)
    done = ftlaunch("resume", run)
    assert "made again" in done.stderr and "already" in done.stdout
    assert (opened(run).run.data / "train.tokens").read_bytes() == (on_cpu / "data" / "train.tokens").read_bytes()


def test_an_edited_config_is_refused_like_an_override(run):
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("max_steps: 10", "max_steps: 12"))
    assert opened(run).config.train.max_steps == 12
    config.write_text(config.read_text().replace("lr: 0.003", "lr: 0.125"))
    assert "was edited: train.lr was 0.003, is now 0.125" in ftlaunch("resume", run, expect=2).stderr
    with pytest.raises(Refusal, match="was edited"):
        opened(run)
    assert '<code class="text">0.003<' in write_report(RunFolder(run)).read_text()


def test_a_damaged_result_is_named_and_written_again(run, on_cpu, job):
    overwrite(weights := run / "model" / "adapter_model.safetensors")
    with pytest.raises(Refusal, match="does not match its checksum"):
        opened(run)
    later = load_config([*job, f"model.name={run / 'model'}"])
    with pytest.raises(Refusal, match="is damaged"):
        identify_model(later, locate_model(later.model), None)
    os.truncate(weights, 5000)
    assert run_status(RunFolder(run)).status == "damaged"
    assert "written again" in ftlaunch("resume", run).stderr
    assert_same_weights(run, on_cpu)
    assert len(events(run, "step")) == 10 and (run / "damaged-model-step-000010").exists()


def test_a_result_outlives_its_history_and_its_checkpoints(run, on_cpu):
    (run / "events.jsonl").unlink()
    status = run_status(RunFolder(run))
    assert (status.status, status.step, status.eval_loss) == ("finished", 10, events(on_cpu, "eval")[-1]["loss"])
    shutil.rmtree(run / "checkpoints")
    (run / "model" / "ftlaunch.json").rename(run / "record")
    assert opened(run).checkpoint is None  # 0.1.0 wrote no record.
    (run / "record").rename(run / "model" / "ftlaunch.json")
    assert "training starts again from step 0" in ftlaunch("resume", run, "train.max_steps=11").stderr
    kept, original = (folder / "adapter_model.safetensors" for folder in (run / "model-step-000010", on_cpu / "model"))
    assert kept.read_bytes() == original.read_bytes()


def test_a_missing_record_is_named(run, job, capsys):
    (run / "run.json").unlink()
    assert main(["report", str(run)]) == 2
    for message in (capsys.readouterr().err, ftlaunch(*job, f"run.dir={run}", expect=2).stderr):
        assert "run.json is missing" in message and "loads without it" in message


def test_a_longer_run_that_was_stopped_exports_its_newest_checkpoint(run, tmp_path):
    ftlaunch("resume", run, "train.max_steps=50", "checkpoint.every_steps=2", "recovery.drill=disk_full@14", expect=1)
    before = os.umask(0o027)
    try:
        export(opened(run), tmp_path / "merged", "fp32", None, "")
    finally:
        os.umask(before)
    card = (tmp_path / "merged" / "README.md").read_text()
    assert "` 12 of 4 examples `" in card and "a checkpoint of a run of 50 steps" in card
    name = "model.layers.0.mlp.up_proj.weight"
    newest = TrainedRun.open(RunFolder(run), RunFolder(run).config(), 12).load("tuned").merge_and_unload()
    assert torch.equal(load_file(tmp_path / "merged" / "model.safetensors")[name], newest.state_dict()[name])
    assert {stat.S_IMODE(file.stat().st_mode) for file in (tmp_path / "merged").iterdir()} == {0o640}


def test_weights_have_the_mode_of_any_other_file(on_cpu):
    modes = {file.stat().st_mode for file in on_cpu.rglob("*.safetensors")}
    assert modes == {(on_cpu / "config.yaml").stat().st_mode}


def test_a_stopped_export_leaves_nothing(on_cpu, tmp_path):
    converter = tmp_path / "convert_hf_to_gguf.py"
    converter.write_text("import time; open(__file__ + '.began', 'w'); time.sleep(60)")
    with started("export", on_cpu, tmp_path / "out" / "merged", "--gguf", "--llama-cpp", tmp_path) as process:
        wait_for(Path(f"{converter}.began").exists, process)
        process.send_signal(signal.SIGTERM)
        finish(process, 128 + signal.SIGTERM)
    assert list((tmp_path / "out").iterdir()) == []


def test_a_run_folder_that_moves_in_mid_run_is_named(job, tmp_path):
    recipe = meddling(tmp_path, "run.rename(run.with_name('elsewhere'))")
    done = ftlaunch(*job, recipe, f"run.dir={tmp_path / 'run'}", expect=1)
    assert f"ftlaunch resume {tmp_path / 'elsewhere'}" in done.stderr
    assert "FileNotFoundError" not in done.stderr and not (tmp_path / "run").exists()


def test_a_file_that_may_not_be_written_is_no_gated_model():
    (finding,) = refusal_from(OSError(errno.EROFS, "Read-only file system", "run/.lock")).findings
    assert "run/.lock" in finding.message and "permissions" in finding.fix and "gated" not in finding.fix


def test_scores_come_also_from_a_run_folder_that_cannot_be_written(run, monkeypatch, tmp_path):
    # Permissions would not stop root.
    monkeypatch.setattr(evaluation, "write_problem", lambda _: "Read-only file system")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    trained = opened(run)
    scoring = evaluation.Evaluation(trained)
    scores = scoring.run()
    assert scores["tuned"]["loss"] == pytest.approx(events(run, "eval")[-1]["loss"], abs=1e-4)
    assert "Read-only" in str(findings_json(scoring.findings)) and not (run / "eval.json").exists()

    shutil.copy(Path(scores["answers"]).with_name("eval.json"), run)
    assert "on 4 rows" in model_card(trained.run, trained.result)
    assert "on 4 rows" not in model_card(trained.run, replace(trained.result, checksums={"a": "b"}))


@pytest.mark.release
def test_everything_describes_the_kept_weights_of_a_sweep_that_was_stopped(job, tmp_path, capsys):
    warns = "self.context.event('note', code='lower_lr', message='went <slower>'); self.context.job.stop_file.touch()"
    words = ["--multirun", *job, "train.max_steps=60", "train.lr=0.3,-1", "train.eval_every=1", "train.patience=3"]
    words += ["train.keep_best=true", meddling(tmp_path, warns)]
    assert "continues the whole sweep" in ftlaunch(*words, cwd=tmp_path, expect=75).stdout
    (run,) = (tmp_path / "runs").glob("sweep-*")
    for bookmark in (tmp_path / "runs").glob(".sweep-*"):  # It may be any time later.
        bookmark.write_text("sweep-earlier")
    run = run.rename(run.with_name("sweep-earlier-0"))
    lines = ftlaunch(*words, cwd=tmp_path, expect=1).stdout.splitlines()
    assert list((tmp_path / "runs").iterdir()) == [run] and events(run, "attempt")[-1]["from_step"] == 3

    scores = {event["step"]: event["loss"] for event in events(run, "eval") if event["step"]}
    best, last = min(scores, key=scores.get), max(scores)
    assert best < last and f"{scores[best]:.3f}" != f"{scores[last]:.3f}"
    status = run_status(RunFolder(run))
    assert (status.step, status.result_step, status.eval_loss) == (last, best, scores[best])
    assert api.Run(run).warnings[0] == "went <slower>"
    assert main(["status", str(run)]) == 0
    (last_line,) = (line for line in lines if line.startswith("finished"))
    for text in (last_line, capsys.readouterr().out):
        assert f"step {best}" in text and f"{scores[best]:.3f}" in text and "went <slower>" in text
    assert f"kept step {best}, lower_lr" in lines[-2] and f"{scores[best]:.3f}" in lines[-2]
    page, card = (run / "report.html").read_text(), (run / "model" / "README.md").read_text()
    assert f"<b>{best}</b>" in page and f"<b>{scores[best]:.3f}</b>" in page and "</strong>: went &lt;slower" in page
    assert f"` {best} of 4 examples `" in card and f"{scores[best]:.4f}" in card and "went <slower>" in card

    folder = RunFolder(run)
    changes = ("train.patience=3", "train.patience=2", "train.patience=4", "train.patience=null")
    assert [asks_for_more(folder, folder.config([each]), 60) for each in changes] == [False, False, True, True]
    (run / "model" / "ftlaunch.json").unlink()  # as 0.1.0 left a result
    assert (result_of(folder).step, result_of(folder).tuned["loss"]) == (best, scores[best])
    ftlaunch("resume", run, "train.patience=4")
    assert events(run, "end")[-1]["step"] > last and (run / f"model-step-{last:06d}").exists()


@pytest.mark.release
def test_a_chain_of_runs_names_its_stages_and_its_result_stands_on_the_first_model(job, tiny, tmp_path):
    first = train(tmp_path / "sft", *job, "train.max_steps=3", "tokenizer.add_tokens=[<new>]", "lora.use_rslora=true")
    words = [*job, "train.max_steps=2", "train.lr=0.02", "lora.r=4"]
    second = train(tmp_path / "dpo", *words, "recipe=dpo", f"model.name={first}", "lora.target_modules=[q_proj]")
    (tmp_path / "scale.py").write_text("SIGN = 1")
    (tmp_path / "judge.py").write_text(
        "import scale\ndef judge(completion_ids, **_): return [scale.SIGN * sum(each) / 999 for each in completion_ids]"
    )
    words += ["recipe=grpo", f"model.name={second / 'model'}", f"grpo.rewards=[{tmp_path / 'judge.py'}:judge]"]
    words += ["grpo.num_generations=2", "grpo.max_completion_length=2", "checkpoint.every_steps=1"]
    third = train(tmp_path / "grpo", *words, "recovery.drill=disk_full@2", expect=1)
    for earlier in (first, second):
        shutil.rmtree(earlier)
    (tmp_path / "scale.py").write_text("SIGN = -1")
    said = "the code in scale.py changed after step 1"
    assert said in ftlaunch("resume", third).stderr
    assert [event["code"] for event in events(third, "warning") if said in event["message"]] == ["code_changed"]

    card = (third / "model" / "README.md").read_text()
    for text in (f"Base model | ` {tiny().name} `", "sft_lora", "` dpo `", "judge.py:judge", "held-out reward", said):
        assert text in card
    assert "held-out loss" not in card and str(tmp_path) not in card + (third / "model" / "ftlaunch.json").read_text()
    expected = logits(opened(third).load("tuned"))
    assert not torch.allclose(expected, logits(opened(third).load("original")), atol=1e-3)
    overwrite(third / "base" / "model.safetensors")
    with pytest.raises(Refusal, match="starting weights"):
        opened(third).load("tuned")
    moved = (third / "model").rename(tmp_path / "moved")
    shutil.rmtree(third)
    torch.testing.assert_close(logits(AutoPeftModelForCausalLM.from_pretrained(moved)), expected, atol=1e-5, rtol=0)
