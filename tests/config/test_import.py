import json
import subprocess
import sys

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ftlaunch.config.compose import load_config
from ftlaunch.config.importing import import_config
from ftlaunch.config.keys import all_keys
from ftlaunch.config.peers.tools import TOOLS
from ftlaunch.findings import Refusal
from ftlaunch.run.folder import RunFolder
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
    "films": {"file_name": "films.json", "formatting": "sharegpt", "columns": {"videos": "videos"}},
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
            | {"data.eval_size": 0, "train.epochs": 1, "train.batch_size": 1},
        ),
        (AXOLOTL | {"load_in_8bit": "False"}, {"recipe": "sft_lora"}),
        (AXOLOTL | {"adapter": None}, {"recipe": "sft_full", "lora.r": None}),
        (AXOLOTL | {"adapter": "qlora", "rl": "dpo"}, {"recipe": "dpo", "model.quantization": "4bit"}),
        (AXOLOTL | {"load_in_8bit": True}, {"recipe": "sft_qlora", "model.quantization": "8bit"}),
        (AXOLOTL | {"micro_batch_size": 2, "gradient_accumulation_steps": 4}, {"train.batch_size": 8}),
        (AXOLOTL | {"sample_packing": True, "micro_batch_size": 2}, {"train.batch_tokens": 1024}),
        (AXOLOTL | {"warmup_steps": 10, "warmup_ratio": 0.1}, {"train.warmup": 10}),
        (AXOLOTL | {"optimizer": "adamw_torch_8bit"}, {"train.optimizer": "adamw_8bit"}),
        (AXOLOTL | {"datasets": [{"path": "a.json", "type": "alpaca"}]}, {"tokenizer.chat_template": "alpaca"}),
        (AXOLOTL | {"datasets": [{"path": "a", "type": "completion", "field": "body"}]}, {"data.response": "body"}),
        (AXOLOTL | {"val_set_size": 0.1, "eval_steps": 5, "early_stopping_patience": 2}, {"train.patience": 2}),
        (AXOLOTL | {"eval_steps": 5}, {"train.eval_every": None}),
        (
            AXOLOTL | {"adapter": None, "unfrozen_parameters": ["^lm_head.weight$"]},
            {"train.freeze": [r"^(?!lm_head\.weight$).*"]},
        ),
        (
            FACTORY,
            {"recipe": "sft_lora", "lora.r": 8, "lora.alpha": 16, "train.lr": 5e-5, "train.epochs": 3}
            | {"data.path": "data/chats.json", "tokenizer.chat_template": "vicuna", "train.warmup": 0},
        ),
        (
            FACTORY | {"lora_rank": 32, "lora_target": "q_proj,v_proj"},
            {"lora.alpha": 64, "lora.target_modules": ["q_proj", "v_proj"]},
        ),
        (
            FACTORY | {"dataset": "chats, sql", "max_samples": 9},
            {
                "data.sources": [
                    {"path": "data/chats.json", "split": "train[:9]"},
                    {
                        "path": "org/sql",
                        "split": "train[:9]",
                        "subset": "en",
                        "prompt": "{q}\n{schema}",
                        "response": "a",
                    },
                ]
            },
        ),
        (
            FACTORY | {"stage": "dpo", "pref_loss": "orpo", "pref_beta": 0.2},
            {"recipe": "orpo", "trainer_args.beta": 0.2},
        ),
        (FACTORY | {"stage": "pt", "dataset": "sql"}, {"data.response": "q", "train.batch_tokens": 8 * 2048}),
        (FACTORY | {"mask_history": True}, {"data.train_on": "last"}),
        (TRL, {"recipe": "sft_full", "train.lr": 2e-5, "data.max_length": 1024, "data.train_on": "all"}),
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
        (FACTORY | {"dataset": "films"}, "dataset"),
        (FACTORY | {"stage": "ppo"}, "stage"),
        (TRL | {"optim": "galore_adamw"}, "optim"),
    ],
)
def test_what_cannot_be_translated_stops_the_import_by_name(written, tree, key):
    imported = import_config(written(tree))
    assert imported.unsupported == [key]
    assert [each.message.startswith(key) for each in imported.findings if each.level == "error"] == [True]


