"""The mirror against a folder. `test_mirror_on_s3.py` has the store that dies."""

import itertools
import json
import shutil
from dataclasses import replace

import pytest

from ftlaunch.findings import Refusal
from ftlaunch.integrations.mirror import claim
from ftlaunch.integrations.mirror.claim import Claim, Writer
from ftlaunch.integrations.mirror.fetching import catch_up
from ftlaunch.integrations.mirror.location import checked_location
from ftlaunch.integrations.mirror.sending import Sender
from ftlaunch.integrations.mirror.store import Store
from ftlaunch.run import checkpoints
from ftlaunch.run.folder import RunFolder
from tests.driving import assert_same_weights, events, ftlaunch

ME = Writer.this_process()


def save(run, step, weights="", keep=2, **state):
    staging = checkpoints.staging_dir(run.checkpoints, step)
    staging.mkdir()
    (staging / "rank-00000.safetensors").write_text(weights or f"weights of {step}")
    checkpoints.commit(run.checkpoints, step, state, checkpoints.seal(staging / "rank-00000.safetensors"))
    run.log_event("checkpoint", step=step)
    checkpoints.prune(run.checkpoints, keep)


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    named = {path.relative_to(folder).as_posix(): path for path in paths}
    return {name: path.read_bytes() for name, path in named.items() if not name.startswith((".", "logs/"))}


class Mirrored:
    """A real run, and a folder as its mirror."""

    def __init__(self, source, folder):
        self.run, self.folder = RunFolder(shutil.copytree(source, folder / "run")), folder / "mirror"
        self._disks = (folder / f"disk-{number}" for number in itertools.count())
        config = self.run.config()
        self.config = replace(config, checkpoint=replace(config.checkpoint, mirror=str(self.folder)))

    def send(self, run=None, store=None, **options):
        store = store or Store(str(self.folder))
        Sender(run or self.run, store, Claim(store, ME)).send(**options)

    def fetch(self, run=None):
        run = run or RunFolder(next(self._disks))
        run.path.mkdir(exist_ok=True)
        self.said = " ".join(finding.message for finding in catch_up(run, self.config, ME))
        return run

    def steps(self):
        return checkpoints.saved_steps(self.folder / "checkpoints")


@pytest.fixture
def mirrored(on_cpu, tmp_path):
    mirrored = Mirrored(on_cpu, tmp_path)
    mirrored.send()
    return mirrored


@pytest.mark.release
def test_a_finished_run_comes_back_finished_without_a_run_dir_and_through_resume(job, on_cpu, tmp_path):
    words = [*job, "checkpoint.mirror=mirror"]
    assert "mirrored" in ftlaunch(*words, cwd=tmp_path).stdout
    (run,) = (tmp_path / "runs").iterdir()
    before = contents(run)
    assert contents(tmp_path / "mirror") == before and not (tmp_path / "mirror" / "logs").exists()
    shutil.rmtree(run)
    assert "already" in ftlaunch(*words, cwd=tmp_path).stdout
    assert contents(run) == before
    shutil.rmtree(run)
    assert "already" in ftlaunch("resume", tmp_path / "mirror").stdout
    assert_same_weights(run, on_cpu)


def test_another_jobs_mirror_is_refused_and_nothing_is_left_or_changed(mirrored, job, rows, tmp_path):
    (tmp_path / "other.jsonl").write_text(rows.read_text().replace("plus", "and"))
    Claim(Store(str(mirrored.folder)), ME).release()
    before = contents(mirrored.folder)
    for change, said in (("train.lr=1e-3", "train.lr was"), (f"data.path={tmp_path / 'other.jsonl'}", "data")):
        done = ftlaunch(*job, change, f"checkpoint.mirror={mirrored.folder}", f"run.dir={tmp_path / 'b'}", expect=2)
        assert "another job's run" in done.stderr and said in done.stderr
        assert not (tmp_path / "b").exists()
    assert contents(mirrored.folder) == before


@pytest.mark.release
def test_each_run_of_a_sweep_has_a_mirror_of_its_own(job, tmp_path):
    ftlaunch("--multirun", *job, "train.max_steps=1,2", "data.eval_size=0", "checkpoint.mirror=mirror", cwd=tmp_path)
    assert [events(tmp_path / "mirror" / name, "end")[-1]["step"] for name in "01"] == [1, 2]


