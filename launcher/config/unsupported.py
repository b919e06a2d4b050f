"""The values in `trainer_args` that would break a promise."""

import re
from typing import Any

# Patterns of values, by the reason.
UNSUPPORTED = {
    "could not be resumed exactly after a failure": {
        "lr_scheduler_type": "reduce_lr_on_plateau|greedy",
        "optim": ".*(lomo|layerwise|schedule_free).*",
    },
    "would learn differently with each micro-batch size": {
        "loss_type": r".*\b(aot|aot_unpaired|sft)\b.*",
        "router_aux_loss_coef": ".*[1-9].*",
    },
}


def why_unsupported(name: str, value: Any) -> str | None:
    """Returns what this value of a field would do, if it is one of those."""
    for reason, patterns in UNSUPPORTED.items():
        if name in patterns and re.fullmatch(patterns[name], str(value)):
            return reason
    return None
