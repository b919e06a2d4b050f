"""What a batch of episodes shows: the figures of its step, and the episodes that are worth reading."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from ftlaunch.rl.advantages import compute_advantages, nanstd
from ftlaunch.rl.episodes import Episode

OWN_FIGURES = ("step", "event", "time", "seconds", "tokens", "lr", "loss", "grad_norm", "memory_gib", "kl", "clipped")
"""Fields of a step's event, besides those made here, that a reward's `log_metric` must not replace."""
TOOL_ERROR = "{'error': "
"""How the result of a tool that has raised begins."""


def reward_table(episodes: Sequence[Episode], names: Sequence[str]) -> Tensor:
    """Returns (episodes, rewards), with NaN where one does not apply."""
    scores = [[each.rewards.get(name) for name in names] for each in episodes]
    return torch.tensor([[math.nan if score is None else score for score in row] for row in scores])


def flat_groups(episodes: Sequence[Episode], weights: Mapping[str, float], size: int) -> list[bool]:
    """Says for each group whether its episodes all have the same reward, so that it teaches nothing."""
    advantages = compute_advantages(reward_table(episodes, list(weights)), torch.tensor(list(weights.values())), size)
    return [not spread > 1e-8 for spread in advantages.spreads[::size].tolist()]


def figures_of(
    episodes: Sequence[Episode], weights: Mapping[str, float], group_size: int, metrics: Mapping[str, list[float]]
) -> dict[str, float]:
    table = reward_table(episodes, list(weights))
    totals = compute_advantages(table, torch.tensor(list(weights.values())), group_size).totals
    sampled = sum(sum(each.is_sampled) for each in episodes)
    figures = {
        "reward": totals.nanmean().item(),
        "reward_std": nanstd(totals, 0).item(),
        "flat_groups": fmean(flat_groups(episodes, weights, group_size)),
        "completion_tokens": fmean(len(each.tokens) for each in episodes),
        "cut_off": fmean(each.is_cut_off for each in episodes),
        "turns": fmean(each.turns for each in episodes),
        # The mean surprise of the sampled tokens estimates the entropy, and needs no logits.
        "entropy": -sum(sum(each.log_probs) for each in episodes) / sampled,
    }
    for name, mean, spread in zip(weights, table.nanmean(0).tolist(), nanstd(table, 0)[0].tolist(), strict=True):
        figures[f"rewards/{name}"] = mean
        figures[f"reward_stds/{name}"] = spread
    for name, values in metrics.items():
        figures[f"metrics/{name}" if name in figures or name in OWN_FIGURES else name] = fmean(values)
    return figures


def failing_tools(episodes: Sequence[Episode]) -> dict[str, list[str]]:
    """Returns the errors of each tool that has answered all of its calls with one."""
    results = defaultdict(list)
    for episode in episodes:
        for message in episode.messages:
            if message["role"] == "tool":
                results[message["name"]].append(message["content"])
    return {name: own for name, own in results.items() if all(each.startswith(TOOL_ERROR) for each in own)}


def readable(episode: Episode) -> dict[str, Any]:
    """Returns an episode without its tokens."""
    return {
        "row": episode.origin,
        "prompt": episode.prompt,
        "messages": episode.messages,
        "rewards": episode.rewards,
        "extras": episode.extras,
    }