@pytest.mark.release
def test_a_sender_that_dies_at_any_point_leaves_one_whole_moment_of_the_run(mirrored, tmp_path):
    """The run is rolled back, and saves the same step again with other weights."""
    save(mirrored.run, 20, "diverged")
    mirrored.send()
    before, pristine = contents(mirrored.run.path), shutil.copytree(mirrored.folder, tmp_path / "pristine")
    checkpoints.discard_after(mirrored.run.checkpoints, 10)
    save(mirrored.run, 15)
    save(mirrored.run, 20, "mended!!")
    after, seen = contents(mirrored.run.path), []

    class DyingStore(Store):
        def _path(self, name):
            if not (left := self.left):
                raise ConnectionError
            self.left = left - 1
            return super()._path(name)

    for left in itertools.count(step=2):
        shutil.rmtree(mirrored.folder)
        shutil.copytree(pristine, mirrored.folder)
        store = DyingStore(str(mirrored.folder))
        store.left = left
        try:
            mirrored.send(store=store, all_checkpoints=True)
        except ConnectionError:
            seen.append([before, after].index(contents(mirrored.fetch().path)))
        else:
            break
    assert set(seen) == {0, 1}
    assert contents(mirrored.folder) == after


def test_the_newest_and_the_best_go_first_and_only_what_was_pruned_or_withdrawn_is_removed(mirrored):
    run = mirrored.run
    for step in (11, 12, 13):
        save(run, step, best_step=11)
    mirrored.send()
    assert mirrored.steps() == [13, 11]
    mirrored.send(all_checkpoints=True)
    assert mirrored.steps() == [13, 12, 11]
    for lost in (checkpoints.folder_of(run.checkpoints, 13), run.model):
        shutil.rmtree(lost)
    mirrored.send()
    assert mirrored.steps() == [13, 12, 11] and mirrored.fetch().model.exists()
    checkpoints.discard_after(run.checkpoints, 11)
    mirrored.send()
    assert mirrored.steps() == [11]


def test_damage_on_either_side_never_passes_for_a_checkpoint(mirrored):
    save(mirrored.run, 11)
    mirrored.send()
    (mirrored.folder / "checkpoints/step-000011/rank-00000.safetensors").write_text("weights of 99")
    assert checkpoints.saved_steps(mirrored.fetch().checkpoints) == [10]
    assert "step-000011 is damaged" in mirrored.said
    mirrored.send()
    save(mirrored.run, 12)
    (mirrored.run.checkpoints / "step-000012/rank-00000.safetensors").write_text("weights of 99")
    with pytest.raises(ValueError, match="damaged in the run folder"):
        mirrored.send()
    assert checkpoints.newest_whole(mirrored.fetch().checkpoints) == 11


def test_a_folder_that_was_left_behind_catches_up_and_one_that_went_its_own_way_is_refused(mirrored):
    elsewhere, astray = mirrored.fetch(), mirrored.fetch()
    save(elsewhere, 11, keep=1)
    mirrored.send(elsewhere)
    assert contents(mirrored.fetch(mirrored.run).path) == contents(elsewhere.path)
    save(astray, 12)
    for attempt in (mirrored.fetch, mirrored.send):
        with pytest.raises(Refusal, match=r"different runs|another run"):
            attempt(astray)
    assert mirrored.steps() == [11]


def test_only_the_runs_own_files_are_sent(mirrored):
    ftlaunch("eval", mirrored.run.path, "eval.max_new_tokens=1", "--suspects=0")
    own = contents(mirrored.run.path)
    places = ("", "model", "model-notes", "data", "tokenizer", "trackers", "checkpoints/step-000010")
    for place in (*places, "checkpoints/step-000010-best"):
        (mirrored.run.path / place).mkdir(exist_ok=True)
        (mirrored.run.path / place / "credentials.json").write_text("mine")
    mirrored.send(all_checkpoints=True)
    assert contents(mirrored.folder) == own


def test_only_what_is_missing_is_fetched(mirrored):
    model = mirrored.run.model
    card = (model / "README.md").read_bytes()
    (model / "README.md").rename(model / "CARD.md")
    (model / "LICENSE").write_text("mine")
    (model / "tokenizer_config.json").write_text('{"edited": true}')
    before = contents(mirrored.run.path)
    assert contents(mirrored.fetch(mirrored.run).path) == before | {"model/README.md": card}


