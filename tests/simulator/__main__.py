"""Runs a command on simulated GPUs: `python -m tests.simulator 2xa100 ftlaunch doctor`. It needs torch's CUDA build."""

import argparse
import hashlib
import importlib.util
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from tests.simulator.machines import MACHINES, Fault

HERE = Path(__file__).resolve().parent
LIBRARIES = {
    "libcuda.so.1": ["machine.c", "devices.c", "memory.c", "streams.c", "graphs.c", "nccl.c"],
    "libnvidia-ml.so.1": ["machine.c", "nvml.c"],
}


def build():
    """The folder of the libraries, compiled against the headers that come with torch."""
    sources = b"".join(file.read_bytes() for file in sorted((HERE / "driver").iterdir()))
    folder = Path(sys.prefix) / "simulator" / hashlib.sha256(sources).hexdigest()[:12]
    if not folder.exists():
        if not (nvidia := importlib.util.find_spec("nvidia")):
            sys.exit("the simulator needs torch's CUDA build: `make test-sim` installs it in build/sim")
        headers = [f"-I{each}" for root in nvidia.submodule_search_locations for each in Path(root).glob("*/include")]
        folder.parent.mkdir(exist_ok=True)
        staging = Path(tempfile.mkdtemp(dir=folder.parent))
        for name, files in LIBRARIES.items():
            options = ["-O2", "-Wall", "-shared", "-fPIC", "-D_GNU_SOURCE", f"-Wl,-soname,{name}"]
            subprocess.run(["gcc", *options, *headers, "-o", staging / name, *files], cwd=HERE / "driver", check=True)
        folder.mkdir(exist_ok=True)
        for file in staging.iterdir():
            file.replace(folder / file.name)
        staging.rmdir()
    return folder


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulator", description=__doc__)
    parser.add_argument("--fault", type=Fault.parse, help="KIND@KERNEL:LAUNCH, as in launch_failure@_fused_adamw_:5")
    parser.add_argument("machine", choices=MACHINES)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments, libraries = parser.parse_args(), build()
    paths = {
        "LD_PRELOAD": libraries / "libcuda.so.1",
        "LD_LIBRARY_PATH": libraries,
        "PYTHONPATH": HERE / "site",
        "PATH": os.pathsep.join([str(HERE / "bin"), str(Path(sys.executable).parent)]),
    }
    variables = {name: os.pathsep.join(filter(None, (str(path), os.getenv(name)))) for name, path in paths.items()}
    with tempfile.TemporaryDirectory(prefix="simulator-") as state:
        variables |= replace(MACHINES[arguments.machine], fault=arguments.fault).variables(state)
        return subprocess.run(arguments.command, env=os.environ | variables).returncode


if __name__ == "__main__":
    sys.exit(main())
