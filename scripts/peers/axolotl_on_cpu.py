"""A plugin for axolotl, which has no key for `use_cpu`. Without it, transformers refuses bf16 on a CPU."""

from typing import Any

from axolotl.integrations.base import BasePlugin


class OnCpu(BasePlugin):  # type: ignore[misc]
    def get_training_args(self, _config: Any) -> dict[str, bool]:
        return {"use_cpu": True}
