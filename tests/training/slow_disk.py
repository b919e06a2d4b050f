"""A recipe on a disk that takes no checkpoint until the weights have moved on, or the run waits for it."""

import time

from ftlaunch.recipes.sft import SftRecipe
from ftlaunch.training import saving

write_file, wait = saving.write_file, saving.wait


class SlowDiskRecipe(SftRecipe):
    is_awaited = False

    def local_batch(self, step, rows):
        saving.PIECE_BYTES = 0  # Even a tiny checkpoint is then worth a copy.
        saving.write_file, saving.wait = self.write_late, self.note_waiting
        return super().local_batch(step, rows)

    def write_late(self, path, *arguments):
        step = int(path.parent.name.rpartition("-")[2])
        while self.state.global_step <= step + 1 and not self.is_awaited:
            time.sleep(0.001)
        return write_file(path, *arguments)

    def note_waiting(self, *arguments, **options):
        self.is_awaited = True
        outcome = wait(*arguments, **options)
        self.is_awaited = False
        return outcome
