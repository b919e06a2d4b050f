"""trl's GRPO losses, and the batch of episodes that they take."""

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
import trl
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ftlaunch.common.patching import replaced
from ftlaunch.model.internals import import_bitsandbytes
from ftlaunch.recipes.trl_adapter import LossOnly
from ftlaunch.rl.episodes import Episode

Batch = dict[str, Tensor]
DONE_ELSEWHERE = {
    "beta": 0.0,
    "use_vllm": False,
    "sync_ref_model": False,
    "use_transformers_continuous_batching": False,
}
"""With other values, trl would set up a reference model or an engine of its own."""

import_bitsandbytes()  # Before trl's trainer does.


def k3(log_ratios: Tensor) -> Tensor:
    """Returns each token's term of Schulman's estimate of the KL divergence, which is never negative."""
    return log_ratios.expm1() - log_ratios


def _no_reward(**_: Any) -> None:
    """trl wants a reward function, though it never gets to call one."""


class GrpoLoss(LossOnly, trl.GRPOTrainer):  # type: ignore[misc]
    """trl's GRPO losses.

    Attributes:
        last_log_probs: Of the last pass, as (episodes, longest completion). So is `last_entropies`.
    """

    def _initialize(self, reference: Any, **options: Any) -> None:
        args = options["args"]
        with ExitStack() as stack:
            for name, value in DONE_ELSEWHERE.items():
                stack.enter_context(replaced(args, name, value))
            super(LossOnly, self).__init__(reward_funcs=_no_reward, **options)
        self.beta = args.beta
        self.use_vllm = args.use_vllm
        self.current_gradient_accumulation_steps = 1
        self._entropy_bonus_enabled = False  # Its own would be a mean over the micro-batch.

    def _loss(self, model: Any, batch: dict[str, Any]) -> Tensor:
        self._high_entropy = batch.get("high_entropy")
        sampled = {"sampling_per_token_logps": batch["sampled_log_probs"]} if self.use_vllm else {}
        loss: Tensor = self._compute_loss(model, batch | sampled)
        return loss

    def get_high_entropy_mask(self, *_: Any) -> Any:
        """Returns the tokens that were chosen over the whole batch. trl would choose within the micro-batch."""
        return self._high_entropy

    def _get_per_token_logps_and_entropies(self, *arguments: Any, **options: Any) -> Any:
        results = super()._get_per_token_logps_and_entropies(*arguments, **options)
        self.last_log_probs, self.last_entropies = results[:2]
        return results

    def batch_of(self, episodes: Sequence[Episode]) -> Batch:
        """Pads episodes: prompts on the left to the longest prompt, and all else to the longest completion."""
        counts = [int(each.has_ended or not self.args.mask_truncated_completions) for each in episodes]
        batch = {
            "prompt_ids": self._padded([each.prompt_ids for each in episodes], "left"),
            "prompt_mask": self._padded([[1] * len(each.prompt_ids) for each in episodes], "left"),
            "completion_ids": self._padded([each.tokens for each in episodes]),
            "completion_mask": self._padded(
                [[count] * len(each.tokens) for count, each in zip(counts, episodes, strict=True)]
            ),
            "tool_mask": self._padded([each.is_sampled for each in episodes]).long(),
            "sampled_log_probs": self._padded([each.log_probs for each in episodes]),
        }
        if episodes[0].trainer_log_probs:  # Otherwise the model that sampled is the one that the loss runs.
            batch["old_per_token_logps"] = self._padded([each.trainer_log_probs for each in episodes])
        return batch

    def reference_log_probs(self, batch: Batch, micro_batch_size: int) -> Tensor:
        with nullcontext() if self.ref_model else self.model.disable_adapter():
            return self.log_probs(self.ref_model or self.model, batch, micro_batch_size)

    @torch.no_grad()
    def log_probs(self, model: Any, batch: Batch, micro_batch_size: int) -> Tensor:
        """Scores a whole batch without gradients. It leaves `last_entropies` too."""
        tokens = torch.cat([batch["prompt_ids"], batch["completion_ids"]], 1)
        mask = torch.cat([batch["prompt_mask"], batch["completion_mask"]], 1)
        width = batch["completion_ids"].shape[1]
        self._get_per_token_logps_and_entropies(model, tokens, mask, width, micro_batch_size, compute_entropy=True)
        log_probs: Tensor = self.last_log_probs
        return log_probs

    def _padded(self, rows: Sequence[Sequence[float]], side: str = "right") -> Tensor:
        return pad_sequence([torch.tensor(row) for row in rows], True, 0, side).to(self.args.device)
