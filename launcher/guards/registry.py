"""Every guard, in the order in which they are called. To add one, derive from `StepHook` and name it here."""

from pkgutil import resolve_name

from ftlaunch.training.hooks import StepHook

GUARDS = [
    "ftlaunch.guards.drills:Drills",  # It comes first, so that the others see the faults that it injects.
    "ftlaunch.guards.checksums:WeightCheck",
    "ftlaunch.guards.replays:Replays",
    "ftlaunch.guards.stragglers:StragglerWatch",
    "ftlaunch.guards.memory:MemoryWatch",
    "ftlaunch.guards.losses:LossWatch",
    "ftlaunch.guards.rewards:RewardWatch",
    "ftlaunch.guards.sampling:SamplingWatch",
]


def guard_types() -> list[type[StepHook]]:
    return [resolve_name(name) for name in GUARDS]
