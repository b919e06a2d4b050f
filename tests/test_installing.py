import os
import tomllib

from tests.driving import ROOT, ftlaunch


def test_any_torch_satisfies_the_package_and_one_that_is_too_old_is_named(tmp_path):
    assert "torch" in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (tmp_path / "torch-2.9.1.dist-info").mkdir()
    (tmp_path / "torch-2.9.1.dist-info" / "METADATA").write_text("Name: torch\nVersion: 2.9.1+cu126\n")
    old = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    assert "torch 2.9.1+cu126 is installed, and ftlaunch needs 2.11" in ftlaunch("doctor", env=old, expect=2).stderr
    assert "usage" in ftlaunch("--help", env=old).stdout
