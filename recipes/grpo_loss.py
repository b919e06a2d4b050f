"""trl's GRPO losses, and the batch of episodes that they take."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
import trl
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ftlaunch.generation.generator import Completion, Request
from ftlaunch.generation.sampling import Sampling
from ftlaunch.model.internals import import_bitsandbytes
from ftlaunch.recipes.trl_adapter import LossOnly
from ftlaunch.rl.episodes import Episode

Batch = dict[str, Tensor]

import_bitsandbytes()  # Before trl's trainer does.


def _no_reward(**_: Any) -> None:
    """trl wants a reward function, though it never gets to call one."""


class GrpoLoss(LossOnly, trl.GRPOTrainer):  # type: ignore[misc]
    """trl's GRPO losses."""

    def _initialize(self, reference: Any, **options: Any) -> None:
        args = options["args"]
        beta = args.beta
        args.beta = 0.0
        super(LossOnly, self).__init__(reward_funcs=_no_reward, **options)
        self.beta = args.beta = beta
        self.current_gradient_accumulation_steps = 1

    def _loss(self, model: Any, batch: dict[str, Any]) -> Tensor:
        loss: Tensor = self._compute_loss(model, batch)
        return loss

    def batch_of(self, episodes: Sequence[Episode], micro_batch_size: int) -> Batch:
        """Pads this rank's episodes, and adds the log-probabilities that the loss compares with.

        Prompts are (episodes, longest prompt), padded on the left; all else is (episodes, longest completion).
        """
        prompts = [episode.row.prompt_ids for episode in episodes]
        completions = [episode.completion for episode in episodes]
        counts = [int(each.has_ended or not self.args.mask_truncated_completions) for each in completions]
        batch = {
            "prompt_ids": self._padded(prompts, "left"),
            "prompt_mask": self._padded([[1] * len(prompt) for prompt in prompts], "left"),
            "completion_ids": self._padded([each.tokens for each in completions]),
            "completion_mask": self._padded(
                [[count] * len(each.tokens) for count, each in zip(counts, completions, strict=True)]
            ),
        }
        if self.args.use_vllm:
            batch["sampling_per_token_logps"] = self._padded([each.log_probs or [] for each in completions])
        if self.args.num_iterations > 1:  # Otherwise the model that sampled is the one that the loss runs.
            batch["old_per_token_logps"] = self._log_probs(self.model, batch, micro_batch_size)
        if self.args.beta:
            with nullcontext() if self.ref_model else self.model.disable_adapter():
                batch["ref_per_token_logps"] = self._log_probs(self.ref_model or self.model, batch, micro_batch_size)
        return batch

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        """Lets trl sample, for `use_vllm` and `generation_kwargs`. It has its own seeds and settings."""
        prompts = [request.prompt for request in requests]
        tokens, log_probs, _ = self._generate_single_turn(prompts, None, {}, self.args.num_generations)
        return [
            Completion(own, own[-1] in self.eos_token_ids, log_probs[place] if log_probs else None)
            for place, own in enumerate(tokens)
        ]

    def _padded(self, rows: Sequence[Sequence[float]], side: str = "right") -> Tensor:
        return pad_sequence([torch.tensor(row) for row in rows], True, 0, side).to(self.args.device)

    @torch.no_grad()
    def _log_probs(self, model: Any, batch: Batch, micro_batch_size: int) -> Tensor:
        tokens = torch.cat([batch["prompt_ids"], batch["completion_ids"]], 1)
        mask = torch.cat([batch["prompt_mask"], batch["completion_mask"]], 1)
        width = batch["completion_ids"].shape[1]
        log_probs: Tensor = self._get_per_token_logps_and_entropies(model, tokens, mask, width, micro_batch_size)[0]
        return log_probs
