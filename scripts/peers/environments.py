"""Peers that pin other library versions each get an environment under `build/peers`, with the same torch as ours."""

import subprocess
import sys
from pathlib import Path

from install import ROOT, TESTED_TORCH, Environment, has_gpu

REQUIREMENTS = {"llamafactory": "llamafactory==0.9.5", "axolotl": "axolotl==0.19.0", "unsloth": "unsloth"}


def python_of(peer: str) -> str:
    """Installs the peer the first time."""
    if peer not in REQUIREMENTS:
        return sys.executable
    folder = ROOT / "build" / "peers" / peer
    environment = Environment(folder)
    if not (ready := folder / ".installed").exists():
        print(f"Installing {REQUIREMENTS[peer]} in {folder} ...", file=sys.stderr, flush=True)
        environment.install_torch()
        environment.pip(REQUIREMENTS[peer], "bitsandbytes", f"torch=={TESTED_TORCH}")
        if peer == "llamafactory" and not has_gpu():
            _leave_out_media(environment)
        ready.touch()
    return str(environment.python)


def _leave_out_media(environment: Environment) -> None:
    """PyPI's torchvision and torchaudio do not load beside a CPU torch. Text needs neither, but one is imported."""
    subprocess.run([environment.python, "-m", "pip", "uninstall", "-qy", "torchvision", "torchaudio"], check=True)
    (next(Path(environment.python).parent.parent.glob("lib/*/site-packages")) / "torchaudio.py").touch()
