"""`predict`'s output: the user's rows as they were, each with its answer."""
