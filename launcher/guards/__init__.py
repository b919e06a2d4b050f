"""The hooks that watch training for faults that raise no error. `registry.py` lists them."""
