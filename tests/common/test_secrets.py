import os
import subprocess
import sys

import pytest

from ftlaunch.common.secrets import concealed_words, redacted
from ftlaunch.common.terminal import printable, shell_word
from ftlaunch.config.compose import config_to_yaml, load_config, load_stored_config
from ftlaunch.config.storing import without_secrets
from ftlaunch.run.continuation import changes_between
from tests.driving import ftlaunch

SECRETS = {"JUDGE_API_KEY": "first-0123456789", "HF_TOKEN": "second-0123456789"}
RECIPE = """
import logging, os
from ftlaunch.recipes.sft import SftRecipe

class Talkative(SftRecipe):
    def local_batch(self, step, rows):
        if step == 2 and (key := os.getenv("JUDGE_API_KEY")):
            print(key)
            os.system("echo a subprocess says $JUDGE_API_KEY")
            os.write(2, key[:9].encode())
            os.write(2, key[9:].encode() + b" in two writes")
            logging.warning(key)
            self.context.event("note", message=key)
            raise ValueError(f"the judge refused {key}")
        return super().local_batch(step, rows)
"""


@pytest.mark.parametrize(
    "text",
    [
        "export WANDB_API_KEY=0123456789",
        "AWS_SECRET_ACCESS_KEY='a 0123456789' aws s3 ls",
        "wandb login 01234567890123456789",
        "hf auth login --token 0123456789",
        "s3://name:ab/0123456789@bucket/job",
        "https://host/job?X-Amz-Signature=0123456789&a=b",
        "redis://:0123456789@host:6379",
        "postgres://bob:p@ss0123456789@host/db",
        "https://host/v1/models?key=0123456789",
        "train.py --api_keys 0123456789",
        *(f"{name}=0123456789" for name in ("PGPASSWORD", "MYSQL_PWD", "SECRET_KEY_BASE", "HF_TOKEN_WRITE")),
        *(f"{name}=https://host/0123456789" for name in ("SLACK_WEBHOOK_URL", "SENTRY_DSN")),
        "Authorization: Bearer 0123456789",
        "python train.py --wandb_key 0123456789 --lr 1",
        "Namespace(lr=1, hub_token='0123456789')",
        '{"apiKey": "0123456789"}',
        "Incorrect key: sk-proj-01234567890123456789",
    ],
)
def test_a_secret_is_known_by_its_shape(text):
    assert "0123456789" not in redacted(text) and "***" in redacted(text)


@pytest.mark.parametrize(
    "text",
    [
        "set tokenizer.pad_token=<pad>, or MAX_TOKENS=100000000",
        'export HF_TOKEN="$(cat ~/token)" KEY=$OTHER',
        "train.py --eos_token=<|im_end|> --pad_token [PAD] --max_tokens 100000000 --input_key conversations",
        "EOS_TOKEN=end_of_turn sorted(rows, key=operator.itemgetter) --use_auth_token True",
        "PWD=/home/someone/project OLDPWD=/home/someone --ignore_keys past_key_values",
        "write KEY=VALUE with no spaces",
        "http://host:8080/models/a@main",
        "runs/task-classification-of-support-tickets",
    ],
)
def test_other_text_stays(text, monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "classification")
    assert redacted(text) == text


def test_a_stored_config_gets_its_secrets_back_from_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("STORE_PASSWORD", tmp_path.name)
    words = ["checkpoint.mirror=s3://me:${oc.env:STORE_PASSWORD}@bucket", "data.system=Say: Bearer of news"]
    config = load_config([*words, f"run.dir={tmp_path}"])
    (file := tmp_path / "config.yaml").write_text(config_to_yaml(without_secrets(config)))
    assert load_stored_config(file) == config
    monkeypatch.setenv("STORE_PASSWORD", "a new password")
    assert (
        changes_between(without_secrets(load_stored_config(file)), load_config([*words, f"run.dir={tmp_path}"])) == {}
    )
    monkeypatch.delenv("STORE_PASSWORD")
    stored = load_stored_config(file)
    assert (stored.checkpoint.mirror, stored.run.dir) == ("s3://me:<$STORE_PASSWORD>@bucket", str(tmp_path))


