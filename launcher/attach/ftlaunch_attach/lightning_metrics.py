"""Saves and restores the sums behind the metrics that Lightning logs for an epoch. A scheduler may act on them."""

from __future__ import annotations

import sys
from typing import Any

OPTIONS = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "add_dataloader_idx")
SUMS = ("value", "cumulated_batch_size")


def epoch_sums(results: Any) -> dict[str, dict[str, Any]]:
    """Returns each logged number's options and sums. `results` is the training loop's collection of them."""
    return {
        key: {
            "options": {name: getattr(metric.meta, name) for name in OPTIONS},
            "reduction": metric.meta.reduce_fx.__name__,
            "sync": {"_should": metric.meta.sync.should, "rank_zero_only": metric.meta.sync.rank_zero_only},
            "sums": {name: getattr(metric, name) for name in SUMS if hasattr(metric, name)},
        }
        for key, metric in results.items()
        if metric.is_tensor and metric.meta.on_epoch and not metric.has_reset
    }


def restore_epoch_sums(results: Any, saved: dict[str, dict[str, Any]], strategy: Any) -> None:
    """Puts each metric back as `self.log` would have left it."""
    library = sys.modules[type(results).__module__]
    for key, entry in saved.items():
        meta = library._Metadata(**entry["options"], reduce_fx=entry["reduction"])
        meta.sync = library._Sync(**entry["sync"], fn=strategy.reduce)
        metric = results[key] = library._ResultMetric(meta, is_tensor=True)
        vars(metric).update(entry["sums"], _update_count=1)
