"""The length limit that follows from the settings and the model."""

import sys
from dataclasses import dataclass, field

from ftlaunch.config.schema import Config
from ftlaunch.findings import Finding, refuse, warning
from ftlaunch.model.shape import ModelShape


@dataclass(frozen=True)
class LengthLimit:
    tokens: int = sys.maxsize
    """The most that a sequence may have; for GRPO, a prompt."""
    may_cut: bool = False
    """Whether the user has asked for this limit. A row over the model's own limit is a bad row."""
    advice: str = ""
    """What to do about rows that are longer."""
    findings: list[Finding] = field(default_factory=list)


def length_limit(config: Config, shape: ModelShape) -> LengthLimit:
    """Returns `data.max_length` if the model can hold that, and otherwise what it can."""
    wanted = config.data.max_length
    if shape.max_positions is None:
        return LengthLimit(wanted, True, "raise data.max_length, or leave it out") if wanted else LengthLimit()

    room = shape.max_positions
    reason = f"the model has {shape.max_positions:,} positions"
    otherwise = "choose a model with more positions"
    if config.model.rope_scaling:
        otherwise = "raise model.rope_scaling.factor"
    elif "rotary" in shape.sites:
        otherwise += ", or stretch this one's with model.rope_scaling"
    completion = config.workload.generated_tokens
    if completion and not shape.encoder_decoder:
        room -= completion
        key = "distill.max_new_tokens" if config.distill.on_policy else "grpo.max_completion_length"
        reason += f" and {key} takes {completion:,}"
        otherwise = f"lower {key}"
        if room < 2:
            fix = f"set {key}={shape.max_positions // 2} or less"
            raise refuse("index_out_of_range", f"no room is left for a prompt: {reason}", fix)
    if wanted and wanted < room:
        return LengthLimit(wanted, True, f"raise data.max_length, up to {room}")
    if wanted == room:
        return LengthLimit(room, True, f"shorten them, or {otherwise}")
    findings = []
    if wanted:
        findings.append(warning("data_max_length", f"data.max_length={wanted} is more than {room:,} fit: {reason}"))
    return LengthLimit(room, False, f"have them cut with data.max_length={room}, {otherwise}", findings)
