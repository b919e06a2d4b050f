"""Python runs this at its start. It replaces the CUDA kernels of torch and bitsandbytes once they are imported."""

import os
import sys
from importlib.machinery import PathFinder


class AfterImport:
    def find_spec(self, name, path, target=None):
        if name not in ("torch", "bitsandbytes") or not (spec := PathFinder.find_spec(name, path)):
            return None
        execute = spec.loader.exec_module

        def execute_and_replace(module):
            execute(module)
            import simulated_kernels

            getattr(simulated_kernels, f"take_over_{name}")()

        spec.loader.exec_module = execute_and_replace
        return spec


sys.meta_path.insert(0, AfterImport())
if os.getenv("SIMULATOR_WITHOUT_TRITON"):  # For programs that would use it on a GPU: its kernels cannot run here.
    sys.modules["triton"] = None
