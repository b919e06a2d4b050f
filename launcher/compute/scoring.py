"""The log-probabilities of label tokens: the one forward pass that every recipe trains on.

It answers `model(input_ids=, attention_mask=, labels=, fused_lm_head=True)`, which is how trl's trainers ask. The
model's own forward pass runs; a hook before the output head passes on only the positions that have a label.
"""

import functools
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.utils import ModelOutput

from ftlaunch.compute.fused_head import head_log_probs
from ftlaunch.compute.last_layer import only_at
from ftlaunch.compute.packing import ATTENTION, Tokens, pack, without_masks
from ftlaunch.data.store import IGNORE_INDEX
from ftlaunch.model.generation import decoder_inputs


@dataclass
class Scores(ModelOutput):  # type: ignore[misc]
    """Each is (examples, positions), with 0 where there is no label. Only trl's metrics read those that stay 0."""

    log_probs: Any = None
    entropy: Any = None
    mean_log_probs: Any = None
    log_sum_sq_probs: Any = None
    mean_logits: Any = None
    is_top1: Any = None


def padded_batch(sequences: Sequence[Sequence[int]], labels: Sequence[Sequence[int]], device: Any) -> dict[str, Tensor]:
    """Pads examples on the right. The mask goes by position, so the padding's token does not matter."""

    def padded(rows: Sequence[Sequence[int]], filler: int) -> Tensor:
        return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=filler).to(device)

    mask = padded([[1] * len(sequence) for sequence in sequences], 0)
    return {"input_ids": padded(sequences, 0), "attention_mask": mask, "labels": padded(labels, IGNORE_INDEX)}


