"""`checkpoint.mirror`: a copy of the run elsewhere. All that touches the store runs in children, which may hang."""
