import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import ANY

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ftlaunch.config.compose import load_config, to_yaml
from ftlaunch.config.importing import LEFT_OUT, import_config
from ftlaunch.config.keys import all_keys
from ftlaunch.config.peers.arguments import DPO_LOSSES, GRPO_LOSSES, KTO_LOSSES, OF_EVERY_RECIPE, OF_RECIPE
from ftlaunch.config.peers.tools import TOOLS
from ftlaunch.findings import Refusal
from ftlaunch.inference.models import TrainedRun
from ftlaunch.launch.preflight import check_recipe, load_recipe
from ftlaunch.prediction.prompt_files import PromptFile
from ftlaunch.run.folder import RunFolder
from tests.data.helpers import write_jsonl
from tests.driving import assert_same_weights, ftlaunch, ftlaunch_json, losses, train

AXOLOTL = {
    "base_model": "org/model",
    "datasets": [{"path": "org/chats", "type": "chat_template", "field_messages": "conversations"}],
    "adapter": "lora",
    "lora_r": 8,
    "lora_alpha": 16,
    "lora_target_linear": True,
    "learning_rate": "2e-4",
}
FACTORY = {"model_name_or_path": "org/model", "stage": "sft", "dataset": "chats", "template": "vicuna"}
TRL = {"model_name_or_path": "org/model", "dataset_name": "org/chats"}
INFO = {
    "chats": {"file_name": "chats.json", "formatting": "sharegpt", "columns": {"messages": "conversations"}},
    "sql": {"hf_hub_url": "org/sql", "subset": "en", "columns": {"prompt": "q", "query": "schema", "response": "a"}},
    "films": {"file_name": "films.json", "columns": {"prompt": "q", "response": "a", "videos": "videos"}},
    "photos": {"file_name": "photos.json", "columns": {"prompt": "q", "response": "a", "images": "files"}},
    "pairs": {"file_name": "pairs.json", "ranking": True, "columns": {"prompt": "q", "chosen": "a", "rejected": "b"}},
}


