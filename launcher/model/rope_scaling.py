"""`model.rope_scaling`: stretches a model's rotary positions, so that it can learn longer examples."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ftlaunch.common.serialization import read_json
from ftlaunch.config.schema import ModelConfig
from ftlaunch.findings import Refusal, refuse
from ftlaunch.model.source import ROPE_FILE, ModelFiles

EXAMPLE = "model.rope_scaling.rope_type=yarn model.rope_scaling.factor=4"
ORIGINAL = "original_max_position_embeddings"
REQUIRED = {"linear": set(), "yarn": set(), "llama3": {"low_freq_factor", "high_freq_factor"}}
"""The numbers that each kind needs besides `factor`. Other kinds change with the longest example in a pass."""
OPTIONAL = {"yarn": {"attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"}}
KEPT = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
"""What a model's own parameters say of the rotation itself, and not of an earlier scaling."""


def scale_rope(model_config: Any, scaling: dict[str, Any]) -> None:
    """Gives a config this scaling in place of its own, and the positions that follow. A second call does nothing."""
    if not scaling:
        return
    wanted = _checked(scaling)
    text = model_config.get_text_config()
    parameters = _rope_parameters(model_config)
    if "rope_theta" not in parameters:
        message = f"model.rope_scaling is set, and this {model_config.model_type} model has no rotary positions"
        raise refuse("config", message, "leave it out")
    if wanted.items() <= parameters.items():
        return
    positions = text.max_position_embeddings
    if parameters.get("rope_type") == "linear":
        positions = round(positions / parameters["factor"])
    original = wanted.pop(ORIGINAL, None) or parameters.get(ORIGINAL) or positions
    if wanted["rope_type"] != "linear":
        wanted[ORIGINAL] = original
    scaled = round(original * wanted["factor"])
    if scaled < text.max_position_embeddings and parameters.get("rope_type", "default") != "default":
        message = (
            f"model.rope_scaling replaces this model's own {parameters['rope_type']} scaling, and would leave "
            f"{scaled:,} of its {text.max_position_embeddings:,} positions"
        )
        raise refuse("config", message, f"leave it out, or give a factor of the original {original:,} positions")
    kept = {name: parameters[name] for name in KEPT if name in parameters}
    parameters.clear()
    parameters.update(kept | wanted)
    text.max_position_embeddings = scaled
    try:
        text.validate_rope()  # Saving does that too, which is too late.
    except Exception as problem:  # Each config raises what it likes.
        message = f"a {model_config.model_type} model cannot take this model.rope_scaling: {problem}"
        raise refuse("config", message, "leave it out, and choose a model with more positions") from None


def _rope_parameters(model_config: Any) -> dict[str, Any]:
    """Returns the config's own dictionary. Where layers differ, that of full attention: a window never sees far."""
    parameters: dict[str, Any] = getattr(model_config.get_text_config(), "rope_parameters", None) or {}
    return parameters.get("full_attention") or parameters


def has_plain_rope(model_config: Any) -> bool:
    """Says whether a model has rotary positions that are not scaled yet."""
    return _rope_parameters(model_config).get("rope_type") == "default"


def _checked(scaling: dict[str, Any]) -> dict[str, Any]:
    """Returns the scaling in the words of today's transformers, or refuses it."""
    numbers = dict(scaling)
    older_name = numbers.pop("type", None)
    kind = numbers.pop("rope_type", older_name)
    if not isinstance(kind, str) or kind not in REQUIRED:
        raise _refusal(f"takes the rope_type {', '.join(REQUIRED)}, not {kind!r}")
    required = {"factor", *REQUIRED[kind]}
    if missing := required - numbers.keys():
        raise _refusal(f"of the type {kind} needs {', '.join(sorted(missing))}")
    allowed = required | OPTIONAL.get(kind, set()) | {"rope_theta"} | ({ORIGINAL} if kind != "linear" else set())
    if unknown := numbers.keys() - allowed:
        raise _refusal(f"of the type {kind} has no {', '.join(sorted(unknown))}")
    if others := [name for name, value in numbers.items() if not isinstance(value, int | float) or value < 0]:
        raise _refusal(f"takes a number that is not negative for {others[0]}")
    if numbers["factor"] < 1:
        raise _refusal("needs a factor of at least 1")
    return numbers | {"rope_type": kind, "factor": float(numbers["factor"])}


def _refusal(problem: str) -> Refusal:
    return refuse("config", f"model.rope_scaling {problem}", f"write it as in {EXAMPLE}")


def as_trained(model: ModelConfig, files: ModelFiles) -> ModelConfig:
    """Returns these settings with the scaling that the model's adapter has learned with, unless they name one."""
    return replace(model, rope_scaling=model.rope_scaling or _scaling_of(files.adapter))


def require_scaling_of(adapter: str, scaling: dict[str, Any]) -> None:
    """Refuses to build on an adapter without any scaling, if it has learned with one."""
    if (own := _scaling_of(adapter)) and not scaling:
        words = " ".join(f"model.rope_scaling.{name}={value}" for name, value in own.items())
        raise refuse("config", f"{adapter} was trained with scaled rotary positions", f"add {words}")


def _scaling_of(adapter: str | None) -> dict[str, Any]:
    if adapter and (file := Path(adapter) / ROPE_FILE).exists():
        return dict(read_json(file))
    return {}
