"""Acts on each weight as soon as transformers has loaded it, so that a model is never whole in memory.

It patches the loader: `tests/model/test_large_models.py` fails when an upgrade moves that.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from transformers import core_model_loading, modeling_utils

from ftlaunch.common.patching import do_nothing, environment_variable, replaced

WeightAction = Callable[[Any, str], None]
"""Takes the model and a weight's name."""


@contextmanager
def after_each_weight(actions: Sequence[WeightAction]) -> Iterator[None]:
    if not actions:
        yield
        return
    set_weight = core_model_loading.set_param_for_module

    def set_and_act(model: Any, name: str, *others: Any) -> None:
        set_weight(model, name, *others)
        for action in actions:
            action(model, name)

    with (
        replaced(core_model_loading, "set_param_for_module", set_and_act),
        replaced(modeling_utils, "caching_allocator_warmup", do_nothing),  # It reserves room for the whole model.
        environment_variable("HF_DEACTIVATE_ASYNC_LOAD", "1"),  # Its threads would read far ahead.
    ):
        yield


def mark_loaded(module: Any) -> None:
    """Otherwise transformers gives random values to a weight that was replaced."""
    module._is_hf_initialized = True
    for weight in module.parameters(recurse=False):
        weight._is_hf_initialized = True
