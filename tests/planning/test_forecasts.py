import json
import re
from dataclasses import replace

import pytest

from ftlaunch.config.compose import load_config
from ftlaunch.findings import Refusal
from ftlaunch.hardware.catalog import CARDS, card_of
from ftlaunch.hardware.compatibility import check_machine
from ftlaunch.hardware.machine import Gpu
from ftlaunch.hardware.profile import read_profile
from ftlaunch.launch.inspection import plan_after
from ftlaunch.planning.forecast import forecast
from ftlaunch.planning.plan import ExampleSizes, with_batch_size
from ftlaunch.planning.planner import faster_candidates, fits, make_plan, still_holds
from tests.driving import ftlaunch, ftlaunch_json
from tests.field import inputs, write_model

SHORT = "data.max_length=512"


def with_rows(case, examples, tokens):
    sizes = ExampleSizes(longest=2 * tokens, longest_labels=tokens, typical=tokens, examples=examples, held_out=100)
    return replace(case, sizes=sizes, config=with_batch_size(case.config, sizes))


def expected(case):
    return forecast(case, make_plan(case)[0])


@pytest.mark.parametrize("name", CARDS)
def test_every_built_in_machine_passes_the_rules_for_real_ones(name):
    machine = read_profile(f"2x{name}")
    assert check_machine(machine) == [] and [card_of(gpu) for gpu in machine.gpus] == [CARDS[name]] * 2


@pytest.mark.parametrize(
    ("name", "gib", "card"),
    [
        ("NVIDIA A100-SXM4-40GB", 39.5, "a100-40gb"),
        ("NVIDIA A100 80GB PCIe", 79.1, "a100-80gb"),
        ("NVIDIA H100 80GB HBM3", 79.2, "h100"),
        ("NVIDIA H100 PCIe", 79.1, "h100-pcie"),
        ("NVIDIA A10G", 22.1, "a10g"),
        ("NVIDIA GeForce RTX 4090", 23.5, "rtx4090"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", 15.6, None),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", 9.5, None),
        ("NVIDIA L40", 44.4, None),
    ],
)
def test_a_gpu_is_known_by_the_name_that_its_driver_gives(name, gib, card):
    assert card_of(Gpu(name=name, capability="8.0", memory_gib=gib, free_gib=gib)) == CARDS.get(card)


@pytest.mark.parametrize(("name", "fix"), [("2x4090", "2xrtx4090?"), ("8xa100", "8xa10"), ("tpu", "t4, v100-16gb")])
def test_a_mistyped_machine_gets_a_hint(name, fix):
    with pytest.raises(Refusal) as refusal:
        read_profile(name)
    assert fix in refusal.value.findings[0].fix


def test_a_file_wins_over_a_built_in_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t4").write_text(
        json.dumps({"format": 1, "os": "linux", "host_memory_gib": 3, "torch": {"version": "2"}})
    )
    assert read_profile("t4").host_memory_gib == 3


def test_plan_gives_time_cost_and_disk_for_a_machine_by_name(tmp_path):
    words = ["plan", f"model.name={write_model('llama-7b', tmp_path)}", "hardware.profile=8xa100-80gb"]
    plan = ftlaunch_json(*words, "hardware.price_per_hour=3600", cwd=tmp_path)
    time = plan["time"]
    assert (plan["processes"], time["basis"]) == (8, "estimated")
    assert time["low_seconds"] < time["estimate_seconds"] < time["high_seconds"]
    assert plan["cost"] == pytest.approx(time["estimate_seconds"], abs=0.1)
    assert plan["disk_gib"] == pytest.approx(40e6 * (3 * 12 + 4) / 2**30, rel=0.02)  # three checkpoints, one adapter
    assert "hardware.profile" in ftlaunch_json(*words, "--measure", expect=2)["findings"][0]["message"]


def test_the_time_follows_the_gpu_and_the_work():
    def seconds(machine, *words, examples=50_000):
        return expected(with_rows(inputs(machine, "qwen-3b", "train.batch_size=64", *words), examples, 500)).seconds

    assert seconds("8xh100") < seconds("h100") < seconds("a100-80gb") < seconds("l4")
    assert seconds("h100") < seconds("h100", "train.gradient_checkpointing=true") < seconds("h100", "train.epochs=2")
    assert seconds("h100", examples=500_000) == pytest.approx(10 * seconds("h100"), rel=0.05)


def test_a_gpu_that_is_not_listed_gets_a_wider_range():
    known = inputs("h100", "qwen-3b")
    other = replace(known, machine=replace(known.machine, gpus=[replace(known.machine.gpus[0], name="MI250")]))
    assert expected(other).high / expected(other).low > 2 * expected(known).high / expected(known).low