@pytest.fixture
def written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/dataset_info.json").write_text(json.dumps(INFO))

    def write(tree, name="job.yaml"):
        (tmp_path / name).write_text(yaml.safe_dump(tree))
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    ("tree", "expected"),
    [
        (
            AXOLOTL,
            {"recipe": "sft_lora", "train.lr": "2e-4", "lora.target_modules": "all-linear", "data.path": "org/chats"}
            | {"data.max_length": 512, "train.schedule": "cosine", "train.warmup": 0.03, "train.seed": 42}
            | {"train.max_warmup": 100, "data.long_rows": "drop"}
            | {"data.eval_size": 0, "train.epochs": 1, "train.batch_size": 1},
        ),
        (AXOLOTL | {"load_in_8bit": "False"}, {"recipe": "sft_lora"}),
        (AXOLOTL | {"adapter": None}, {"recipe": "sft_full", "lora.r": None}),
        (
            AXOLOTL | {"adapter": "qlora", "rl": "dpo", "datasets": [{"path": "a", "type": "chatml.intel"}]},
            {"recipe": "dpo", "model.quantization": "4bit"},
        ),
        (AXOLOTL | {"load_in_8bit": True}, {"recipe": "sft_qlora", "model.quantization": "8bit"}),
        (AXOLOTL | {"micro_batch_size": 2, "gradient_accumulation_steps": 4}, {"train.batch_size": 8}),
        (AXOLOTL | {"sample_packing": True, "micro_batch_size": 2}, {"train.batch_tokens": 1024}),
        (AXOLOTL | {"warmup_steps": 10, "warmup_ratio": 0.1}, {"train.warmup": 10}),
        (AXOLOTL | {"optimizer": "adamw_torch_8bit"}, {"train.optimizer": "adamw_8bit"}),
        (AXOLOTL | {"output_dir": "out"}, {"run.dir": "out", "hub.repo": None}),
        (AXOLOTL | {"output_dir": "out", "push_to_hub": True}, {"hub.repo": None}),
        (AXOLOTL | {"hub_model_id": "me/x"}, {"hub.repo": "me/x", "hub.private": True}),
        (AXOLOTL | {"wandb_project": "piers"}, {"track.to": ["wandb"]}),
        (AXOLOTL | {"wandb_project": "piers", "wandb_mode": "disabled"}, {"track.to": None}),
        (AXOLOTL | {"warmup_steps": 0}, {"train.warmup": 0, "train.max_warmup": None}),
        (AXOLOTL | {"max_steps": 50_000}, {"train.warmup": 100}),
        (AXOLOTL | {"train_on_inputs": "no", "load_in_4bit": "no"}, {"recipe": "sft_lora", "data.train_on": None}),
        (AXOLOTL | {"val_set_size": 9, "evals_per_epoch": 4, "num_epochs": 2}, {"train.eval_every": 0.125}),
        (
            AXOLOTL | {"val_set_size": 0.2, "eval_steps": 0.25, "load_best_model_at_end": True},
            {"train.eval_every": 0.25, "train.keep_best": True},
        ),
        (
            AXOLOTL
            | {"test_datasets": [{"path": "org/tests", "name": "de", "split": "train", "type": "chat_template"}]},
            {"data.eval_sources": [ANY], "data.eval_size": None, "train.eval_every": "epoch"},
        ),
        (
            AXOLOTL | {"datasets": [{"path": "org/long", "type": "completion", "data_files": ["a/b.jsonl.zst"]}]},
            {"data.path": "org/long", "data.files": ["a/b.jsonl.zst"]},
        ),
        (
            AXOLOTL | {"datasets": [{"path": "a.jsonl", "type": "sharegpt", "conversation": "chatml"}]},
            {"data.columns": {"messages": "conversations", "system": "system?", "tools": "tools?"}},
        ),
        (AXOLOTL | {"optimizer": "rmsprop", "optim_args": {"alpha": 0.9}}, {"trainer_args.optim_args": "alpha=0.9"}),
        (AXOLOTL | {"optim_args": {"eps": 1e-6}}, {"trainer_args.optim_args": None}),
        (AXOLOTL | {"peft": {"loftq_config": {"loftq_bits": 4}}}, {"recipe": "sft_qlora", "lora.init": "loftq"}),
        (AXOLOTL | {"lora_model_dir": "out/first"}, {"model.name": "out/first"}),
        (
            AXOLOTL
            | {"rl": "gdpo", "datasets": [{"path": "a", "type": "mine.ask"}], "trl": {"reward_funcs": ["mine.good"]}},
            {"recipe": "grpo", "data.transform": "axolotl:mine:ask", "train.batch_size": 8}
            | {"trainer_args.multi_objective_aggregation": "normalize_then_sum"},
        ),
        (AXOLOTL | {"val_set_size": 0.1, "eval_steps": 5, "early_stopping_patience": 2}, {"train.patience": 2}),
        (AXOLOTL | {"eval_steps": 5}, {"train.eval_every": None}),
        (
            AXOLOTL | {"adapter": None, "unfrozen_parameters": ["^lm_head.weight$"]},
            {"train.freeze": [r"^(?!lm_head\.weight$).*"]},
        ),
        (
            FACTORY,
            {"recipe": "sft_lora", "lora.r": 8, "lora.alpha": 16, "train.lr": 5e-5, "train.epochs": 3}
            | {"data.path": "data/chats.json", "train.warmup": 0, "data.image_pixels": None},
        ),
        (
            FACTORY | {"lora_rank": 32, "lora_target": "q_proj,v_proj"},
            {"lora.alpha": 64, "lora.target_modules": ["q_proj", "v_proj"]},
        ),
        (
            FACTORY | {"dataset": "chats, sql", "max_samples": 9},
            {
                "data.sources": [
                    {"path": "data/chats.json", "split": "train[:9]", "columns": ANY, "message_keys": ANY},
                    {"path": "org/sql", "split": "train[:9]", "subset": "en"}
                    | {"columns": {"prompt": "q", "input": "schema", "response": "a"}, "prompt_with_input": ANY},
                ]
            },
        ),
        (
            FACTORY | {"stage": "dpo", "dataset": "pairs", "pref_loss": "orpo", "pref_beta": 0.2},
            {"recipe": "orpo", "trainer_args.beta": 0.2},
        ),
        (FACTORY | {"stage": "pt", "dataset": "sql"}, {"data.columns": {"text": "q"}, "train.batch_tokens": 8 * 2048}),
        (FACTORY | {"mask_history": True}, {"data.train_on": "last"}),
        (TRL, {"recipe": "sft_full", "train.lr": 2e-5, "data.max_length": 1024, "data.train_on": "completions"}),
        (FACTORY | {"dataset": "photos"}, {"data.image_pixels": [1024, 768 * 768], "data.image_dir": "data"}),
        (FACTORY | {"freeze_vision_tower": False}, {"train.vision": None}),
        (FACTORY | {"val_size": 0.1, "eval_strategy": "epoch"}, {"train.eval_every": "epoch"}),
        (TRL | {"max_length": None, "use_peft": "no"}, {"recipe": "sft_full", "data.max_length": None}),
        (
            TRL | {"dataset_mixer": {"org/a": 0.25}, "dataset_splits": ["train_sft"], "preprocessing_num_workers": 12},
            {"data.path": "org/a", "data.split": "train_sft[:25%]"},
        ),
        (
            TRL
            | {"dataset_mixture": {"datasets": [{"id": "org/a", "weight": 0.5, "columns": ["messages"]}]}}
            | {"chat_template": "{{ messages }}"},
            {"data.sample": 0.5, "data.columns": {"messages": "messages"}, "tokenizer.chat_template": "{{ messages }}"},
        ),
        (
            TRL | {"eval_strategy": "steps", "eval_steps": 0.1, "dataset_test_split": "dev"},
            {"data.eval_sources": [{"path": "org/chats", "split": "dev"}], "train.eval_every": 0.1},
        ),
        (TRL | {"use_peft": True, "beta": 0.3}, {"recipe": "dpo", "lora.dropout": 0.05, "train.lr": 1e-6}),
        (
            TRL | {"reward_funcs": ["accuracy_reward", "mine.good"], "num_generations": 4, "temperature": 0.7},
            {"grpo.rewards": ["trl.rewards:accuracy_reward", "mine:good"], "trainer_args.temperature": 0.7},
        ),
    ],
)
def test_settings_and_the_tools_own_defaults_are_translated(written, tree, expected):
    imported = import_config(written(tree))
    assert imported.unsupported == []
    found = {key: imported.settings.get(key) for key in expected}
    assert found == {key: float(value) if key == "train.lr" else value for key, value in expected.items()}


