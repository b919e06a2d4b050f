"""The step, the loop and the checkpoints, and the base classes of recipes and guards."""
