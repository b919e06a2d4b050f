"""What `ftlaunch run` puts on a command's PYTHONPATH. It runs in the script's own interpreter, so it stands alone:
it imports no ftlaunch, and needs only Python 3.9 and what transformers 4.46 brings."""