@pytest.mark.parametrize(
    ("machine", "words", "examples", "compiles"),
    [
        ("h100", [], 1000, False),
        ("h100", [], 1_000_000, True),
        ("h100", ["train.compile=true"], 1000, True),
        ("h100", ["train.compile=false"], 1_000_000, False),
        ("h100", ["train.fast=false"], 1_000_000, False),
        ("2x4090-windows", [], 1_000_000, False),
    ],
)
def test_only_a_long_run_compiles(machine, words, examples, compiles):
    assert make_plan(with_rows(inputs(machine, "qwen-3b", *words), examples, 300))[0].compile == compiles


@pytest.mark.parametrize(("words", "size"), [([], 41), (["recipe=grpo", "grpo.num_generations=6"], 42)])
def test_batch_tokens_give_the_batch_size(words, size):
    config = load_config(["train.batch_tokens=4096", *words])
    assert with_batch_size(config, ExampleSizes(longest=300, longest_labels=9, typical=100)).batch_size == size


def test_a_default_batch_that_starves_the_gpus_gets_the_setting_to_use():
    def notes(examples, tokens, *words):
        return plan_after([], with_rows(inputs("8xh100", "qwen-3b", *words), examples, tokens))[1]

    (note,) = notes(200_000, 60)
    setting = re.search(r"train\.batch_tokens=\d+", note.fix)[0]
    before, after = (with_rows(inputs("8xh100", "qwen-3b", *words), 200_000, 60) for words in ([], [setting]))
    assert expected(after).seconds < expected(before).seconds / 1.5
    assert notes(200_000, 60, setting) == notes(200_000, 60, "train.batch_size=8") == notes(300, 60) == []
    assert notes(200_000, 8000) == []


@pytest.mark.parametrize(
    ("case", "named"),
    [
        (("t4", "llama-7b", "recipe=sft_full"), "recipe=sft_qlora"),
        (("t4", "llama-7b", "recipe=dpo"), "model.quantization=4bit"),
        (("rtx4090", "llama-7b", "train.gradient_checkpointing=false", "data.max_length=4096"), "checkpointing=auto"),
        (("rtx4090", "codellama-7b", "recipe=sft_qlora", "data.max_length=320000"), "data.max_length=65536"),
        (("t4", "llama-70b"), "hardware.profile="),
    ],
)
@pytest.mark.release(but_first=2)
def test_when_nothing_fits_all_that_is_named_does(case, named):
    machine, model, *words = case
    with pytest.raises(Refusal) as refusal:
        plan_after([], inputs(*case))
    fix = refusal.value.findings[-1].fix
    assert named in fix
    for settings in re.findall(r"with ([^,;]+)", fix):
        replaced = {setting.partition("=")[0] for setting in settings.split()}
        kept = [word for word in words if word.partition("=")[0] not in replaced]
        assert fits(make_plan(inputs(machine, model, *kept, *settings.split()))[0])
    for other in re.search(r"fits on (.+) \(", fix)[1].split(" or "):
        assert fits(make_plan(inputs(other, model, *words))[0])


def with_free(case, gib):
    return replace(case, machine=replace(case.machine, gpus=[replace(case.machine.gpus[0], free_gib=gib)]))


def test_an_allowance_alone_refuses_no_run():
    case = inputs("rtx4090", "llama-7b", SHORT, "train.batch_size=1", "train.gradient_checkpointing=true")
    needed = make_plan(case)[0].memory.estimate_gib
    assert [each.code for each in make_plan(with_free(case, needed))[1]] == ["tight_memory"]
    with pytest.raises(Refusal):
        make_plan(with_free(case, needed - 1))


def test_a_faster_plan_that_may_fit_is_left_to_the_rehearsal():
    case = inputs("rtx4090", "llama-7b", SHORT, "train.batch_size=1")
    roomy = make_plan(case)[0]
    tight = with_free(case, roomy.memory.estimate_gib)
    plan = make_plan(tight)[0]
    assert plan.gradient_checkpointing and faster_candidates(case, roomy) == []
    hopeful, tiled = faster_candidates(tight, plan)
    assert tiled.tiled_feed_forward and not tiled.gradient_checkpointing
    assert not (hopeful.tiled_feed_forward or still_holds(tight, hopeful))
    assert still_holds(tight, replace(hopeful, memory=replace(hopeful.memory, measured_gib=15)))


def test_a_card_of_two_sizes_is_asked_for_its_size():
    assert "name 2xa100-40gb or 2xa100-80gb" in ftlaunch("plan", "hardware.profile=2xa100", expect=2).stderr