@pytest.mark.parametrize(
    ("tree", "key"),
    [
        (AXOLOTL | {"rl": "ebft"}, "rl"),
        (AXOLOTL | {"train_on_inputs": "perhaps"}, "train_on_inputs"),
        (AXOLOTL | {"datasets": [{"path": "s3://rows/a.jsonl", "type": "alpaca"}]}, "datasets.path"),
        (
            AXOLOTL | {"datasets": [{"path": "a", "type": {"format": "{instruction} {output}"}}]},
            "datasets.type.format",
        ),
        (AXOLOTL | {"datasets": [{"path": "a", "type": "alpaca", "logprobs_field": "p"}]}, "datasets.logprobs_field"),
        (AXOLOTL | {"special_tokens": {"sep_token": "<sep>"}}, "special_tokens.sep_token"),
        (TRL | {"loss_type": "mine", "beta": 0.1}, "loss_type"),
        (TRL | {"dataset_mixer": {"first": "org/a"}}, "dataset_mixer.first"),
        (TRL | {"loss_type": "mine", "reward_funcs": ["mine.good"]}, "loss_type"),
        (TRL | {"reward_funcs": ["tag_count"]}, "reward_funcs"),
        (FACTORY | {"lora_rnak": 8}, "lora_rnak"),
        (AXOLOTL | {"relora": True}, "relora"),
        (AXOLOTL | {"lora_r": -1}, "lora_r"),
        (AXOLOTL | {"micro_batch_size": "two"}, "micro_batch_size"),
        (AXOLOTL | {"base_model": "org/model-GPTQ"}, "base_model"),
        (AXOLOTL | {"plugins": ["mine.Plugin"]}, "plugins"),
        (AXOLOTL | {"datasets": [{"path": "a", "type": "mine.transform"}]}, "datasets.type"),
        (
            AXOLOTL | {"datasets": [{"path": "a", "type": "chat_template", "roles_to_train": ["user"]}]},
            "datasets.roles_to_train",
        ),
        (FACTORY | {"dataset": "chat"}, "dataset"),
        (FACTORY | {"dataset": "films"}, "dataset.columns.videos"),
        (FACTORY | {"stage": "ppo"}, "stage"),
        (FACTORY | {"tokenized_path": "data"}, "tokenized_path"),
        (TRL | {"optim": "galore_adamw"}, "optim"),
    ],
)
def test_what_cannot_be_translated_stops_the_import_by_name(written, tree, key):
    imported = import_config(written(tree))
    assert imported.unsupported == [key]
    assert [each.message.startswith(key) for each in imported.findings if each.level == "error"] == [True]


