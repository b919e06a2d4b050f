"""Five failures that people reported, each named for its symptom and rebuilt at small scale."""

import json

import pytest
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from ftlaunch.data.store import Examples
from ftlaunch.findings import Refusal
from ftlaunch.run.folder import RunFolder
from tests.driving import events, failures, ftlaunch, ftlaunch_json, train
from tests.field import plan_for


def write_rows(path, make, count=24):
    path.write_text("".join(json.dumps(make(number)) + "\n" for number in range(count)))
    return f"data.path={path}"


def test_device_kernel_image_is_invalid_when_fsdp_starts():
    with pytest.raises(Refusal) as refusal:
        plan_for("8xa100-old-driver", "llama-7b", "example=full_llama_fsdp")
    assert "cu12" in refusal.value.findings[0].fix
    assert plan_for("8xa100", "llama-7b", "example=full_llama_fsdp").strategy == "fsdp"


@pytest.mark.filterwarnings("error:.*adapter keys")
@pytest.mark.release
def test_src_index_out_of_range_with_batches_above_one(tiny, tmp_path):
    model = tiny("gpt2", chat=False, pad=False, n_positions=64)
    data = write_rows(
        tmp_path / "rows.jsonl", lambda n: {"prompt": "Tell me more. " * (1 + n), "completion": "<done> ok"}
    )
    run = train(
        tmp_path / "run",
        f"model.name={model}",
        data,
        "tokenizer.add_tokens=[<done>]",
        "data.max_length=64",
        "train.batch_size=4",
        "train.max_steps=4",
        "train.precision=fp32",
        "hardware.processes=2",
        "hardware.device=cpu",
    )
    assert failures(run) == []
    assert RunFolder(run).record().data.cut > 0
    rows = len(AutoPeftModelForCausalLM.from_pretrained(run / "model").get_input_embeddings().weight)
    assert rows % 64 == 0
    assert ftlaunch_json("eval", run)["tuned"]["loss"] == pytest.approx(events(run, "eval")[-1]["loss"], abs=1e-4)
    assert AutoTokenizer.from_pretrained(run / "model").pad_token_id < rows


@pytest.mark.release
def test_silent_death_at_a_different_step_each_time(tiny, tmp_path):
    data = write_rows(
        tmp_path / "sql.jsonl",
        lambda n: {"question": f"Row {n}?", "context": "CREATE TABLE t (a INT)", "answer": f"SELECT {n}"},
    )
    run = train(
        tmp_path / "run",
        "example=text_to_sql",
        f"model.name={tiny()}",
        data,
        "train.max_steps=24",
        "recovery.drill=crash@3,crash@23",
    )
    assert failures(run) == [("crash", "retry")] * 2
    assert [event["from_step"] for event in events(run, "attempt")] == [0, 0, 20]
    trained, held_out = (
        {tuple(each.input_ids) for each in Examples(run / "data", split)} for split in ("train", "eval")
    )
    assert held_out
    assert not trained & held_out


@pytest.mark.release
def test_memory_creeps_up_then_unspecified_launch_failure(tiny, tmp_path):
    assert plan_for("2xv100-windows", "qwen-3b", "example=grpo_math").precision == "fp16"
    words = [
        "example=grpo_math",
        f"model.name={tiny()}",
        "grpo.max_completion_length=4",
        "train.batch_size=10",
        "train.max_steps=24",
        "data.eval_size=0",
    ]
    run = train(
        tmp_path / "run",
        *words,
        "hardware.device=cpu",
        "hardware.host_memory_gib=1.1",
        "recovery.drill=leak@1,cuda_fault@23",
    )
    (refresh,) = events(run, "refresh")
    assert events(run, "attempt")[1]["from_step"] == refresh["step"]
    assert max(event["memory_gib"] for event in events(run, "step")) < 1.1
    assert failures(run) == [("cuda_fault", "retry")]


@pytest.mark.release
def test_a_saved_and_reloaded_t5_answers_beside_its_original(tiny, tmp_path):
    """The report's error needs two devices: see `test_field_reports_on_gpus.py`."""
    model = tiny("t5", chat=False)
    data = write_rows(
        tmp_path / "talks.jsonl",
        lambda n: {"dialogue": f"A: it is {n}. B: thanks.", "summary": f"B asks A for the time and hears {n}."},
    )
    run = train(
        tmp_path / "run",
        "example=t5_summaries",
        f"model.name={model}",
        data,
        "recipe=sft_full",
        "train.lr=1e-2",
        "train.max_steps=20",
    )
    answers = ftlaunch_json("generate", run, "A: hello", "--compare", "--max-new-tokens=5")
    tokenizer = AutoTokenizer.from_pretrained(model)
    inputs = tokenizer("Summarize the following conversation. A: hello", return_tensors="pt")
    original = AutoModelForSeq2SeqLM.from_pretrained(model).generate(**inputs, max_new_tokens=5)[0, 1:]
    assert answers["original"] == tokenizer.decode(original).strip() != answers["tuned"]
    assert "rougeL" in ftlaunch("eval", run).stdout
