"""A step on real shapes without memory, and what a GPU would take for it. See `scripts/model_step.py`."""