@pytest.mark.parametrize(
    ("tree", "words"),
    [
        (AXOLOTL | {"lora_dropuot": 0.1}, "did you mean lora_dropout?"),
        (AXOLOTL | {"datasets": [{"path": "a", "type": "alpaca", "prompt_style": "chat"}]}, "datasets.prompt_style"),
        (AXOLOTL | {"datasets": [{"path": "a", "type": {"fromat": "x"}}]}, "datasets.type.fromat"),
        (FACTORY | {"use_my_head": False}, "use_my_head"),
    ],
)
def test_an_unknown_key_that_its_tool_ignores_or_that_is_off_is_a_warning(written, tree, words):
    imported = import_config(written(tree))
    assert imported.unsupported == []
    assert [each.level for each in imported.findings if words in each.message] == ["warning"]


@pytest.mark.parametrize(("task", "losses"), [("dpo", DPO_LOSSES), ("kto", KTO_LOSSES), ("grpo", GRPO_LOSSES)])
def test_the_losses_that_are_imported_are_those_that_trl_computes(task, losses):
    source = Path(find_spec("trl").origin).with_name("trainer") / f"{task}_trainer.py"
    comparisons = re.findall(r'loss_type (?:==|in) ("\w+"|\[.*?\])', source.read_text(encoding="utf-8"))
    assert set(re.findall(r"\w+", " ".join(comparisons))) == set(losses)


@pytest.mark.parametrize(
    ("name", "keys", "recipe"),
    [
        ("reward_pairs_dpo.yml", {"beta": 0.1, "loss_type": "sigmoid"}, "dpo"),
        ("sft_model_dpo.yml", {"beta": 0.1}, "dpo"),
        ("orpo/config.yml", {"beta": 0.1}, "orpo"),
        ("sft_model_dpo.yml", {}, None),
    ],
)
def test_trls_command_is_told_from_the_keys_and_then_from_the_name(written, tmp_path, name, keys, recipe):
    (tmp_path / "orpo").mkdir()
    imported = import_config(written(TRL | keys, name))
    assert (None if imported.unsupported else imported.settings["recipe"]) == recipe


def test_axolotls_early_stopping_ends_with_the_best_model(written):
    tree = AXOLOTL | {"early_stopping_patience": 2, "eval_steps": 1, "save_steps": 1, "val_set_size": 0.25}
    assert import_config(written(tree)).settings["train.keep_best"] is True


def test_a_public_upload_is_warned_of(written):
    findings = import_config(written(TRL | {"push_to_hub": True, "hub_model_id": "me/x"})).findings
    assert [each.level for each in findings if "push_to_hub" in each.message] == ["warning"]


@pytest.mark.parametrize("tree", [AXOLOTL, FACTORY, TRL])
def test_a_plain_job_gets_no_warning_and_sends_nothing_anywhere(written, tree):
    imported = import_config(written(tree | {"output_dir": "out"}))
    assert [each.message for each in imported.findings if each.level != "note"] == []
    assert not imported.tree.keys() & {"hub", "track"}


