from types import SimpleNamespace

import pytest

from ftlaunch.config.compose import load_config
from ftlaunch.guards.sampling import SamplingWatch
from ftlaunch.training.recipe import StepResult

STEPS = 30


def figures(step, **changes):
    healthy = {"reward": step / 10, "reward_std": 0.5, "entropy": 1 - step / 100, "flat_groups": 0.2, "cut_off": 0.1}
    for name in ("length", "exact_match"):
        healthy |= {f"rewards/{name}": step / 20, f"reward_stds/{name}": 0.3}
    return healthy | {name: value(step) for name, value in changes.items()}


@pytest.mark.parametrize(
    ("changes", "codes"),
    [
        ({}, []),
        ({"entropy": lambda step: 0.8**step}, ["entropy_collapse"]),
        ({"rewards/exact_match": lambda step: 1 - step / 40}, ["reward_hacking"]),
        ({"rewards/exact_match": lambda step: 1 - step / 40, "reward": lambda _: 1}, []),
        (
            {"rewards/exact_match": lambda _: 0, "reward_stds/exact_match": lambda _: 0},
            ["constant_reward", "reward_hacking"],
        ),
        ({"rewards/exact_match": lambda _: float("nan")}, ["constant_reward"]),
        ({"flat_groups": lambda step: float(step > 5)}, ["no_reward_spread"]),
        ({"cut_off": lambda step: float(step % 3 > 0)}, []),
    ],
)
def test_each_warning_comes_once_also_across_restarts(changes, codes):
    said = []
    context = SimpleNamespace(
        config=load_config(["recipe=grpo", "grpo.rewards=[length,exact_match]"]),
        record=SimpleNamespace(total_steps=STEPS),
        warn=lambda _step, finding: said.append(finding.code),
    )
    runner = SimpleNamespace(context=context, recipe=SimpleNamespace(context=context))
    state = SamplingWatch(runner).state_dict()
    for step in range(1, STEPS + 1):
        watch = SamplingWatch(runner)
        watch.load_state_dict(state)
        watch.after_step(step, StepResult(values=figures(step, **changes)))
        state = watch.state_dict()
    assert said == codes
