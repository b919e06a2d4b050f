"""Holds what a sampler says of its tokens against what the trainer computes for them."""

from collections.abc import Sequence

import torch

from ftlaunch.common.patching import replaced
from ftlaunch.findings import error, warning
from ftlaunch.recipes.grpo_loss import k3
from ftlaunch.rl.episodes import Episode
from ftlaunch.training.recipe import Recipe, StepAbandoned

WORRYING_KL = {"fp32": 1e-5, "16 bits": 0.01, "quantized": 0.1}
"""By how the trainer computes. In 16 bits, healthy runs are reported at 0.0002, and mixtures at up to 0.0045."""
WRONG_KL = {"fp32": 1e-3, "16 bits": 0.05, "quantized": 0.5}
FIX = "check that vLLM serves this run's model, with no quantization; or resume with generation.engine=builtin"


def check_engine_gap(recipe: Recipe, episodes: Sequence[Episode], step: int) -> float:
    """Returns the mean KL divergence between vLLM and the trainer, and abandons the step if it shows other weights.

    vLLM gives log-probabilities at temperature 1. The episodes' are brought to the temperature of the loss.
    """
    context = recipe.context
    temperature = recipe.args.temperature
    was_training = recipe.model.training
    recipe.model.eval()
    with replaced(recipe.scorer, "temperature", 1.0):
        own = _log_probs(recipe, episodes)
    tempered = own if temperature == 1 else _log_probs(recipe, episodes)
    recipe.model.train(was_training)

    total = 0.0
    for episode, plain, at_temperature in zip(episodes, own, tempered, strict=True):
        is_sampled = torch.tensor(episode.is_sampled)
        gaps = (plain - torch.tensor(episode.log_probs)) * is_sampled
        total += float(k3(gaps.double()).sum())
        episode.log_probs = ((at_temperature - gaps / temperature) * is_sampled).tolist()
    totals, counts = zip(*context.all_gather((total, sum(sum(each.is_sampled) for each in episodes))), strict=True)
    kl: float = sum(totals) / sum(counts)

    plan = recipe.plan
    kind = "quantized" if plan.quantization != "none" else "fp32" if plan.precision == "fp32" else "16 bits"
    message = f"vLLM and the trainer disagree on the sampled tokens, by a KL divergence of {kl:.2g}"
    if not kl <= WRONG_KL[kind]:
        raise StepAbandoned([error("engine", f"{message}: it has stale or wrong weights", FIX)])
    if kl > WORRYING_KL[kind] and not any(each["code"] == "sampler_mismatch" for each in context.run.events("warning")):
        context.warn(step, warning("sampler_mismatch", f"{message}, which is more than rounding explains", FIX))
    return kl


def add_trainer_log_probs(recipe: Recipe, episodes: Sequence[Episode]) -> None:
    """Notes the present weights' log-probabilities, which later steps on these episodes compare with."""
    for episode, log_probs in zip(episodes, _log_probs(recipe, episodes), strict=True):
        episode.trainer_log_probs = log_probs.tolist()


def _log_probs(recipe: Recipe, episodes: Sequence[Episode]) -> list[torch.Tensor]:
    """Returns those of each episode's tokens, also of one that was cut off."""
    with replaced(recipe.args, "mask_truncated_completions", False):
        batch = recipe.trainer.batch_of(episodes)
    found = recipe.trainer.log_probs(recipe.model, batch, recipe.plan.micro_batch_size).cpu()
    return [row[: len(episode.tokens)] for row, episode in zip(found, episodes, strict=True)]
