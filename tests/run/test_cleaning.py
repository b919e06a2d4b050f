import shutil

from ftlaunch.run.checkpoints import saved_steps
from ftlaunch.run.folder import RunFolder
from tests.driving import assert_same_weights, ftlaunch, ftlaunch_json


def test_only_a_finished_run_with_a_whole_result_loses_its_checkpoints(on_cpu, tmp_path):
    done, damaged, unfinished, busy = (shutil.copytree(on_cpu, tmp_path / name) for name in "abcd")
    (done / "checkpoints/step-000010/notes.txt").write_text("mine")
    (damaged / "model/adapter_model.safetensors").write_bytes(b"")
    RunFolder(unfinished).log_event("attempt", attempt=2, pids=[], from_step=10)
    status = ftlaunch_json("status", done)
    assert 0 < status["spare_bytes"] < status["disk_bytes"]

    with RunFolder(busy).locked():
        would = ftlaunch_json("clean", tmp_path, "--dry-run")
        assert saved_steps(done / "checkpoints")
        assert ftlaunch_json("clean", tmp_path) == would
    assert [each["bytes"] for each in would] == [status["spare_bytes"], 0, 0, 0]
    assert [bool(saved_steps(run / "checkpoints")) for run in (done, damaged, unfinished, busy)] == [False, *[True] * 3]
    assert ftlaunch_json("status", done)["disk_bytes"] == status["disk_bytes"] - status["spare_bytes"]
    assert (done / "checkpoints/kept-000010/notes.txt").read_text() == "mine"
    assert "nothing was changed" in ftlaunch("resume", done).stdout
    assert_same_weights(done, on_cpu)
