"""GRPO with vLLM as a child of the supervisor. The server is the stand-in, unless `VLLM_COMMAND` names a real one."""

import json
import os
import signal
from collections import defaultdict
from pathlib import Path

import psutil
import pytest

from tests.driving import events, failures, finish, ftlaunch, is_gone, losses, started, train, wait_for, wait_for_step
from tests.generation.vllm_server import COMMAND, IS_REAL, WIDE_HEADS

OWN = Path(__file__).parent / "own_rewards.py"
only_the_stand_in = pytest.mark.skipif(IS_REAL, reason="a real vLLM cannot be told to go wrong")


@pytest.fixture(scope="module")
def words(job, tiny):
    return [
        *job,
        *("recipe=grpo", f"model.name={tiny(**WIDE_HEADS, initializer_range=0.1)}"),
        *("grpo.max_completion_length=4", "train.max_steps=3"),
        *("grpo.num_generations=2", f"grpo.rewards=[{OWN}:by_length]", "generation.engine=vllm"),
        f"generation.vllm_command={json.dumps(COMMAND)}",
    ]


def engine_processes(launch):
    """Returns the server and all that it has started."""
    servers = [each for each in psutil.Process(launch.pid).children(recursive=True) if "serve" in each.cmdline()]
    return [process for server in servers for process in (server, *server.children(recursive=True))]


def test_a_reward_rises_through_kills_of_the_engine_and_the_worker(words, tmp_path):
    run = tmp_path / "run"
    more = ["train.max_steps=24", "train.batch_size=8", "grpo.num_generations=8", "train.lr=3e-2", "data.eval_size=0"]
    more += ["checkpoint.every_steps=10", f"grpo.rewards=[{OWN}:spaces]", "trainer_args.temperature=0.9"]
    with started(*words, *more, f"run.dir={run}") as launch:
        wait_for_step(run, 3, launch)
        first = engine_processes(launch)
        first[-1].kill()
        (worker,) = wait_for_step(run, 13, launch)
        second = engine_processes(launch)
        os.kill(worker, signal.SIGKILL)
        assert "vLLM died" in finish(launch)
    assert failures(run) == [("engine", "retry"), ("crash", "retry")]
    assert all(is_gone(each.pid) for each in first + second)
    takes = defaultdict(list)
    for each in events(run, "step"):
        takes[each["step"]].append((each["reward"], each["loss"], each["grad_norm"]))
    assert len(takes[12]) == 2 and all(len(set(each)) == 1 for each in takes.values())
    rewards = losses(run, "reward")
    assert sum(rewards[-4:]) > 1.5 * sum(rewards[:4])
    assert max(losses(run, "sampler_kl")) < 1e-8


@pytest.mark.parametrize(
    "how",
    [
        ["lora.enabled=false", "hardware.processes=2", "strategy=fsdp"],
        ["lora.enabled=false", "trainer_args.num_iterations=2"],
        ["tokenizer.add_tokens=[plus]", "generation.engine=auto", "trainer_args.use_vllm=true"],
    ],
)
@pytest.mark.release
def test_the_engine_has_each_steps_weights(words, tmp_path, how):
    run = train(tmp_path / "run", *words, "train.lr=3e-2", *how)
    assert all(0 <= gap < 1e-8 for gap in losses(run, "sampler_kl"))
    assert events(run, "eval") and not failures(run)


@only_the_stand_in
def test_stale_weights_stop_the_run_before_their_samples_are_learned(words, tmp_path):
    run = tmp_path / "run"
    said = ftlaunch(
        *words, "train.lr=0.1", "train.warmup=0", f"run.dir={run}", variables={"STAND_IN": "stale"}, expect=1
    )
    assert "stale or wrong weights" in " ".join(said.stderr.split())
    assert failures(run) == [("engine", "stop")] and len(losses(run)) == 1


@pytest.mark.release
def test_a_stuck_engine_is_replaced(words, tmp_path):
    run = tmp_path / "run"
    with started(*words, "train.max_steps=20", "recovery.hang_seconds=15", f"run.dir={run}") as launch:
        wait_for_step(run, 2, launch)
        engine_processes(launch)[-1].suspend()
        wait_for(lambda: failures(run), launch)
        assert "vLLM was stuck" in finish(launch)
    assert len(events(run, "attempt")) == 1 and len(losses(run)) == 20


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("generation.vllm_command=/no/vllm", "there is no program /no/vllm"),
        ("lora.use_dora=true", "lora.use_dora"),
        ("trainer_args.repetition_penalty=1.3", "importance_sampling"),
    ],
)
def test_what_vllm_cannot_do_is_refused_before_any_weights_load(words, tmp_path, setting, said):
    assert said in " ".join(ftlaunch(*words, setting, f"run.dir={tmp_path / 'run'}", expect=2).stderr.split())
    assert not events(tmp_path / "run", "attempt")
