import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from ftlaunch.compute import divergence
from ftlaunch.config.compose import load_config
from ftlaunch.data.store import IGNORE_INDEX, Examples
from ftlaunch.run.folder import RunFolder
from tests.driving import (
    assert_same_to_rounding,
    assert_same_weights,
    events,
    ftlaunch,
    ftlaunch_json,
    losses,
    train,
    weights,
)
from tests.in_process import train_here
from tests.tiny import tiny_model

WIDER = {"hidden_size": 96, "initializer_range": 0.1}


@pytest.fixture(scope="module")
def words(job, tiny):
    return [*job, "recipe=distill", f"distill.teacher={tiny(**WIDER)}", "train.max_steps=4", "distill.max_new_tokens=5"]


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    path = tmp_path_factory.mktemp("texts") / "texts.jsonl"
    path.write_text(
        "".join(json.dumps({"text": f"Where is order {n}?" + " Hello." * (n % 3)}) + "\n" for n in range(15))
    )
    return f"data.path={path}"


def test_the_loss_is_the_divergence_of_the_models_own_logits_in_any_chunks(words, tiny, tmp_path, monkeypatch):
    """Gemma 2 caps its logits, and this teacher has more rows than the tokenizer has tokens."""
    student = tiny("gemma2", final_logit_softcapping=0.3)
    teacher = tiny("gemma2", final_logit_softcapping=2.0, vocab_size=600, **WIDER)
    monkeypatch.setitem(divergence.FUSED_HEAD_ELEMENTS, "cpu", 1500)
    run = train_here(
        tmp_path / "run", *words, f"model.name={student}", f"distill.teacher={teacher}", "train.max_steps=1"
    )
    models = [AutoModelForCausalLM.from_pretrained(each, attn_implementation="eager") for each in (student, teacher)]
    examples = Examples(RunFolder(run).data, "eval")
    found = []
    for example in map(examples.__getitem__, range(len(examples))):
        own, theirs = (model(torch.tensor([example.input_ids])).logits[0, :-1].detach() for model in models)
        each = torch.kl_div(own.log_softmax(1), theirs[:, : own.shape[1]].log_softmax(1), 0, log_target=True).sum(1)
        found += each[torch.tensor(example.labels[1:]) != IGNORE_INDEX].tolist()
    assert events(run, "eval")[0]["loss"] == pytest.approx(sum(found) / len(found), rel=1e-3)


@pytest.mark.release
def test_rows_without_answers_are_answered_by_the_student_also_through_a_crash(words, texts, tmp_path):
    calm = train(tmp_path / "calm", *words, texts)
    assert RunFolder(calm).config().distill.on_policy is True
    assert events(calm, "eval")[-1]["loss"] < events(calm, "eval")[0]["loss"]
    run = train(tmp_path / "run", *words, texts, "checkpoint.every_steps=2", "recovery.drill=crash@4")
    assert_same_weights(run, calm)
    assert "nothing was changed" in ftlaunch(*words, texts, f"run.dir={calm}").stdout


@pytest.mark.release(but_first=1)
@pytest.mark.parametrize("on_policy", [True, False])
@pytest.mark.parametrize("adapter", [False, True])
def test_sharded_ranks_learn_what_one_does(words, tmp_path, on_policy, adapter):
    words = [*words, f"distill.on_policy={on_policy}", f"lora.enabled={adapter}", "train.lr=1e-4"]
    sharded = train(tmp_path / "two", *words, "hardware.processes=2", "strategy=fsdp")
    assert_same_to_rounding(sharded, train(tmp_path / "one", *words))


@pytest.mark.release(but_first=1)
@pytest.mark.parametrize("quantization", ["none", "4bit"])
def test_a_run_teaches_what_its_adapter_learned(words, on_cpu, tmp_path, quantization):
    run = train_here(tmp_path / "run", *words, f"distill.teacher={on_cpu}", f"distill.quantization={quantization}")
    before, after = (each["loss"] for each in events(run, "eval"))
    assert before > 0.005 and after < 0.8 * before


@pytest.mark.release
def test_the_teacher_is_in_the_plan_and_in_the_runs_identity(words, tiny, tmp_path):
    teacher = shutil.copytree(tiny(**WIDER), tmp_path / "teacher")
    run = train(tmp_path / "run", *words, f"distill.teacher={teacher}", "train.max_steps=1")
    assert any("teacher" in reason for reason in RunFolder(run).plan().reasons)
    assert len(losses(run)) == 1 and "loss" in ftlaunch_json("eval", run, "eval.max_new_tokens=2")["tuned"]
    tiny_model(teacher, hidden_size=96)
    said = ftlaunch("resume", run, "train.max_steps=2", expect=2).stderr
    assert f"the files of {teacher} have changed" in " ".join(said.split())


def test_tokenizers_that_disagree_are_refused(words, tiny, tmp_path):
    said = ftlaunch(*words, f"distill.teacher={tiny(chat=False)}", f"run.dir={tmp_path / 'run'}", expect=2).stderr
    assert "the tokenizers disagree" in said and "<|im_start|>" in said


def test_distillation_needs_a_teacher():
    with pytest.raises(Exception, match="needs a teacher"):
        load_config(["recipe=distill"])


def test_a_student_whose_adapter_trains_token_rows_learns(job, tmp_path):
    words = [*job, "tokenizer.add_tokens=[Think]", "train.max_steps=4"]
    first = train_here(tmp_path / "first", *words)
    run = train_here(tmp_path / "run", *words, "recipe=distill", f"distill.teacher={first}")
    assert any("trainable_tokens" in name for name in weights(run))
    before, after = (each["loss"] for each in events(run, "eval"))
    assert after < before
