"""Creates an environment with ftlaunch and its development tools. Without a GPU, no CUDA library is fetched."""

import os
import shutil
import subprocess
import sys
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

    def install_torch(self) -> None:
        """Only where PyPI's would be the wrong one: it has CUDA on Linux, and lacks it on Windows."""
        if subprocess.run([self.python, "-c", "import torch"], capture_output=True).returncode == 0:
            return
        if sys.platform == "linux" and not has_gpu():
            cpu_build = f"torch=={TESTED_TORCH}+cpu"
            if not self.pip("--no-deps", cpu_build, check=False):  # pip's own configuration may already offer it
                self.pip("--no-deps", cpu_build, "--index-url", CPU_INDEX)
        elif sys.platform == "win32" and has_gpu():
            self.pip(f"torch=={TESTED_TORCH}", "--index-url", "https://download.pytorch.org/whl/cu130")


def main(folder: str, constraints: str = "constraints.txt") -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("ftlaunch needs Python 3.11 or newer: try `make PYTHON=python3.11 ...`")
    print("Installing ftlaunch and its libraries ...", flush=True)
    environment = Environment(Path(folder))
    environment.install_torch()
    environment.pip("--constraint", str(ROOT / constraints), "--editable", f"{ROOT}[dev]")


if __name__ == "__main__":
    main(*sys.argv[1:])
