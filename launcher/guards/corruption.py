"""Ends an attempt in which the hardware has computed or stored something wrongly."""

from typing import NoReturn

from ftlaunch.failures.causes import FaultyDeviceError, SilentCorruptionError
from ftlaunch.training.context import Context


def raise_corruption(context: Context, suspects: list[bool], message: str) -> NoReturn:
    """Ends the attempt on every rank. `suspects` says for each rank whether the fault may be its own.

    The supervisor holds the fault against a device only if one rank alone is suspect.
    """
    if sum(suspects) != 1:
        raise SilentCorruptionError(message)
    if not suspects[context.rank]:
        context.all_gather(None)  # It never returns: the error must come from the suspect.
    raise FaultyDeviceError(f"on {context.device_name}, {message}")
