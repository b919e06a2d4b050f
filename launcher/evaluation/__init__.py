"""`eval` and `compare`: every measure of a model on a set of rows."""
