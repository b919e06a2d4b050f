"""From a config to a supervised run: checks, plan and run folder."""