@pytest.mark.parametrize("task", OF_RECIPE)
def test_each_recipe_takes_the_trainer_arguments_that_are_imported(written, tmp_path, task):
    choices = {
        "loss_type": {"dpo": "hinge", "kto": "kto", "grpo": "dapo"}.get(task),
        "f_divergence_type": "reverse_kl",
        "importance_sampling_level": "token",
        "multi_objective_aggregation": "normalize_then_sum",
        "optim_args": "alpha=0.9",
        "generation_kwargs": {"top_k": 3},
        "lr_scheduler_kwargs": {"num_cycles": 1},
    }
    names = [*OF_EVERY_RECIPE, *OF_RECIPE[task]]
    theirs = TRL | {"optim": "rmsprop"} | {name: choices.get(name, "1") for name in names}
    imported = import_config(written(theirs | ({"reward_funcs": ["a.b"]} if task == "grpo" else {})), recipe=task)
    (tmp_path / "ours.yaml").write_text(to_yaml(imported.tree))
    config = load_config(config_name="ours.yaml")
    assert sorted(config.trainer_args) == sorted(names)
    assert [each for each in check_recipe(load_recipe(config), config) if each.level == "error"] == []


def plain_keys(tool):
    return sorted({key for keys in tool.table for key in keys.split() if "*" not in key})


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 9) | st.floats() | st.sampled_from(["", "a", "all", "${x}", "a: b\n#"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["path", "type", "a"]), inner),
    max_leaves=3,
)


