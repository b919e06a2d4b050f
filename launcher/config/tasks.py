"""What each `task` means to the code that runs before a recipe is imported: data, checks and planner."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

ExampleKind = Literal["responses", "pairs", "prompts"]


@dataclass(frozen=True, kw_only=True)
class TaskSpec:
    examples: ExampleKind
    """What a row becomes: a sequence with labels, a chosen and a rejected one, or a prompt for the model to answer."""
    example_file: str
    """In `configs/example`, for a launch that names no data."""
    decoder_only: bool = False
    needs_reference: Callable[[Mapping[str, Any]], bool] = lambda _trainer_args: False
    """Whether the loss also runs the starting weights."""

    @property
    def generates(self) -> bool:
        return self.examples == "prompts"

    @property
    def sequences_per_example(self) -> int:
        return 2 if self.examples == "pairs" else 1


TASKS = {
    "sft": TaskSpec(examples="responses", example_file="tickets.jsonl"),
    "dpo": TaskSpec(
        examples="pairs", example_file="ticket_pairs.jsonl", decoder_only=True, needs_reference=lambda _: True
    ),
    "grpo": TaskSpec(
        examples="prompts",
        example_file="sums.jsonl",
        decoder_only=True,
        needs_reference=lambda trainer_args: bool(trainer_args.get("beta")),
    ),
}
