"""Which of transformers' and trl's settings each recipe takes in `trainer_args`, and as what type."""

from collections.abc import Callable
from typing import Any

from ftlaunch.config.peers.job import Job, UnreadableKey, as_flag, is_off, listed
from ftlaunch.config.peers.rules import Read, Table
from ftlaunch.config.unsupported import why_unsupported

Types = dict[str, Callable[[Any], Any]]
DPO_LOSSES = (
    *("sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard"),
    *("aot", "aot_unpaired", "apo_zero", "apo_down", "discopop", "sft", "udpo"),
)
KTO_LOSSES = ("kto", "apo_zero_unpaired")
GRPO_LOSSES = ("grpo", "dr_grpo", "dapo", "bnpo", "cispo", "sapo", "luspo", "vespo")


def _typed(convert: Callable[[Any], Any], names: str) -> Types:
    return dict.fromkeys(names.split(), convert)


def _one_of(*choices: str) -> Callable[[Any], str]:
    def convert(value: Any) -> str:
        if value not in choices:
            raise ValueError(f"{value!r} is not among {', '.join(choices)}")
        return str(value)

    return convert


def _optimizer_arguments(value: Any) -> str:
    """axolotl takes a mapping too, where transformers takes only `name=value,name=value`."""
    text = ",".join(f"{name}={each}" for name, each in value.items()) if isinstance(value, dict) else value
    if not isinstance(text, str) or not all(each.count("=") == 1 for each in text.split(",")):
        raise ValueError(f"{value!r} is not of the form name=value,name=value")
    return text


def _scale_rewards(value: Any) -> str:
    return value if value in ("group", "batch", "none") else "group" if as_flag(value) else "none"


OF_EVERY_RECIPE: Types = {
    **_typed(float, "adam_beta1 adam_beta2 adam_epsilon max_grad_norm neftune_noise_alpha label_smoothing_factor"),
    "optim_args": _optimizer_arguments,
    "lr_scheduler_kwargs": dict,
}
OF_RECIPE: dict[str, Types] = {
    "sft": {},
    "dpo": {
        **_typed(float, "beta label_smoothing ld_alpha f_alpha_divergence_coef discopop_tau"),
        **_typed(as_flag, "use_weighting disable_dropout"),
        "loss_type": lambda value: list(map(_one_of(*DPO_LOSSES), listed(value))),
        "loss_weights": lambda value: list(map(float, listed(value))),
        "f_divergence_type": _one_of("reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"),
    },
    "kto": {
        **_typed(float, "beta desirable_weight undesirable_weight"),
        "loss_type": _one_of(*KTO_LOSSES),
        "disable_dropout": as_flag,
    },
    "orpo": {"beta": float, "disable_dropout": as_flag},
    "reward": {"center_rewards_coefficient": float, "disable_dropout": as_flag},
    "grpo": {
        **_typed(float, "beta temperature top_p min_p repetition_penalty epsilon epsilon_high delta"),
        **_typed(float, "sapo_temperature_neg sapo_temperature_pos off_policy_mask_threshold"),
        **_typed(float, "vespo_k_pos vespo_k_neg vespo_lambda_pos vespo_lambda_neg"),
        **_typed(float, "entropy_coef entropy_coef_min entropy_coef_max entropy_coef_delta entropy_target"),
        **_typed(float, "top_entropy_quantile ref_model_mixup_alpha"),
        **_typed(int, "top_k num_iterations ref_model_sync_steps"),
        **_typed(as_flag, "use_adaptive_entropy sync_ref_model"),
        **_typed(as_flag, "mask_truncated_completions disable_dropout use_bias_correction_kl"),
        "loss_type": _one_of(*GRPO_LOSSES),
        "importance_sampling_level": _one_of("token", "sequence"),
        "multi_objective_aggregation": _one_of("sum_then_normalize", "normalize_then_sum"),
        "scale_rewards": _scale_rewards,
        "generation_kwargs": dict,
    },
}
OF_SOME_RECIPE = list(dict.fromkeys(name for types in OF_RECIPE.values() for name in types))


def set_argument(job: Job, name: str, value: Any, key: str) -> None:
    """Sets `trainer_args.NAME` from the peer's `key`, if the job's recipe takes it."""
    convert = (OF_EVERY_RECIPE | OF_RECIPE.get(job.task, {})).get(name)
    if convert is None:
        job.note(key, f"it does nothing in {job.task}")
        return
    try:
        ours = convert(value)
    except (TypeError, ValueError) as problem:
        raise UnreadableKey(key, str(problem)) from None
    if reason := why_unsupported(name, ours):
        job.stop(key, f"{value} {reason}", "choose another value")
    elif name == "optim_args" and job.settings.get("train.optimizer", "adamw") == "adamw":
        job.note(key, "transformers passes none of these to AdamW; its own keys are adam_beta1 and the like")
    else:
        job.set(f"trainer_args.{name}", ours, key)


def argument(key: str, name: str | None = None) -> Read:
    """Returns the rule for a key that is passed on to the trainer, under this `name` or its own."""

    def read(job: Job) -> None:
        value = job.values.get(key)
        if key in job and not (isinstance(value, bool) and is_off(value) and (name or key) in OF_EVERY_RECIPE):
            set_argument(job, name or key, value, key)

    return Read(read, f"trainer_args.{name or key}")


def passed_on(*keys: str) -> Table:
    return {key: argument(key) for key in keys}
