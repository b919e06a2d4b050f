import subprocess
import sys

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from ftlaunch.config.compose import config_to_yaml, group_options, load_config, load_stored_config
from ftlaunch.config.overrides import expand_sweeps
from ftlaunch.findings import Refusal
from tests.driving import ftlaunch, ftlaunch_json


def complaints(*words, **options):
    with pytest.raises(Refusal) as refusal:
        load_config(words, **options)
    return "\n".join(f"{finding.message} -> {finding.fix}" for finding in refusal.value.findings)


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("train.max_step=3", "did you mean train.max_steps?"),
        ("trian.lr=1", "did you mean train.lr?"),
        ("+train.learning_rate=1", "did you mean train.lr?"),
        ("lr=1", "did you mean train.lr?"),
        ("lora.rank=8", "did you mean lora.r?"),
        ("model=gpt2", "did you mean model.name=gpt2?"),
        ("recipe=sft_lroa", "did you mean recipe=sft_lora?"),
        ("batch_size=4", "did you mean train.batch_size?"),
        ("train.lr=0,001", "write 0.001"),
        ("train.precision=bfl6", "did you mean train.precision=bf16?"),
        ("train.lr=fast", "takes a number"),
        ("train.lr=nan", "takes a number"),
        ("train.max_steps=2.5", "takes a whole number"),
        ("train.max_steps=true", "takes a whole number"),
        ("train.batch_size=0", "at least 1"),
        ("lora.dropout=1", "below 1"),
        ("train.lr=1,2", "--multirun"),
        ("recovery.drill=cuda_falt@3", "did you mean cuda_fault@3?"),
        ("data.sources=[{path:a,wieght:1}]", "did you mean data.sources[0].weight?"),
        ("run.dir=${nowhere}", "cannot evaluate run.dir"),
    ],
)
def test_a_mistake_is_refused_with_its_fix(word, expected):
    assert expected in complaints(word)


def test_all_mistakes_come_at_once():
    assert len(complaints("train.lr=-1", "lora.r=x", "nope=1").splitlines()) == 3


def test_grpo_names_the_nearest_batches_that_work():
    assert "train.batch_size=10 or train.batch_size=20" in complaints(
        "recipe=grpo", "grpo.num_generations=10", "train.batch_size=16"
    )


@given(st.text(min_size=1).filter(lambda text: text != "null" and text[0] not in "'\""))
@pytest.mark.release
def test_text_is_taken_and_stored_as_typed(tmp_path_factory, text):
    config = load_config([f"data.prompt={text}"])
    assert config.data.prompt == text
    file = tmp_path_factory.mktemp("stored") / "config.yaml"
    file.write_text(config_to_yaml(config), encoding="utf-8")
    assert load_stored_config(file) == config


def test_values_as_people_type_them(tmp_path):
    words = [
        r"data.path=C:\Daten\übung, 1.csv",
        "data.prompt=Q: {q}, ${price}",
        "data.response='a b'",
        "data.system=1e3",
        "run.dir=007",
    ]
    words += [
        "tokenizer.add_tokens=[<a>,</a>]",
        "lora.target_modules=q_proj,v_proj",
        "trainer_args.weight_decay=0.1",
        "train.max_steps=1e3",
    ]
    config = load_config(words)
    assert (config.data.path, config.data.prompt, config.data.response) == (
        r"C:\Daten\übung, 1.csv",
        "Q: {q}, ${price}",
        "a b",
    )
    assert (config.tokenizer.add_tokens, config.lora.target_modules) == (["<a>", "</a>"], ["q_proj", "v_proj"])
    assert (config.trainer_args, config.train.max_steps, config.run.dir) == ({"weight_decay": 0.1}, 1000, "007")
    (tmp_path / "config.yaml").write_text(config_to_yaml(config), encoding="utf-8")
    assert load_stored_config(tmp_path / "config.yaml") == config


@pytest.mark.parametrize("name", ["config", "mine"])
@pytest.mark.parametrize(
    "head", ["recipe: grpo", "defaults: [config, {override recipe: grpo}, _self_]", "defaults: [shared, _self_]"]
)
def test_a_users_file_names_only_what_differs(tmp_path, name, head):
    (tmp_path / "shared.yaml").write_text("recipe: grpo")
    (tmp_path / f"{name}.yaml").write_text(
        f"{head}\ntrain: {{seed: 3, max_steps: 5}}\nrun: {{dir: 'r${{train.seed}}'}}"
    )
    config = load_config(["train.seed=4"], str(tmp_path), name)
    assert (config.task, config.train.lr, config.train.max_steps, config.run.dir) == ("grpo", 5e-5, 5, "r4")
    assert load_config(["recipe=sft_full"], str(tmp_path), name).lora.enabled is False


def test_yaml_traps(tmp_path):
    (tmp_path / "config.yaml").write_text(
        "slurm: {time: 12:00:00}\ntrainer_args: {adam_epsilon: 1e-6}\ndata: {prompt: '${a'}"
    )
    config = load_config([], str(tmp_path))
    assert (config.slurm.time, config.trainer_args, config.data.prompt) == ("12:00:00", {"adam_epsilon": 1e-6}, "${a")
    (tmp_path / "config.yaml").write_text("data:\n  prompt: Q: {q}")
    assert "line 2" in complaints(config_dir=str(tmp_path))
    assert "did you mean --config-name config?" in complaints(config_dir=str(tmp_path), config_name="confg")


def test_sweeps_leave_templates_whole():
    assert expand_sweeps(["a=1,2", "data.prompt=Q: {q}, short"]) == [
        [f"a={n}", "data.prompt=Q: {q}, short"] for n in (1, 2)
    ]


@pytest.mark.parametrize(
    "choice", [f"{group}={name}" for group in ("recipe", "example", "slurm") for name in group_options(group)]
)
def test_every_packaged_config_changes_something(choice):
    needed = ["distill.teacher=gpt2"] * (choice == "recipe=distill")
    assert (load_config([choice, *needed]) != load_config()) == (choice != "recipe=sft_lora")


@pytest.mark.parametrize(
    "words", [["--help"], ["--cfg", "job"], ["train.lr=x"], ["status"], ["--version"], ["generate", "nowhere", "hi"]]
)
@pytest.mark.release(but_first=2)
def test_quick_answers_do_not_import_torch(words):
    script = f"import sys; from ftlaunch.cli import main; main({words}); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-P", "-c", script], check=True, capture_output=True)


def test_the_command_line():
    assert yaml.safe_load(ftlaunch("recipe=sft_qlora", "--cfg", "job").stdout)["model"]["quantization"] == "4bit"
    assert "ftlaunch status" in ftlaunch("staus", expect=2).stderr
    assert "--multirun" in ftlaunch("--multrun", expect=2).stderr
    assert ftlaunch_json("plan", "train.lr=x", expect=2)["ok"] is False


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("ftlaunch pred", "predict"), ("ftlaunch train.max_s", "train.max_steps="), ("ftlaunch recipe=gr", "grpo")],
)
def test_bash_completion(typed, offered):
    script = (
        ftlaunch("completion", "bash").stdout
        + f'COMP_LINE="{typed}" COMP_POINT={len(typed)} _ftlaunch; echo "${{COMPREPLY[@]}}"'
    )
    assert subprocess.run(["bash", "-c", script], capture_output=True, text=True).stdout.strip() == offered
