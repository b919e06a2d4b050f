"""The log-probabilities of label tokens: the one forward pass that every recipe trains on.

It answers `model(input_ids=, attention_mask=, labels=, fused_lm_head=True)`, which is how trl's trainers ask. The
model's own forward pass runs; a hook before the output head passes on only the positions that have a label. A reward
model answers with its score of the tokens before each label.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.utils import ModelOutput

from ftlaunch.compute.context_parallel import RowPart
from ftlaunch.compute.divergence import PerToken, in_place_of_head
from ftlaunch.compute.dropout import mask_offsets
from ftlaunch.compute.fused_head import head_log_probs, head_proves_itself
from ftlaunch.compute.last_layer import trim_last_layer
from ftlaunch.compute.packed_attention import ATTENTION
from ftlaunch.compute.packing import Packing, Tokens
from ftlaunch.compute.passes import Pass, inside, upload
from ftlaunch.compute.score_head import scores_at
from ftlaunch.compute.token_rows import base_of_head, rows_of_head
from ftlaunch.data.images.processor import TOKEN_TYPES, image_arrays
from ftlaunch.data.store import IGNORE_INDEX
from ftlaunch.model.generation import decoder_inputs
from ftlaunch.model.internals import is_plain_linear
from ftlaunch.model.score_models import gives_scores

ENTROPY_TOKENS = 20
"""The entropy at a position is that among so many of its likeliest tokens."""
MOST_NEEDED_SHARE = 0.95
"""Where more of a pass's tokens have a label, picking them for the last layer costs more than it saves."""
Rows = Sequence[Sequence[int]] | Sequence[Tokens]


@dataclass
class Scores(ModelOutput):  # type: ignore[misc]
    """Each is (examples, positions), with 0 where there is no label. Only trl's metrics read those that stay 0."""

    log_probs: Any = None
    entropy: Any = None
    mean_log_probs: Any = None
    log_sum_sq_probs: Any = None
    mean_logits: Any = None
    is_top1: Any = None


def _padded(rows: Rows, filler: int) -> Tokens:
    padded = np.full((len(rows), max(map(len, rows))), filler, dtype=np.int64)
    for number in range(len(rows)):
        padded[number, : len(rows[number])] = rows[number]
    return padded


def host_batch(sequences: Rows, labels: Rows) -> dict[str, Any]:
    """Like `padded_batch`, for `fused_lm_head=True` alone. It stays on the host, so the device is not waited for."""
    ids = _padded(sequences, 0)
    mask = _padded([[1] * len(sequence) for sequence in sequences], 0)
    batch = {"input_ids": ids, "attention_mask": mask, "labels": _padded(labels, IGNORE_INDEX)}
    return batch | image_arrays(sequences, ids)


def padded_batch(sequences: Rows, labels: Rows, device: Any) -> dict[str, Tensor]:
    """Pads examples on the right, for `model(**batch)`.

    Args:
        sequences: Each example's token ids.
        labels: For each token of those, its id if it is learned, or -100. They are not shifted.
        device: Where the tensors go.

    Returns:
        `input_ids`, `attention_mask` and `labels`, each (examples, longest), and the inputs of any images.
    """
    return {name: upload(values, torch.device(device)) for name, values in host_batch(sequences, labels).items()}


def sequence_scores(model: Any, sequences: Sequence[Sequence[int]], pad_id: int) -> Tensor:
    """A reward model's scores, taken where transformers takes them: at the last token that is not the pad token."""
    rows = [[*ids[: 1 + max(at for at, token in enumerate(ids) if token != pad_id)], 0] for ids in sequences]
    labels = [[IGNORE_INDEX] * (len(row) - 1) + [0] for row in rows]
    scores: Tensor = model(**host_batch(rows, labels), fused_lm_head=True).log_probs.sum(1)
    return scores


