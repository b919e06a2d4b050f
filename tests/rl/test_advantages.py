"""Our advantages and batches against those of unmodified trl, which is handed the same completions and rewards."""

import math
import random

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from ftlaunch.rl.advantages import compute_advantages

GROUP_SIZE = 4
WEIGHTS = [2.0, 0.5]


def scores(seed):
    """Four groups: one whose rewards are all alike, and others in which some rewards do not apply."""
    draw = random.Random(seed)
    mixed = [[draw.choice([None, 0.0, 1.0, draw.random()]) for _ in WEIGHTS] for _ in range(2 * GROUP_SIZE)]
    return [[1.0, 0.0]] * GROUP_SIZE + [[None, None]] * (GROUP_SIZE - 1) + [[1.0, None]] + mixed


@pytest.mark.filterwarnings("ignore:.*rollout_func")
@pytest.mark.parametrize(
    ("scale", "aggregation"),
    [(scale, "sum_then_normalize") for scale in ("group", "batch", "none")] + [("group", "normalize_then_sum")],
)
def test_advantages_equal_trls(tiny, tmp_path, scale, aggregation):
    import trl

    table = []
    count = 4 * GROUP_SIZE
    trainer = trl.GRPOTrainer(
        AutoModelForCausalLM.from_pretrained(tiny()).train(),
        [lambda **_: [row[0] for row in table], lambda **_: [row[1] for row in table]],
        args=trl.GRPOConfig(
            output_dir=str(tmp_path),
            use_cpu=True,
            bf16=False,
            report_to=[],
            per_device_train_batch_size=count,
            num_generations=GROUP_SIZE,
            reward_weights=WEIGHTS,
            scale_rewards=scale,
            multi_objective_aggregation=aggregation,
        ),
        train_dataset=Dataset.from_dict({"prompt": ["a"] * 4}),
        processing_class=AutoTokenizer.from_pretrained(tiny()),
        rollout_func=lambda *_: {"prompt_ids": [[5]] * count, "completion_ids": [[6]] * count, "logprobs": None},
    )
    for seed in range(5):
        table[:] = scores(seed)
        expected = trainer._generate_and_score_completions([{"prompt": "a"}] * count)["advantages"]
        rewards = torch.tensor([[math.nan if score is None else score for score in row] for row in table])
        found = compute_advantages(rewards, torch.tensor(WEIGHTS), GROUP_SIZE, scale, aggregation)
        assert expected.abs().max() > 0.1
        torch.testing.assert_close(found.values, expected)
        assert found.totals.nanmean().item() == pytest.approx(trainer._metrics["train"]["reward"][-1])
