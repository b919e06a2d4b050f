"""What each `task` means to the code that runs before a recipe is imported: data, checks and planner."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

ExampleKind = Literal["responses", "pairs", "verdicts", "prompts"]


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What the steps of a run do with their rows. The defaults are those of a task that learns from labels."""

    default_batch_size: int = 8
    group_size: int = 1
    """The examples that one row becomes: GRPO's completions of one prompt."""
    generated_tokens: int = 0
    """The most tokens that a step adds to each example."""
    parts_per_batch: int = 1
    """The steps' worth of examples that are sampled at once. Each step learns from one such part."""
    steps_per_batch: int = 1
    """The optimizer steps that are taken on all parts of one batch."""
    has_only_full_batches: bool = False
    """An epoch's last batch runs on into the next epoch, and every rank gets an equal share of each."""
    rewards: Sequence[str] = ()
    has_episodes: bool = False
    """Its samples are scored by rewards, and stored before they are learned from."""
    needs_entropy: bool = False
    """The loss needs the entropy at each token, and so all logits."""


def needs_entropy(trainer_args: Mapping[str, Any]) -> bool:
    """Says whether GRPO's loss has an entropy bonus, or learns only the tokens of highest entropy."""
    has_bonus = trainer_args.get("entropy_coef") or trainer_args.get("use_adaptive_entropy")
    return bool(has_bonus) or trainer_args.get("top_entropy_quantile", 1) != 1


@dataclass(frozen=True, kw_only=True)
class TaskSpec:
    examples: ExampleKind
    """What a row becomes: a sequence with labels, a chosen and a rejected one, a good or a bad one, or a prompt."""
    example_file: str
    """In `configs/example`, for a launch that names no data."""
    figure_names: Mapping[str, str] = field(default_factory=dict)
    """What the recipe's held-out figures are called, where `eval` has another name or meaning for them."""
    decoder_only: bool = False
    takes_images: bool = False
    learns_prompts: bool = False
    """The loss needs logits for the prompt's tokens too, whatever the labels say."""
    gives_scores: bool = False
    """The model gets a head that scores a sequence, in place of the one that predicts tokens."""
    has_labels: bool = True
    """Its examples say which tokens to learn, so a loss can be computed on them as they are."""
    imports_bitsandbytes: bool = False
    """Importing its recipe imports bitsandbytes, which takes memory, and starts CUDA where there is a driver."""
    needs_reference: Callable[[Mapping[str, Any]], bool] = lambda _trainer_args: False
    """Whether the loss also runs the starting weights."""

    @property
    def generates(self) -> bool:
        return self.examples == "prompts"

    @property
    def sequences_per_example(self) -> int:
        return 2 if self.examples == "pairs" else 1


PAIRS = "ticket_pairs.jsonl"
TASKS = {
    "sft": TaskSpec(examples="responses", example_file="tickets.jsonl", takes_images=True),
    "dpo": TaskSpec(
        examples="pairs",
        example_file=PAIRS,
        figure_names={"loss": "DPO loss", "accuracy": "reward_accuracy"},
        decoder_only=True,
        takes_images=True,
        needs_reference=lambda _: True,
    ),
    "kto": TaskSpec(
        examples="verdicts",
        example_file=PAIRS,
        figure_names={"loss": "KTO loss", "accuracy": "reward_accuracy"},
        decoder_only=True,
        needs_reference=lambda _: True,
    ),
    "orpo": TaskSpec(
        examples="pairs",
        example_file=PAIRS,
        figure_names={"loss": "ORPO loss", "accuracy": "preference_accuracy"},
        decoder_only=True,
        learns_prompts=True,
    ),
    "reward": TaskSpec(
        examples="pairs",
        example_file=PAIRS,
        figure_names={"accuracy": "preference_accuracy"},
        decoder_only=True,
        gives_scores=True,
    ),
    "grpo": TaskSpec(
        examples="prompts",
        example_file="sums.jsonl",
        decoder_only=True,
        has_labels=False,
        imports_bitsandbytes=True,
        needs_reference=lambda trainer_args: bool(trainer_args.get("beta")),
    ),
    "distill": TaskSpec(
        examples="responses", example_file="tickets.jsonl", figure_names={"loss": "divergence"}, decoder_only=True
    ),
}
ON_POLICY_DISTILLATION = replace(TASKS["distill"], examples="prompts", has_labels=False)


def figure_names(task: str, trainer: str) -> Mapping[str, str]:
    """Returns what a run's held-out figures are called. Another recipe for the same examples keeps its own names."""
    is_the_tasks_own = task in TASKS and trainer.startswith(f"ftlaunch.recipes.{task}:")
    return TASKS[task].figure_names if is_the_tasks_own else {}