def test_a_folder_that_catches_up_keeps_what_its_user_added(mirrored):
    elsewhere = mirrored.fetch()
    save(elsewhere, 11, keep=1)
    (elsewhere.model / "adapter_model.safetensors").write_text("later weights")
    mirrored.send(elsewhere)
    (mirrored.run.model / "LICENSE").write_text("mine")
    shutil.copytree(mirrored.run.checkpoints / "step-000010", mirrored.run.checkpoints / "step-000010-best")
    found = contents(mirrored.fetch(mirrored.run).path)
    assert found["model/adapter_model.safetensors"] == b"later weights" and found["model-kept/LICENSE"] == b"mine"
    assert "checkpoints/step-000010-best/state.json" in found


def test_what_a_user_put_or_edited_in_the_mirror_stays(mirrored):
    users = ["checkpoints/step-000010/notes.txt", "checkpoints/step-000010-best/state.json", "model/README.md"]
    for name in users:
        (mirrored.folder / name).parent.mkdir(exist_ok=True)
        (mirrored.folder / name).write_text("mine")
    (mirrored.run.model / "README.md").write_text("new scores")
    save(mirrored.run, 11, keep=1)
    mirrored.send()
    found = contents(mirrored.folder)
    kept = sorted(name for name, content in found.items() if content == b"mine")
    assert set(kept[:2]) == set(users[:2]) and kept[2].startswith("model/README-kept-")
    assert found["model/README.md"] == b"new scores" and "checkpoints/step-000010/state.json" not in found


def test_a_live_launch_keeps_its_mirror_and_a_silent_one_loses_it_for_good(tmp_path, monkeypatch):
    store = Store(str(tmp_path))
    Claim(store, ME).hold()
    with pytest.raises(Refusal, match="in use by another run"):
        Claim(store, replace(ME, pid=0)).hold()

    first, second = Claim(store, ME), Claim(store, replace(ME, host="elsewhere"))
    first.hold()
    monkeypatch.setattr(claim, "RENEW_SECONDS", 0.01)
    with first.renewed(), pytest.raises(Refusal, match="in use by another run"):
        second.hold()
    monkeypatch.setattr(claim, "STALE_SECONDS", 0.05)
    second.hold()
    with pytest.raises(Refusal, match="on elsewhere"):
        first.hold()


def test_a_place_that_cannot_serve_is_refused_before_training(job, mirrored, tmp_path):
    (tmp_path / "file").touch()
    words = [*job, f"run.dir={tmp_path / 'new'}"]
    assert "cannot be used" in ftlaunch(*words, f"checkpoint.mirror={tmp_path / 'file/x'}", expect=2).stderr
    assert "overlap" in ftlaunch(*words, f"checkpoint.mirror={tmp_path}", expect=2).stderr
    done = ftlaunch(*words, "checkpoint.mirror=nowhere://key:hunter/2@bucket/job", expect=2)
    assert "AWS_ACCESS_KEY_ID" in done.stderr and "hunter" not in done.stdout + done.stderr
    assert not (tmp_path / "new").exists()
    with pytest.raises(Refusal, match="is not a mirror"):
        Claim(Store(str(mirrored.run.path)), ME).hold()
    index = json.loads((file := mirrored.folder / ".mirror.json").read_text())
    file.write_text(json.dumps(index | {"files": {"../escape": index["files"]["run.json"]}}))
    with pytest.raises(Refusal, match="outside the run"):
        mirrored.fetch()


@pytest.mark.parametrize("url", ["s3://", "s3:/bucket/a", "gs:bucket", "me@host:runs"])
def test_half_a_url_is_not_taken_for_a_folder(url):
    with pytest.raises(Refusal, match="not a whole URL"):
        checked_location(url)


@pytest.mark.parametrize("url", ["s3://KEY@bucket/a", "s3://bucket/a?X-Amz-Signature=1", "sftp://me:word@host/a"])
def test_a_credential_is_told_from_a_user_name(url):
    with pytest.raises(Refusal, match="credential"):
        checked_location(url)
    assert checked_location("sftp://me@host:22/a/") == "sftp://me@host:22/a"
