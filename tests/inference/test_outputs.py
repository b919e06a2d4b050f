"""No command replaces or deletes what is the user's."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from safetensors.torch import load_file

from ftlaunch.common.outputs import Output, locked, write_own_file
from ftlaunch.config.schema import SourceConfig
from ftlaunch.data.readers.sources import would_read
from ftlaunch.findings import Refusal
from ftlaunch.report.page import write_report
from ftlaunch.run import checkpoints
from ftlaunch.run.card import refresh_scores
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.protection import check_outside_runs
from ftlaunch.run.result import read_result
from tests.driving import events, ftlaunch

SHORT = "eval.max_new_tokens=1"


@pytest.fixture
def run(on_cpu, tmp_path):
    return Path(shutil.copytree(on_cpu, tmp_path / "runs" / "a"))


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_only_an_unedited_output_is_replaced(tmp_path):
    out = tmp_path / "out.csv"
    Output(out).write_text("first")
    out.chmod(0o600)
    Output(out).write_text("second")
    assert (out.read_text(), out.stat().st_mode & 0o777) == ("second", 0o600)
    copy = Path(shutil.copy(out, tmp_path / "final.csv"))
    out.write_text("edited")
    for users in (out, copy):
        with pytest.raises(Refusal, match="unedited output"):
            Output(users).write_text("third")
    assert contents(tmp_path) == {"out.csv": b"edited", "final.csv": b"second"}
    Output(out, overwrite=True).write_text("third")
    assert out.read_text() == "third"


def test_a_file_that_appears_during_the_work_stays(tmp_path):
    out = tmp_path / "out.csv"
    with pytest.raises(Refusal), Output(out).writing() as staging:
        staging.write_text("ours")
        out.write_text("the user's")
    assert contents(tmp_path) == {"out.csv": b"the user's"}


def test_predict_compare_and_dump_leave_the_users_file(run, on_cpu, job, rows, tmp_path):
    commands = {
        "mine.csv": ["predict", run, rows, SHORT, "-o"],
        "mine.html": ["compare", run, on_cpu, SHORT, "-o"],
        "mine.jsonl": ["data", *job, "--dump"],
    }
    for name, words in commands.items():
        (tmp_path / name).write_text("precious")
        assert name in ftlaunch(*words, tmp_path / name, expect=2).stderr
        assert (tmp_path / name).read_text() == "precious"
    for name in ("mine.csv", "mine.html"):
        ftlaunch(*commands[name], tmp_path / name, "--overwrite")
        assert (tmp_path / name).read_text() != "precious"
        Output(tmp_path / name).check()


def test_no_output_lands_in_a_run_or_on_what_a_run_was_made_from(run, tiny, rows, tmp_path):
    other = Path(shutil.copytree(run, run.with_name("b")))
    folder = tmp_path / "fold"
    folder.mkdir()
    (folder / "part1.csv").write_text("text\n")
    (other / "run.json").write_text((other / "run.json").read_text().replace(str(rows), str(folder)))
    (tmp_path / "link.json").symlink_to(run / "plan.json")
    refused = [run, other / "model", run / "samples.json", run / "data" / "new.csv", tmp_path / "link.json"]
    for path in (*refused, rows, Path(tiny()), folder / "part1.csv", folder / "part2.csv"):
        with pytest.raises(Refusal, match=path.name):
            check_outside_runs(path, [RunFolder(run)])
    for path in (run / "answers.csv", run / "merged", rows.with_name("answers.csv"), folder / "page.html"):
        check_outside_runs(path, [RunFolder(run)])
    ftlaunch("predict", run, rows, "-o", folder / "part1.csv", "--overwrite", expect=2)
    assert (folder / "part1.csv").read_text() == "text\n"


@pytest.mark.parametrize(
    ("path", "name", "expected"),
    [
        ("*.csv", "new.csv", True),
        ("**/*.csv", "a/b/new.csv", True),
        ("*.csv", "a/new.csv", False),
        ("", "x.csv", False),
    ],
)
def test_a_glob_or_a_folder_claims_the_files_that_it_would_read(tmp_path, path, name, expected):
    (tmp_path / "train.csv").write_text("text\n")
    assert would_read(SourceConfig(path=str(tmp_path / path)), tmp_path / name) == expected


def test_an_export_never_takes_another_programs_folder(run, tmp_path):
    (tmp_path / "app" / "src").mkdir(parents=True)
    (tmp_path / "app" / "config.json").write_text('{"port": 80}')
    (tmp_path / "app" / "src" / "main.py").write_text("print()")
    before = contents(tmp_path)
    assert "its config.json" in ftlaunch("export", run, tmp_path / "app", "--overwrite", expect=2).stderr
    assert contents(tmp_path) == before


def test_a_second_export_leaves_the_users_files_and_none_of_the_first(run, tmp_path):
    folder = tmp_path / "merged"
    converter = tmp_path / "convert_hf_to_gguf.py"
    converter.write_text("import sys; open(sys.argv[3], 'w').write('weights')")
    ftlaunch("export", run, folder, "--gguf", "--llama-cpp", tmp_path, "--dtype=fp32", variables={"PATH": ""})
    (folder / "model.safetensors").rename(folder / "model-00001-of-00002.safetensors")
    (folder / "model.safetensors.index.json").write_text("{}")
    (folder / "notes").mkdir()
    users = {"notes/a.txt": b"mine", "small.gguf": b"mine", "Modelfile": b"edited"}
    for name, content in users.items():
        (folder / name).write_bytes(content)
    assert "small.gguf" in ftlaunch("export", run, folder, "--overwrite", "--dtype=fp16").stderr
    result = read_result(folder)
    own = {"ftlaunch.json", *result.checksums, *result.files}
    assert {name: content for name, content in contents(folder).items() if name not in own} == users
    assert {weight.itemsize for weight in load_file(folder / "model.safetensors").values()} == {2}


def test_two_exports_do_not_share_a_folder(run, tmp_path):
    with locked(tmp_path / "merged"):
        assert "another ftlaunch command is writing" in ftlaunch("export", run, tmp_path / "merged", expect=2).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]


def test_a_full_disk_is_named_with_the_file(run, rows, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    (tmp_path / "trl.yaml").write_text("model_name_or_path: a/b\ndataset_name: c/d\n")
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16k", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    try:
        (disk / "ballast").write_bytes(bytes(2**14))
        for name, words in {
            "merged": ["export", run],
            "out.csv": ["predict", run, rows, SHORT, "-o"],
            "job.yaml": ["import", tmp_path / "trl.yaml", "--recipe=sft", "-o"],
        }.items():
            said = ftlaunch(*words, disk / name, expect=2).stderr
            assert str(disk / name) in said and "No space left" in said
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_an_edited_report_or_script_is_kept_and_a_moved_report_is_not(run):
    write_report(RunFolder(run))
    assert not list(run.glob("*-kept*"))
    edited = (run / "report.html").read_text().replace("<main>", "<main>My notes")
    (run / "report.html").write_text(edited)
    assert "My notes" not in write_report(RunFolder(run)).read_text()
    write_own_file(run / "job.sbatch", "first")
    write_own_file(run / "job.sbatch", "second")
    (run / "job.sbatch").write_text("edited")
    write_own_file(run / "job.sbatch", "third")
    kept = {path.name: path.read_text() for path in run.glob("*-kept*")}
    assert kept == {"report-kept.html": edited, "job-kept.sbatch": "edited"}


def test_new_scores_replace_only_an_unedited_section_of_the_card(run):
    ftlaunch("eval", run, SHORT, "--suspects=0")
    card = run / "model" / "README.md"
    card.write_bytes(b"Caf\xe9\r\n" + card.read_bytes())
    before = card.read_bytes()
    refresh_scores(RunFolder(run))
    assert card.read_bytes() == before and before.count(b"## Results") == 1
    edited = before.replace(b"| Measure |", b"| My measure |")
    card.write_bytes(edited)
    for _ in range(2):
        refresh_scores(RunFolder(run))
    assert card.read_bytes().startswith(edited) and card.read_bytes().count(b"## Results") == 2


def test_resume_keeps_what_the_user_put_in_the_folders_that_it_writes_again(run):
    (run / "model" / "LICENSE").write_text("mine")
    (run / "tokenizer" / "tokenizer_config.json").write_text('{"edited": true}')
    history = [event for event in events(run) if event["event"] != "end"]  # as after a crash at the very end
    (run / "events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in history))
    ftlaunch("resume", run)
    assert (run / "model-step-000010" / "LICENSE").read_text() == "mine"
    assert (run / "damaged-tokenizer" / "tokenizer_config.json").read_text() == '{"edited": true}'
    assert not (run / "damaged-data").exists()


def test_a_checkpoint_goes_without_what_the_user_put_in_it(run):
    (run / "checkpoints" / "step-000010" / "notes.txt").write_text("mine")
    checkpoints.remove(run / "checkpoints", 10)
    assert contents(run / "checkpoints") == {"kept-000010/notes.txt": b"mine"}
