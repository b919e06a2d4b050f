"""What Python programs and notebooks use: `train` and `Run`."""