def test_nothing_of_a_run_holds_a_secret_and_it_resumes_without_them(job, tmp_path):
    (tmp_path / "talkative.py").write_text(RECIPE)
    words = [*job, f"trainer={tmp_path / 'talkative.py'}:Talkative", "train.max_steps=2", "recovery.max_restarts=0"]
    words += ["track.project=${oc.env:HF_TOKEN}", "slurm.setup=['export WANDB_API_KEY=third-0123456789']"]
    words += ["data.system=Be \x1b[31mred"]
    run = tmp_path / "run"
    launch = ftlaunch(*words, f"run.dir={run}", variables=SECRETS, expect=1)
    assert "the judge refused ***" in launch.stderr
    shown = launch.stdout + launch.stderr + ftlaunch(*words, "--cfg", "job", variables=SECRETS).stdout
    shown += ftlaunch("submit", *words, "--dry-run", variables=SECRETS, cwd=tmp_path).stdout
    (sbatch := tmp_path / "sbatch").write_text("#!/bin/sh\ncat $2 > submitted; echo 7")  # a stand-in
    sbatch.chmod(0o755)
    path = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "SLURM_CONF": os.devnull}
    ftlaunch("submit", *words, f"run.dir={run}", variables=SECRETS | path, cwd=tmp_path)
    assert "WANDB_API_KEY=third-0123456789" in (tmp_path / "submitted").read_text() and (run / "job.sbatch").exists()
    assert "the secret in track.project was not stored" in ftlaunch("resume", run).stderr
    stored = [file for file in run.rglob("*") if file.is_file() and b"-0123456789" in file.read_bytes()]
    log = (run / "logs" / "attempt-1-rank-0.log").read_text()
    assert "a subprocess says ***" in log and "*** in two writes" in log
    assert stored == [] and "-0123456789" not in shown
    assert "\x1b" not in shown + (run / "model" / "README.md").read_text()


@pytest.mark.skipif(os.name == "nt", reason="needs bash")
def test_a_word_with_control_characters_is_safe_to_show_and_means_the_same():
    word = "a\x1b[2J 'b'\r\x9b$HOME\n"
    assert printable(quoted := shell_word(word)) == quoted
    assert subprocess.run(["bash", "-c", f"printf %s {quoted}"], capture_output=True).stdout == word.encode()


@pytest.mark.parametrize(
    ("words", "stored"),
    [
        (["--token", "a b'c", "--lr", "1"], ["--token", "***", "--lr", "1"]),
        (["--db-password", "123"], ["--db-password", "***"]),
        (["--judge_key=a b c d e"], ["--judge_key=***"]),
        (["+logger.wandb.api_key=abcdef"], ["+logger.wandb.api_key=***"]),
        (["sh", "-c", "train.py --api-key abcdef; eval.py"], ["sh", "-c", "train.py --api-key ***; eval.py"]),
        (["--token", SECRETS["HF_TOKEN"]], ["--token", "<$HF_TOKEN>"]),
        (["--eos_token", "end_of_turn", "--pad_token=</s>", "--max_tokens", "100000000"], None),
        (["--use_auth_token", "--lr", "1", "--credentials", __file__, "data.prompt_key=instruction"], None),
    ],
)
def test_a_command_is_concealed_by_option_and_value(words, stored, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", SECRETS["HF_TOKEN"])
    assert concealed_words(words) == (stored or words)


@pytest.mark.release
def test_a_commands_secrets_reach_it_and_nothing_else(tmp_path):
    options = ["--token", "first 0123456789", "--wandb_key=second'0123456789", "--eos_token=<|im_end|>"]
    code = "import sys; print(*sys.argv[1:], sep='\\n'); open('got', 'w').write(str(sys.argv[1:])); exit(sys.argv[2])"
    words = ["run.dir=run", "--", sys.executable, "-c", code, *options]
    shown = ftlaunch("submit", "--dry-run", *words, cwd=tmp_path).stdout
    assert "  --token \\\n  '***' \\\n" in shown
    # Stand-ins that run the job at once.
    for name, script in {"sbatch": "bash -s > job.out 2>&1; echo 7", "srun": 'shift; exec "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}")
        (tmp_path / name).chmod(0o755)
    path = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "SLURM_CONF": os.devnull}
    ftlaunch("submit", "hardware.device=cpu", *words, variables=path, cwd=tmp_path)
    assert (tmp_path / "got").read_text() == str(options)
    stored = {file.name: file.read_text() for file in (tmp_path / "run").rglob("*") if file.is_file()}
    assert {"job.sbatch", "command.json", "report.html", "attempt-1.log", "events.jsonl"} <= stored.keys()
    assert "0123456789" not in shown + (tmp_path / "job.out").read_text() + "".join(stored.values())
    assert "--eos_token=<|im_end|>" in stored["command.json"] and "--eos_token=<|im_end|>" in stored["attempt-1.log"]
