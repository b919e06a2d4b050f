"""Checks, saves and resumes the trainings of a script, from inside its own process."""
