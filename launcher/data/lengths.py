"""The length limit that follows from the settings and the model."""

from ftlaunch.config.schema import Config
from ftlaunch.findings import Finding, refuse, warning
from ftlaunch.model.shape import ModelShape

DEFAULT_MAX_LENGTH = 2048


def length_limit(config: Config, shape: ModelShape) -> tuple[int, str, list[Finding]]:
    """Tokens per sequence (for GRPO, per prompt), and what to do about rows that are longer."""
    wanted = config.data.max_length or DEFAULT_MAX_LENGTH
    if shape.max_positions is None:
        return wanted, "raise data.max_length", []
    room, reason = shape.max_positions, f"the model has {shape.max_positions:,} positions"
    longer = "shorten them, or choose a model with more positions"
    if config.task_spec.generates and not shape.encoder_decoder:
        completion = config.grpo.max_completion_length
        room -= completion
        reason += f" and grpo.max_completion_length takes {completion:,}"
        longer = "shorten them, or lower grpo.max_completion_length"
        if room < 2:
            fix = f"set grpo.max_completion_length={shape.max_positions // 2} or less"
            raise refuse("index_out_of_range", f"no room is left for a prompt: {reason}", fix)
    if wanted < room:
        return wanted, f"raise data.max_length, up to {room}", []
    findings = []
    if config.data.max_length and wanted > room:
        findings.append(warning("data_max_length", f"data.max_length={wanted} is lowered to {room:,}: {reason}"))
    return room, longer, findings