@dataclass
class Scorer:
    model: Any
    """The transformers model, inside any peft wrapper."""
    packed: bool = False
    fused_head: bool = False
    temperature: float = 1.0
    extras: set[str] = field(default_factory=set)
    """`mean_log_probs` and `log_sum_sq_probs`, if wanted. They need all logits, so the head is not fused."""

    def __post_init__(self) -> None:
        self._forward = self.model.forward
        self.install()

    def install(self) -> None:
        """Puts `score` behind the model's `forward`, also in place of the head that trl's trainers install."""

        @functools.wraps(self._forward)
        def forward(*arguments: Any, fused_lm_head: bool = False, **inputs: Any) -> Any:
            if not fused_lm_head:
                return self._forward(*arguments, **inputs)
            return self.score(inputs["input_ids"], inputs["attention_mask"], inputs["labels"])

        self.model.forward = forward

    def score(self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> Scores:
        if self.model.config.is_encoder_decoder:
            decoder_ids = decoder_inputs(self.model, labels)
            inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "decoder_input_ids": decoder_ids}
            wanted = labels != IGNORE_INDEX
            places = wanted.flatten().nonzero().squeeze(1)
        else:
            labels = labels[:, 1:]
            wanted = labels != IGNORE_INDEX
            inputs, places = self._causal_inputs(input_ids, attention_mask, wanted)

        values = self._at_places(inputs, places, labels[wanted])
        zeros = torch.zeros(wanted.shape, device=wanted.device)
        spread = {name: zeros.masked_scatter(wanted, value.to(wanted.device)) for name, value in values.items()}
        unasked = dict.fromkeys(("entropy", "mean_log_probs", "log_sum_sq_probs", "mean_logits"), zeros)
        return Scores(**(unasked | spread), is_top1=zeros.bool())

    def _causal_inputs(self, input_ids: Tensor, mask: Tensor, wanted: Tensor) -> tuple[dict[str, Any], Tensor]:
        sequences: list[Tokens] = []
        columns = []
        for ids, is_real, is_wanted in zip(*(each.cpu().numpy() for each in (input_ids, mask, wanted)), strict=True):
            real = np.flatnonzero(is_real)
            columns.append(np.searchsorted(real, np.flatnonzero(is_wanted)))
            # What follows the last prediction changes nothing.
            sequences.append(ids[real][: columns[-1].max(initial=0) + 1])
        device = input_ids.device
        if self.packed:
            packing = pack(sequences, device)
            places = np.concatenate([row[own] for row, own in zip(packing.places, columns, strict=True)])
            # With a mask of ones, transformers does not search the positions for the ends of examples.
            ones = torch.ones_like(packing.tokens)
            inputs = {"input_ids": packing.tokens, "position_ids": packing.positions, "attention_mask": ones}
            return inputs | {"packing": packing}, torch.from_numpy(places).to(device)
        rows = pad_sequence([torch.from_numpy(each) for each in sequences], batch_first=True).to(device)
        places = np.concatenate([row * rows.shape[1] + own for row, own in enumerate(columns)])
        # No token of a causal model sees the padding after it. Some models misread a mask that ends in zeros.
        return {"input_ids": rows, "attention_mask": torch.ones_like(rows)}, torch.from_numpy(places).to(device)

    def _at_places(self, inputs: dict[str, Any], places: Tensor, targets: Tensor) -> dict[str, Tensor]:
        head, selected = self.model.get_output_embeddings(), []
        fused = self.fused_head and not self.extras

        def select(_head: Any, arguments: tuple[Tensor, ...]) -> Tensor:
            if arguments[0].shape[:-1] != inputs.get("decoder_input_ids", inputs["input_ids"]).shape:
                return arguments[0]  # The head gets more than one state for each token.
            selected.append(arguments[0].flatten(0, 1).index_select(0, places.to(arguments[0].device)))
            return selected[0][None, :0].detach() if fused else selected[0][None]

        trimming = only_at(self.model, places, inputs["input_ids"].shape[1]) if self.packed and fused else nullcontext()
        with head.register_forward_pre_hook(select), trimming, without_masks() if self.packed else nullcontext():
            logits = self._forward(**inputs, use_cache=False).logits
        if fused:
            return {"log_probs": head_log_probs(selected[0], head, targets, self.temperature)}
        # A model that applies its head's weight itself never runs the hook, and gives all logits.
        logits = logits[0] if selected else logits.flatten(0, 1)[places.to(logits.device)]
        everything = (logits if self.temperature == 1 else logits / self.temperature).log_softmax(-1, torch.float32)
        values = {"log_probs": everything.gather(1, targets.to(logits.device)[:, None]).squeeze(1)}
        if "mean_log_probs" in self.extras:
            values["mean_log_probs"] = everything.mean(-1)
        if "log_sum_sq_probs" in self.extras:
            values["log_sum_sq_probs"] = (2 * everything).logsumexp(-1)
        return values

    @torch.no_grad()
    def try_fused_head(self, device: torch.device) -> bool:
        """Fuses the head if it is frozen and the model's logits are exactly its output."""
        head, outputs = self.model.get_output_embeddings(), []
        if type(head) is not torch.nn.Linear or head.weight.requires_grad:
            return False
        ids = torch.tensor([[5, 6]], device=device)
        decoder = {"decoder_input_ids": ids} if self.model.config.is_encoder_decoder else {}
        with head.register_forward_hook(lambda _head, _inputs, output: outputs.append(output.clone())):
            logits = self._forward(input_ids=ids, use_cache=False, **decoder).logits
        self.fused_head = len(outputs) == 1 and torch.equal(outputs[0].float(), logits.float())
        return self.fused_head

    @torch.no_grad()
    def try_packing(self, device: torch.device) -> bool:
        """Packs if this model, packed, gives what it gives padded, and an example ignores its neighbour."""

        def last_example(neighbour: list[int]) -> Tensor:
            rows = [neighbour, [5, 6, 30, 31, 32, 33, 34]]
            scores = self.model(**padded_batch(rows, rows, device), fused_lm_head=True)
            return torch.as_tensor(scores.log_probs[1])

        plain = last_example([5, 6, 7, 8, 9, 10])
        self.model.set_attn_implementation(ATTENTION)
        self.packed = True
        try:
            packed, beside_another = last_example([5, 6, 7, 8, 9, 10]), last_example([5, 6, 20, 21, 22, 23])
            is_exact = self.model.dtype == torch.float32 and not getattr(self.model, "is_quantized", False)
            apart = (packed - beside_another).abs().max() <= (1e-4 if is_exact else 0.05)
            # In 16 bits, rounding alone can move one token by several nats. A fault moves all after the shared two.
            gaps = (packed - plain).abs()
            self.packed = bool(apart and (gaps.max() <= 1e-3 if is_exact else gaps[2:].quantile(0.5) <= 0.5))
        except (TypeError, ValueError, IndexError):
            self.packed = False
        if not self.packed:
            self.model.set_attn_implementation("sdpa")
        return self.packed
