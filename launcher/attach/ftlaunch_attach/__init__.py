"""The callback for transformers' `Trainer`."""
