"""The Trainer's own `fsdp` setting under `ftlaunch run`, which only GPUs can show."""

import os
import subprocess
import sys

import pytest

from tests.driving import ROOT, events, failures, ftlaunch


@pytest.mark.gpu(count=2)
@pytest.mark.release
def test_a_script_with_fsdp_resumes_exactly_from_a_mirrored_run(tiny, tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command += [ROOT / "tests" / "scripts" / "matrix.py", "fsdp_setting", tiny()]
    for name in ("alone", "killed"):
        (tmp_path / name).mkdir()
    subprocess.run(command, cwd=tmp_path / "alone", check=True)
    words = ["run.dir=run", "checkpoint.every_steps=2", f"checkpoint.mirror={tmp_path / 'mirror'}"]
    ftlaunch("run", *words, "--", *command, cwd=tmp_path / "killed", env=os.environ | {"KILL_AT": "4"})
    assert (tmp_path / "killed" / "results.txt").read_text() == (tmp_path / "alone" / "results.txt").read_text()
    assert failures(tmp_path / "killed" / "run") == [("crash", "retry")]
    assert events(tmp_path / "killed" / "run", "attempt")[-1]["from_step"] == 2
