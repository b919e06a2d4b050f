"""The five failures again, each on a simulation of the machine where it happened, and raised by the driver.

Windows itself is not simulated: only its build of torch, and its driver's habits.
"""

import sys

import pytest
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from ftlaunch.run.folder import RunFolder
from tests.cases.test_field_reports import write_rows
from tests.driving import assert_same_weights, events, failures, ftlaunch, ftlaunch_json, losses, train
from tests.simulator.machines import Fault

pytestmark = pytest.mark.simulator


@pytest.mark.parametrize(
    ("machine", "fault", "code", "evidence", "fix"),
    [
        ("8xa100-old-driver", None, "driver_mismatch", "supports CUDA 12.0", "cu12"),
        ("8xa100", Fault("invalid_image", "ncclBroadcast", gpu=3), "kernel_mismatch", "image is invalid", "install"),
        ("8xa100", Fault("invalid_image", "mm", gpu=3), "kernel_mismatch", "image is invalid", "install"),
        ("2xv100-new-wheel", None, "kernel_mismatch", "no machine code", "cu12"),
    ],
    ids=["driver", "nccl", "torch", "architecture"],
)
def test_device_kernel_image_is_invalid_when_fsdp_starts(
    tiny, rows, simulated, tmp_path, machine, fault, code, evidence, fix
):
    words = ["example=full_llama_fsdp", f"model.name={tiny()}", f"data.path={rows}", f"run.dir={tmp_path / 'run'}"]
    variables = simulated(machine, fault=fault)
    errors = [
        each
        for each in ftlaunch_json("plan", *words, variables=variables, expect=2)["findings"]
        if each["level"] == "error"
    ]
    assert [(each["code"], evidence in each["message"], fix in each["fix"]) for each in errors] == [(code, True, True)]
    assert evidence in ftlaunch(*words, variables=variables, expect=2).stderr
    assert not (tmp_path / "run").exists()


def test_src_index_out_of_range_with_several_gpus_and_batches_above_one(tiny, simulated, tmp_path):
    machine = simulated("2x4090-broken-p2p")
    script = "import torch; torch.nn.Embedding(9, 4, device='cuda:1')(torch.tensor([1, 2]).cuda(0).cuda(1))"
    unguarded = ftlaunch(launcher=[sys.executable, "-c", script], variables=machine, expect=1).stderr
    assert "srcIndex < srcSelectDimSize" in unguarded
    assert "CUDA error: device-side assert triggered" in unguarded

    data = write_rows(tmp_path / "rows.jsonl", lambda n: {"prompt": "Tell me more. " * (1 + n % 5), "completion": "ok"})
    words = [f"model.name={tiny('gpt2', chat=False, pad=False)}", data, "train.batch_size=4", "train.max_steps=4"]
    words += ["train.precision=fp32"]
    done = ftlaunch(*words, f"run.dir={tmp_path / 'run'}", variables=machine)
    assert "gave wrong numbers" in done.stderr
    plan = RunFolder(tmp_path / "run").plan()
    assert (plan.strategy, plan.backend, plan.environment["NCCL_P2P_DISABLE"]) == ("ddp", "nccl", "1")
    assert failures(tmp_path / "run") == []
    on_cpu = train(tmp_path / "cpu", *words, "hardware.device=cpu")
    assert losses(tmp_path / "run") == pytest.approx(losses(on_cpu), abs=1e-3)
    assert (
        "such copies are corrupt" in ftlaunch("plan", *words, "strategy=device_map", variables=machine, expect=2).stderr
    )


@pytest.mark.parametrize("strategy", ["auto", "device_map"])
@pytest.mark.release(but_first=1)
def test_silent_death_at_a_different_step_each_time(tiny, simulated, tmp_path, strategy):
    data = write_rows(
        tmp_path / "sql.jsonl",
        lambda n: {"question": f"Row {n}?", "context": "CREATE TABLE t (a INT)", "answer": f"SELECT {n}"},
    )
    words = ["example=text_to_sql", f"model.name={tiny()}", data, f"strategy={strategy}", "train.precision=fp16"]
    words += ["train.batch_size=8", "train.max_steps=8", "checkpoint.every_steps=2"]
    dying = simulated("2x4090-windows", fault=Fault("crash", launch=4, gpu=1, times=2))
    run = train(tmp_path / "run", *words, variables=dying)
    assert [(each["cause"], each["step"]) for each in events(run, "failure")] == [("crash", 4), ("crash", 6)]
    assert RunFolder(run).plan().backend == ("gloo" if strategy == "auto" else None)
    assert_same_weights(run, train(tmp_path / "calm", *words, variables=simulated("2x4090-windows")))


@pytest.mark.release
def test_memory_creeps_up_then_unspecified_launch_failure(tiny, simulated, tmp_path):
    words = ["example=grpo_math", f"model.name={tiny(num_hidden_layers=1)}", "grpo.max_completion_length=3"]
    words += ["train.batch_size=10", "train.max_steps=26", "data.eval_size=0", "data.system=Answer."]
    words += ["model.quantization=8bit"]  # As in the report
    # The cards are nearly full, so that a small leak fills them.
    fault = Fault("launch_failure", launch=3, gpu=1)
    nearly_full = {"taken_mib": (31250, 31250)}
    run, machine = tmp_path / "run", simulated("2xv100-windows", **nearly_full, fault=fault)
    train(run, *words, "recovery.drill=leak@4", variables=machine)
    plan = RunFolder(run).plan()
    assert (plan.precision, plan.quantization, plan.processes) == ("fp16", "8bit", 2)
    assert failures(run) == [("cuda_fault", "retry")]
    (refresh,) = events(run, "refresh")
    assert "device memory keeps growing" in refresh["message"]
    assert events(run, "attempt")[-1]["from_step"] == refresh["step"]
    assert "no native bf16" in ftlaunch("plan", *words, "train.precision=bf16", variables=machine, expect=2).stderr


def test_tensors_on_two_devices_after_save_and_reload(tiny, simulated, tmp_path):
    model, machine = tiny("t5", chat=False), simulated("t4")
    data = write_rows(
        tmp_path / "talks.jsonl",
        lambda n: {"dialogue": f"A: it is {n}. B: thanks.", "summary": f"B asks A for the time and hears {n}."},
    )
    words = [
        "example=t5_summaries",
        f"model.name={model}",
        data,
        "recipe=sft_full",
        "train.lr=1e-2",
        "train.max_steps=20",
    ]
    run = train(tmp_path / "run", *words, variables=machine)
    answers = ftlaunch_json("generate", run, "A: hello", "--compare", "--max-new-tokens=5", variables=machine)
    tokenizer = AutoTokenizer.from_pretrained(model)
    inputs = tokenizer("Summarize the following conversation. A: hello", return_tensors="pt")
    original = AutoModelForSeq2SeqLM.from_pretrained(model)
    assert answers["original"] == tokenizer.decode(original.generate(**inputs, max_new_tokens=5)[0, 1:]).strip()
    assert answers["original"] != answers["tuned"]
    scores = ftlaunch_json("eval", run, variables=machine)
    assert scores["tuned"]["loss"] == pytest.approx(events(run, "eval")[-1]["loss"], abs=1e-3)
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        original.cuda().generate(**inputs, max_new_tokens=5)  # what the report's script did
