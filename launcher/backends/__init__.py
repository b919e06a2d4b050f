"""The schedulers that `ftlaunch submit` hands a run to."""
