"""Creates an environment with ftlaunch and its development tools. A torch that is already there stays.

Without a GPU, no CUDA library is fetched unless --torch asks for it.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).parent.parent
TESTED_TORCH = "2.13.0"
CPU_INDEX = "https://download.pytorch.org/whl/cpu"


def has_gpu() -> bool:
    return bool(shutil.which("nvidia-smi"))


class Environment:
    def __init__(self, folder: Path) -> None:
        self.python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
        if not self.python.exists():
            venv.create(folder, with_pip=True)

    def pip(self, *arguments: str, check: bool = True) -> bool:
        command = [str(self.python), "-m", "pip", "install", "--quiet", *arguments]
        return subprocess.run(command, check=check, capture_output=not check).returncode == 0

    def torch_version(self) -> str:
        """Empty where there is none."""
        script = "import importlib.metadata as m; print(m.version('torch'))"
        return subprocess.run([self.python, "-c", script], capture_output=True, text=True).stdout.strip()

    def install_torch(self) -> None:
        """Only where PyPI's would be the wrong one: it has CUDA on Linux, and lacks it on Windows."""
        if self.torch_version():
            return
        if sys.platform == "linux" and not has_gpu():
            cpu_build = f"torch=={TESTED_TORCH}+cpu"
            if not self.pip("--no-deps", cpu_build, check=False):  # pip's own configuration may already offer it
                self.pip("--no-deps", cpu_build, "--index-url", CPU_INDEX)
        elif sys.platform == "win32" and has_gpu():
            self.pip(f"torch=={TESTED_TORCH}", "--index-url", "https://download.pytorch.org/whl/cu130")


def main(options: argparse.Namespace) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("ftlaunch needs Python 3.11 or newer: try `make PYTHON=python3.11 ...`")
    print("Installing ftlaunch and its libraries ...", flush=True)
    environment = Environment(options.folder)
    if not options.torch:
        environment.install_torch()
    torch = options.torch or environment.torch_version() or TESTED_TORCH
    with tempfile.TemporaryDirectory() as scratch:
        pins = Path(scratch) / "constraints.txt"
        pins.write_text(re.sub(r"(?m)^torch==.*", f"torch=={torch}", (ROOT / options.constraints).read_text()))
        environment.pip("--constraint", str(pins), "--editable", f"{ROOT}[{options.extra}]", *options.also)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--constraints", default="constraints.txt")
    parser.add_argument("--torch", help="this version of PyPI's build, which on Linux has CUDA")
    parser.add_argument("--extra", default="dev")
    parser.add_argument("--also", nargs="*", default=[], help="more packages")
    main(parser.parse_args())
