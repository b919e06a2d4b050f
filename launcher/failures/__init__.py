"""Names the cause of a failure, from a log, an exception or an exit status."""