@dataclass
class Scorer:
    """Answers a model's calls with `fused_lm_head=True`. Its fields say which fast paths have proven themselves."""

    model: Any
    """The transformers model, inside any peft wrapper."""
    packed: bool = False
    fused_head: bool = False
    temperature: float = 1.0
    extras: set[str] = field(default_factory=set)
    """`mean_log_probs` and `log_sum_sq_probs`, if wanted. They need all logits, so the head is not fused."""
    attention: str | None = None
    """For packed rows: `blocks`, `varlen` or `side by side`. By default a CPU takes the first, and others the last."""
    trims_last_layer: bool = False
    dropout_seed: int | None = None
    """Of the step, where the adapter has `SeededDropout`."""
    per_token: PerToken | None = None
    """While it is set, its values stand in `log_probs`, and the head makes no logits."""
    tile_tokens: int = 0
    """How many tokens a fused feed-forward block takes at a time; 0 for all."""
    wide_head: bool = False
    """The fused head takes large chunks."""
    context_group: Any = None
    """The process group of the ranks that share each packed row. All of them must ask for the same scores."""

    def __post_init__(self) -> None:
        self._forward = self.model.forward
        self._is_trial = False
        self.device: torch.device = self.model.get_input_embeddings().weight.device
        """Where the model takes its input."""
        self.dtype: torch.dtype = self.model.dtype
        """Of the matrix products."""
        self.install()

    def install(self) -> None:
        """Puts `score` behind the model's `forward`, also in place of the head that trl's trainers install."""

        @functools.wraps(self._forward)
        def forward(*arguments: Any, fused_lm_head: bool = False, **inputs: Any) -> Any:
            if not fused_lm_head:
                return self._forward(*arguments, **inputs)
            given = inputs.pop("input_ids"), inputs.pop("attention_mask"), inputs.pop("labels")
            images = {name: value for name, value in inputs.items() if isinstance(value, Tensor | np.ndarray)}
            return self.score(*given, **(images if "pixel_values" in images else {}))

        self.model.forward = forward

    def score(
        self, input_ids: Tensor | Tokens, attention_mask: Tensor | Tokens, labels: Tensor | Tokens, **images: Any
    ) -> Scores:
        """`images` are the processor's inputs, for rows that are padded on the right."""
        given = input_ids, attention_mask, labels
        ids, mask, targets = (each.cpu().numpy() if isinstance(each, Tensor) else each for each in given)
        if self.model.config.is_encoder_decoder:
            wanted = targets != IGNORE_INDEX
            inputs = {"input_ids": self._upload(ids), "attention_mask": self._upload(mask)}
            inputs["decoder_input_ids"] = decoder_inputs(self.model, self._upload(targets))
            places = np.flatnonzero(wanted)
            now = Pass()
        else:
            targets = targets[:, 1:]
            wanted = targets != IGNORE_INDEX
            # Models place an image's tokens, and let them see each other, row by row.
            inputs, places, now = self._causal_inputs(ids, mask, wanted, self.packed and not images)
            for name, values in images.items():
                values = values[:, : inputs["input_ids"].shape[1]] if name in TOKEN_TYPES else values
                inputs[name] = values if isinstance(values, Tensor) else self._upload(values)

        labelled = np.flatnonzero(wanted)
        tokens = targets[wanted]
        if now.part:
            is_own = now.part.holds(places)
            labelled = labelled[is_own]
            tokens = np.append(tokens[is_own], 0)  # The filler's score is dropped below.
            places = now.part.own_places(places)
        with inside(now):
            values = self._at_places(inputs, self._upload(places), self._upload(tokens))
        zeros = torch.zeros(wanted.shape, device=self.device)
        indices = self._upload(labelled)
        spread = {
            name: zeros.flatten().index_copy(0, indices, value[: len(indices)].to(zeros)).view_as(zeros)
            for name, value in values.items()
        }
        if now.part:
            spread = {name: now.part.join(value) for name, value in spread.items()}
        unasked = dict.fromkeys(("entropy", "mean_log_probs", "log_sum_sq_probs", "mean_logits"), zeros)
        return Scores(**(unasked | spread), is_top1=zeros.bool())

    def _upload(self, values: Tokens) -> Tensor:
        return upload(values, self.device)

    def _causal_inputs(
        self, input_ids: Tokens, mask: Tokens, wanted: Any, packed: bool
    ) -> tuple[dict[str, Any], Tokens, Pass]:
        """Returns the model's inputs, and the places in the rows that predict a label. See `Pass.part`."""
        sequences: list[Tokens] = []
        columns = []
        for ids, is_real, is_wanted in zip(input_ids, mask, wanted, strict=True):
            real = np.flatnonzero(is_real)
            columns.append(np.searchsorted(real, np.flatnonzero(is_wanted)))
            # What follows the last prediction changes nothing.
            sequences.append(ids[real][: columns[-1].max(initial=0) + 1])
        inputs: dict[str, Any] = {}
        part = None
        if packed:
            attention = self.attention or ("blocks" if self.device.type == "cpu" else "side by side")
            packing = inputs["packing"] = Packing(sequences, self.device, attention)
            tokens = packing.tokens
            positions = packing.positions
            if self.context_group:
                part = RowPart(self.context_group, len(tokens))
                tokens = part.cut(tokens, filler=tokens[0])
                positions = part.cut(positions, filler=positions.max())
            rows = tokens[None]
            inputs["position_ids"] = self._upload(positions[None])
            places = np.concatenate([row[own] for row, own in zip(packing.places, columns, strict=True)])
        else:
            rows = _padded(sequences, 0)
            places = np.concatenate([row * rows.shape[1] + own for row, own in enumerate(columns)])
        # No token of a causal model sees the padding after it, and some models misread a mask that ends in zeros.
        # With a mask of ones, transformers also does not search the positions for the ends of examples.
        inputs["input_ids"] = self._upload(rows)
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])

        own_places = part.own_places(places) if part else places
        needed = np.unique(own_places) if self.trims_last_layer and packed and len(own_places) else None
        if needed is not None and len(needed) > MOST_NEEDED_SHARE * rows.size:
            needed = None
        offsets = {}
        if self.dropout_seed is not None and self.model.training:
            each = [mask_offsets(sequence, self.dropout_seed) for sequence in sequences]
            flat = packing.in_row(each) if packed else _padded(each, 0).flatten()
            flat = part.cut(flat, filler=0) if part else flat
            offsets = {len(some): self._upload(some) for some in [flat] + ([] if needed is None else [flat[needed]])}
        on_device = None if needed is None else self._upload(needed)
        return inputs, places, Pass(packed, rows.size, on_device, offsets, self.tile_tokens, part)

    def _at_places(self, inputs: dict[str, Any], places: Tensor, targets: Tensor) -> dict[str, Tensor]:
        if gives_scores(self.model):
            forward = functools.partial(self._forward, **inputs, use_cache=False)
            return {"log_probs": scores_at(self.model, forward, places, self._is_trial)}
        if self.per_token:
            forward = functools.partial(self._forward, **inputs, use_cache=False)
            return {"log_probs": in_place_of_head(self.model, forward, places, self.per_token)}
        head = self.model.get_output_embeddings()
        selected = []
        fused = self.fused_head and not self.extras

        def select(_head: Any, arguments: tuple[Tensor, ...]) -> Tensor:
            if arguments[0].shape[:-1] != inputs.get("decoder_input_ids", inputs["input_ids"]).shape:
                return arguments[0]  # The head gets more than one state for each token.
            selected.append(arguments[0].flatten(0, 1).index_select(0, places.to(arguments[0].device)))
            return selected[0][None, :0].detach() if fused else selected[0][None]

        def fuse(_head: Any, _arguments: Any, _no_logits: Tensor) -> Tensor | None:
            """As the head's output, the result passes FSDP's hooks, which gather the weight and reduce its gradient."""
            if not fused:
                return None
            base = base_of_head(head)
            given = selected.pop(), base.weight, base.bias, targets, self.temperature
            return head_log_probs(*given, rows_of_head(head), self.wide_head)[None, :, None]

        with head.register_forward_pre_hook(select), head.register_forward_hook(fuse, prepend=True):
            logits = self._forward(**inputs, use_cache=False).logits
        if fused:
            return {"log_probs": logits[0, :, 0]}
        # A model that applies its head's weight itself never runs the hook, and gives all logits.
        logits = logits[0] if selected else logits.flatten(0, 1)[places.to(logits.device)]
        everything = (logits if self.temperature == 1 else logits / self.temperature).log_softmax(-1, torch.float32)
        values = {"log_probs": everything.gather(1, targets.to(logits.device)[:, None]).squeeze(1)}
        if "mean_log_probs" in self.extras:
            values["mean_log_probs"] = everything.mean(-1)
        if "entropy" in self.extras:
            likeliest = everything.detach().topk(min(ENTROPY_TOKENS, everything.shape[-1])).values.softmax(-1)
            values["entropy"] = torch.special.entr(likeliest).sum(-1)
        if "whole_entropy" in self.extras:
            values["entropy"] = -(everything.exp() * everything).sum(-1)
        if "log_sum_sq_probs" in self.extras:
            values["log_sum_sq_probs"] = (2 * everything).logsumexp(-1)
        return values

    @torch.no_grad()
    def try_fused_head(self, device: torch.device | None = None) -> bool:
        """Fuses the head if the model's logits are exactly its output, and the fused one proves itself."""
        head = self.model.get_output_embeddings()
        calls = []
        if not is_plain_linear(base_of_head(head)):
            return False

        def record(_head: Any, _inputs: Any, output: Tensor) -> Tensor:
            is_proven = head_proves_itself(base_of_head(head), rows_of_head(head) is not None)
            calls.append((output.float() + 1e-3, is_proven))  # A cast to 16 bits would show.
            return calls[-1][0].clone()

        self.device = device or self.device
        ids = torch.tensor([[5, 6]], device=self.device)
        decoder = {"decoder_input_ids": ids} if self.model.config.is_encoder_decoder else {}
        with head.register_forward_hook(record, prepend=True):
            logits = self.model(input_ids=ids, use_cache=False, **decoder).logits
        is_own_output = len(calls) == 1 and calls[0][1] and torch.equal(calls[0][0], logits.float())
        return is_own_output and self._changes_nothing("fused_head")

    @torch.no_grad()
    def try_packing(self, device: torch.device | None = None) -> bool:
        """Packs if this model, packed, gives what it gives padded, and an example ignores its neighbour."""
        self.device = device or self.device
        plain = self._sample_beside([5, 6, 7, 8, 9, 10])
        self.model.set_attn_implementation(ATTENTION)
        self.packed = True
        try:
            packed = self._sample_beside([5, 6, 7, 8, 9, 10])
            beside_other = self._sample_beside([5, 6, 20, 21, 22, 23])
            apart = (packed - beside_other).abs().max() <= (1e-4 if self._is_exact() else 0.05)
            self.packed = bool(apart) and self._is_same(packed, plain)
        except (TypeError, ValueError, IndexError):
            self.packed = False
        if not self.packed:
            self.model.set_attn_implementation("sdpa")
        return self.packed

    @torch.no_grad()
    def try_trimming(self) -> bool | None:
        """Trims the last layer if that changes no label's score. None where there is nothing to trim."""
        if not (self.packed and self.fused_head and trim_last_layer(self.model)):
            return None
        return self._changes_nothing("trims_last_layer")

    @torch.no_grad()
    def try_sharing(self, group: Any) -> bool:
        """Shares packed rows among a group of ranks if that changes no score. All of them must call it."""
        return self._changes_nothing("context_group", on=group, off=None)

    def _changes_nothing(self, switch: str, on: Any = True, off: Any = False) -> bool:
        """Turns a field on, and leaves it so if a sample's scores stay the same."""
        before = self._sample_beside([5, 6, 7, 8], unlabelled=2)
        setattr(self, switch, on)
        try:
            is_same = self._is_same(self._sample_beside([5, 6, 7, 8], unlabelled=2), before)
        except (TypeError, ValueError, IndexError, AttributeError):
            is_same = False
        setattr(self, switch, on if is_same else off)
        return is_same

    def _sample_beside(self, neighbour: list[int], unlabelled: int = 0) -> Tensor:
        rows = [neighbour, [5, 6, 30, 31, 32, 33, 34]]
        labels = [[IGNORE_INDEX] * unlabelled + row[unlabelled:] for row in rows]
        self._is_trial = True
        try:
            return torch.as_tensor(self.model(**host_batch(rows, labels), fused_lm_head=True).log_probs[1])
        finally:
            self._is_trial = False

    def _is_exact(self) -> bool:
        return self.model.dtype == self.dtype == torch.float32 and not getattr(self.model, "is_quantized", False)

    def _is_same(self, found: Tensor, wanted: Tensor) -> bool:
        # In 16 bits, rounding alone can move one token by several nats. A fault moves all after the shared two.
        gaps = (found - wanted).abs()
        return bool(gaps.max() <= 1e-3 if self._is_exact() else gaps[2:].quantile(0.5) <= 0.5)
