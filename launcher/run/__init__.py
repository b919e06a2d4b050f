"""The run folder: its records, history and checkpoints."""
