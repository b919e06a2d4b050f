"""Child processes, and their signs of life."""
