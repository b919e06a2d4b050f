"""A worker process: it loads the model, trains, and writes the result. Start at `session.py`."""