def test_a_key_that_axolotl_would_ignore_is_a_warning(written):
    findings = import_config(written(AXOLOTL | {"lora_dropuot": 0.1})).findings
    assert [each.level for each in findings if "did you mean lora_dropout?" in each.message] == ["warning"]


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
def test_no_value_gives_a_traceback(written, tool, tree, data):
    changes = data.draw(st.dictionaries(st.sampled_from(plain_keys(TOOLS[tool])), VALUES, min_size=1, max_size=3))
    imported = import_config(written(tree | changes), tool)
    assert bool(imported.unsupported) == any(finding.level == "error" for finding in imported.findings)


@pytest.mark.parametrize(("tool", "tree"), [("axolotl", AXOLOTL), ("llama-factory", FACTORY), ("trl", TRL)])
def test_no_key_is_dropped_silently(written, tool, tree):
    for key in plain_keys(TOOLS[tool]):
        for value in (True, False, 3):
            imported = import_config(written(tree | {key: value}), tool)
            said = [*imported.origins.values(), *(each.message.partition(":")[0] for each in imported.findings)]
            assert key in ", ".join(said).replace(".", ", ").split(", "), (key, value)


@pytest.mark.parametrize("tool", TOOLS.values(), ids=TOOLS)
def test_every_key_that_a_table_points_to_exists(tool):
    ours = {rule.ours for rule in tool.table.values() if getattr(rule, "ours", "")}
    assert {key for key in ours if not key.startswith("trainer_args")} <= all_keys().keys()


def test_the_written_file_is_the_config_and_text_stays_text(written, tmp_path):
    odd = {
        "default_system_message": "Say ${x}: #1\n'é' \x1b \u2028",
        "output_dir": "out/${HOME}",
        "chat_template": "a\nb: 1",
    }
    result = ftlaunch_json("import", written(AXOLOTL | odd), "-o", "new/mine.yaml", cwd=tmp_path)
    assert (result["ok"], result["tool"], result["unsupported"]) == (True, "axolotl", [])
    assert yaml.safe_load((tmp_path / "new/mine.yaml").read_text()) == result["config"]
    config = load_config(config_name="new/mine.yaml")
    assert (config.data.system, config.run.dir, config.lora.r) == (odd["default_system_message"], "out/${HOME}", 8)


def test_only_an_unedited_import_is_replaced(written, tmp_path):
    source, out = written(AXOLOTL), tmp_path / "mine.yaml"
    ftlaunch("import", source, "-o", out)
    ftlaunch("import", written(TRL, "other.yaml"), "-o", out)
    out.write_text(edited := out.read_text() + "strategy: ddp\n")
    ftlaunch("import", source, "-o", out, expect=2)
    ftlaunch("import", source, "-o", source, expect=2)
    assert (out.read_text(), yaml.safe_load(source.read_text())) == (edited, AXOLOTL)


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


def test_an_imported_job_trains_as_its_settings_typed_out_do(written, tiny, rows, tmp_path):
    theirs = {"base_model": str(tiny()), "datasets": [{"path": str(rows), "type": "alpaca"}], "max_steps": 4}
    theirs |= {"micro_batch_size": 4, "warmup_steps": 2, "weight_decay": 0.5, "optimizer": "adafactor"}
    ftlaunch("import", written(AXOLOTL | theirs), "-o", tmp_path / "mine.yaml")
    run = train(tmp_path / "run", tmp_path / "mine.yaml", "hardware.device=cpu")
    assert losses(run, "lr") == pytest.approx([0, 1e-4, 2e-4, 1e-4])
    assert "### Instruction:" in (RunFolder(run).model / "chat_template.jinja").read_text()
    words = [f"model.name={tiny()}", f"data.path={rows}", "data.eval_size=0", "data.max_length=512", "train.lr=2e-4"]
    words += ["lora.r=8", "lora.alpha=16", "train.seed=42", "train.max_steps=4", "train.batch_size=4"]
    words += ["tokenizer.chat_template=alpaca", "hardware.device=cpu", "trainer_args.lr_scheduler_type=cosine"]
    words += ["trainer_args.warmup_steps=2", "trainer_args.weight_decay=0.5", "trainer_args.optim=adafactor"]
    assert_same_weights(run, train(tmp_path / "typed", *words))
    assert "already" in ftlaunch(*words, f"run.dir={run}").stdout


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
