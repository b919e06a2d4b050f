"""A recipe that goes no further than the step that a test has written in a file."""

import os
import time
from pathlib import Path

from ftlaunch.recipes.sft import SftRecipe


class GatedRecipe(SftRecipe):
    def local_batch(self, step, rows):
        while step > int(Path(os.environ["LAST_STEP_FILE"]).read_text() or 0):
            time.sleep(0.01)
        return super().local_batch(step, rows)