@pytest.mark.parametrize(("tool", "tree"), [("axolotl", AXOLOTL), ("llama-factory", FACTORY), ("trl", TRL)])
@settings(max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
@pytest.mark.release(but_first=1)
def test_no_value_gives_a_traceback(written, tool, tree, data):
    changes = data.draw(st.dictionaries(st.sampled_from(plain_keys(TOOLS[tool])), VALUES, min_size=1, max_size=3))
    imported = import_config(written(tree | changes), tool)
    assert bool(imported.unsupported) == any(finding.level == "error" for finding in imported.findings)


@pytest.mark.parametrize(("tool", "tree"), [("axolotl", AXOLOTL), ("llama-factory", FACTORY), ("trl", TRL)])
@pytest.mark.release(but_first=1)
def test_no_key_is_dropped_silently(written, tool, tree):
    for key in plain_keys(TOOLS[tool]):
        for value in (True, 3):
            imported = import_config(written(tree | {key: value}), tool)
            said = [*imported.origins.values(), *(each.message.partition(":")[0] for each in imported.findings)]
            assert imported.unsupported or key in ", ".join(said).replace(".", ", ").split(", "), (key, value)
            assert not any(LEFT_OUT in each.message for each in imported.findings), (key, value)


@pytest.mark.parametrize("tool", TOOLS.values(), ids=TOOLS)
def test_every_key_that_a_table_points_to_exists(tool):
    ours = {rule.ours for rule in tool.table.values() if getattr(rule, "ours", "")}
    assert {key for key in ours if not key.startswith("trainer_args")} <= all_keys().keys()


def test_the_written_file_is_the_config_and_text_stays_text(written, tmp_path):
    template = "{{ messages }} Say ${x}: #1\n'é' \x1b \u2028"
    odd = {"chat_template_jinja": template, "output_dir": "out/${HOME}", "wandb_name": "a\nb: 1"}
    result = ftlaunch_json("import", written(AXOLOTL | odd), "-o", "new/mine.yaml", cwd=tmp_path)
    assert (result["ok"], result["tool"], result["unsupported"]) == (True, "axolotl", [])
    assert yaml.safe_load((tmp_path / "new/mine.yaml").read_text()) == result["config"]
    config = load_config(config_name="new/mine.yaml")
    assert (config.tokenizer.chat_template, config.run.dir, config.lora.r) == (template, "out/${HOME}", 8)


@pytest.mark.release
def test_standard_output_is_utf8_whatever_the_terminal_takes(written):
    words = [sys.executable, "-m", "ftlaunch", "import", written(AXOLOTL | {"tokens": ["你好"]})]
    done = subprocess.run(words, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert yaml.safe_load(done.stdout)["tokenizer"]["add_tokens"] == ["你好"]


def test_only_an_unedited_import_is_replaced(written, tmp_path):
    source, out = written(AXOLOTL), tmp_path / "mine.yaml"
    ftlaunch("import", source, "-o", out)
    ftlaunch("import", written(TRL, "other.yaml"), "-o", out)
    out.write_text(edited := out.read_text() + "strategy: ddp\n")
    ftlaunch("import", source, "-o", out, expect=2)
    ftlaunch("import", source, "-o", source, expect=2)
    assert (out.read_text(), yaml.safe_load(source.read_text())) == (edited, AXOLOTL)


@pytest.mark.release
def test_a_stopped_import_writes_nothing_and_none_needs_torch(written, tmp_path):
    script = "import sys; sys.modules['torch'] = None; from ftlaunch.cli import main; sys.exit(main())"
    words = ["import", written(AXOLOTL | {"qat": {"weight_dtype": "int4"}}), "-o", "mine.yaml", "--json"]
    done = subprocess.run([sys.executable, "-c", script, *words], capture_output=True)
    assert (done.returncode, json.loads(done.stdout)["unsupported"]) == (2, ["qat"])
    assert not (tmp_path / "mine.yaml").exists()


@pytest.mark.parametrize(
    ("word", "hint"),
    [
        ("val_set_size=0.1", "data.eval_size?"),
        ("train.warmup_ratio=0.1", "train.warmup?"),
        ("lr_scheduler=cosine", "train.schedule?"),
        ("cutoff_len=9", "data.max_length?"),
        ("lora_r=8", "lora.r?"),
        ("deepspeed=zero3.json", "the plan now decides"),
        ("relora=true", "ftlaunch lacks"),
    ],
)
def test_a_peers_key_gets_the_right_hint(word, hint):
    with pytest.raises(Refusal) as refusal:
        load_config([word])
    assert [hint in finding.fix for finding in refusal.value.findings] == [True]


def test_launching_a_peers_file_says_to_import_it(written):
    for words in (
        [written(AXOLOTL)],
        ["plan", written(FACTORY, "other.yml")],
        ["--config-name", written(TRL, "t.yaml")],
    ):
        said = ftlaunch(*words, expect=2).stderr
        assert said.count("error:") == 1 and "ftlaunch import" in said


@pytest.mark.release
def test_an_imported_job_trains_as_its_settings_typed_out_do(written, tiny, tmp_path):
    alpaca = [{"instruction": f"Name pier {number}.", "input": "", "output": f"Pier {number}."} for number in range(12)]
    rows = write_jsonl(tmp_path / "alpaca.jsonl", alpaca)
    theirs = {"base_model": str(tiny()), "datasets": [{"path": str(rows), "type": "alpaca"}], "max_steps": 4}
    theirs |= {"micro_batch_size": 4, "warmup_steps": 2, "weight_decay": 0.5, "optimizer": "adafactor"}
    ftlaunch("import", written(AXOLOTL | theirs), "-o", tmp_path / "mine.yaml")
    run = train(tmp_path / "run", tmp_path / "mine.yaml", "hardware.device=cpu")
    assert losses(run, "lr") == pytest.approx([0, 1e-4, 2e-4, 1e-4])
    assert "### Instruction:" in (RunFolder(run).model / "chat_template.jinja").read_text()
    words = [f"model.name={tiny()}", f"data.path={rows}", "data.eval_size=0", "data.max_length=512", "train.lr=2e-4"]
    words += ["lora.r=8", "lora.alpha=16", "train.seed=42", "train.max_steps=4", "train.batch_size=4"]
    words += ["tokenizer.chat_template=stanford_alpaca", "hardware.device=cpu", "trainer_args.lr_scheduler_type=cosine"]
    words += ["trainer_args.warmup_steps=2", "trainer_args.weight_decay=0.5", "trainer_args.optim=adafactor"]
    assert_same_weights(run, train(tmp_path / "typed", *words))
    questions = write_jsonl(tmp_path / "questions.jsonl", [{"instruction": "Name pier 1.", "input": "North"}])
    ((_, asked),) = PromptFile(TrainedRun.open(RunFolder(run), RunFolder(run).config()), str(questions)).conversations()
    assert asked.history == [{"role": "user", "content": "Name pier 1.\n\n### Input:\nNorth"}]


def test_a_mistyped_schedule_is_refused_under_its_own_name(job):
    (finding,) = [
        each
        for each in ftlaunch_json("plan", *job, "train.schedule=cosin", expect=2)["findings"]
        if each["level"] == "error"
    ]
    assert finding["fix"] == "did you mean train.schedule=cosine?"


def test_a_missing_file_gets_the_nearest_name(tmp_path):
    (tmp_path / "mine.yml").touch()
    assert "did you mean mine.yml?" in ftlaunch("import", tmp_path / "mien.yml", expect=2).stderr
