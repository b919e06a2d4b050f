"""What a large corpus needs: token ids, object stores, going on after a kill, and reading without holding it all."""

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tracemalloc
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
import xxhash
from safetensors.torch import load_file

from ftlaunch.cli import main
from ftlaunch.config.compose import load_config
from ftlaunch.config.paths import with_absolute_paths
from ftlaunch.config.schema import WeightedSource
from ftlaunch.data import build, order, progress, scan, workers
from ftlaunch.data.batches import rows_of_step
from ftlaunch.data.checked_files import BLOCK_BYTES
from ftlaunch.data.fingerprint import fingerprint
from ftlaunch.data.prepare import stamps_if_unchanged
from ftlaunch.data.readers import reader
from ftlaunch.data.store import Examples
from ftlaunch.findings import Refusal
from ftlaunch.launch.preflight import inspect
from ftlaunch.run import integrity
from ftlaunch.run.folder import RunFolder
from tests.data.helpers import assistant, calling, numbered, prepare, refusal, result, user, write_jsonl
from tests.driving import ROOT, assert_same_weights, events, ftlaunch, train, weights
from tests.in_process import train_here
from tests.integrations.test_mirror_on_s3 import S3


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("FTLAUNCH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def write_ids(path, count, seed=0):
    random = np.random.default_rng(seed)
    rows = [random.integers(0, 256, random.integers(2, 200)).tolist() for _ in range(count)]
    pyarrow.parquet.write_table(pyarrow.table({"input_ids": rows}), path)
    return rows


def flip(file, at):
    with file.open("r+b") as opened:
        opened.seek(at)
        byte = opened.read(1)
        opened.seek(at)
        opened.write(bytes([byte[0] ^ 1]))


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 1000, 4097])
def test_a_computed_order_has_every_example_once(count):
    assert sorted(order.examples_at("computed", 1, 2, count, range(count))) == list(range(count))


def test_a_computed_order_mixes_a_sorted_corpus_anew_for_each_epoch_and_seed():
    count = 3 * 10**9
    drawn = [order.examples_at("computed", seed, epoch, count, range(4000)) for seed, epoch in ((0, 0), (0, 1), (1, 0))]
    assert len({example for each in drawn for example in each}) == 12000
    for examples in map(np.array, drawn):
        pairs = np.bincount(examples[:-1] * 4 // count * 4 + examples[1:] * 4 // count)
        assert ((pairs - 250) ** 2 / 250).sum() < 45  # Chi-squared, of the quarters that neighbours come from.
    assert drawn[0][:3] == [2599791142, 1856978764, 101027980], "stored runs depend on this order"


def test_a_step_of_a_billion_examples_takes_no_memory():
    config = load_config(["train.batch_size=64"])
    tracemalloc.start()
    rows = rows_of_step(config, 10**9, 12_345_678)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(rows)) == 64 and peak < 2**20


@pytest.mark.parametrize("is_prepared_again", [False, True])
@pytest.mark.release(but_first=1)
def test_a_stored_run_keeps_its_order_however_many_rows_it_has(tmp_path, monkeypatch, is_prepared_again):
    monkeypatch.setattr(order, "LARGEST_TABLE", 2)
    stored = Path(shutil.copytree(ROOT / "tests/run/format_2", tmp_path / "stored"))
    run = stored / "lora/run"
    if is_prepared_again:
        shutil.rmtree(run / "data")
    moved = [f"model.name={stored / 'model'}", f"data.path={stored / 'pairs.jsonl'}", "recovery.drill=null"]
    config = RunFolder(run).config(moved)
    monkeypatch.setattr("tests.in_process.load_config", lambda _: config)
    train_here(run)
    assert RunFolder(run).record().data.order == "table"
    torch.testing.assert_close(weights(run), load_file(stored / "lora/undisturbed.safetensors"), rtol=0, atol=1e-4)


def test_the_fingerprint_is_what_earlier_releases_stored():
    manifests = list((ROOT / "tests/run").glob("format_*/**/data/manifest.json"))
    assert len(manifests) > 10
    for manifest in manifests:
        assert fingerprint(manifest.parent) == json.loads(manifest.read_text())["summary"]["fingerprint"]


def test_rows_of_token_ids_are_found_and_stored_as_they_are(tmp_path):
    rows = write_ids(tmp_path / "a.parquet", 1000)
    prepared = prepare(tmp_path / "a.parquet")
    assert [example.input_ids for example in prepared.examples()] == rows
    assert prepared.examples()[7].labels == [-100, *rows[7][1:]]
    examples = Examples(prepared.summary.folder, "train")
    lengths = np.array(list(map(len, rows)))
    assert examples.lengths.sum() == lengths.sum() and examples.lengths[[5, -1]].tolist() == lengths[[5, -1]].tolist()
    by_length = np.argsort(-lengths, kind="stable")
    assert examples.longest(9) == by_length[:9].tolist()
    assert examples.longest(9, at_most=50) == by_length[lengths[by_length] <= 50][:9].tolist()
    assert examples.longest(9, at_most=1) == []


@pytest.mark.parametrize(
    ("more", "ids", "labels"),
    [
        ({"labels": [-100, -100, 7, 8]}, [5, 6, 7, 8], [-100, -100, 7, 8]),
        ({"attention_mask": [0, 1, 1, 0], "labels": [5, 6, 7, 8]}, [6, 7], [-100, 7]),
        ({"completion_mask": [0, 0, 1, 1], "assistant_masks": [1, 1, 1, 0]}, [5, 6, 7, 8], [-100, -100, 7, -100]),
    ],
)
def test_labels_and_masks_say_what_is_learned(tmp_path, more, ids, labels):
    (example,) = prepare(write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [5, 6, 7, 8], **more}])).examples()
    assert (example.input_ids, example.labels) == (ids, labels)


def test_ids_beside_text_are_taken_only_if_asked_for(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "q", "completion": "a", "input_ids": [5, 6]}])
    assert prepare(path).texts() == ["user:q|assistant:a|"]
    assert prepare(path, response="input_ids").examples()[0].input_ids == [5, 6]


def test_every_row_of_ids_is_checked(tmp_path):
    rows = [{"input_ids": ids, "labels": ids} for ids in ([1, 2], [1, 99999], [1, -1], [1, 2.5], [True, 2], [], None)]
    rows += [{"input_ids": [1, 2]}, {"input_ids": [1, 2], "labels": [1, 2], "attention_mask": [1]}]
    said = refusal(write_jsonl(tmp_path / "a.jsonl", rows), limit=1)
    for text in ("(line 2: 99,999)", "from 0 on (lines 3, 4, 5, 6, 7)", "of tokens (line 8)", "each token (line 9)"):
        assert text in said


class Killed(BaseException):
    pass


@pytest.fixture
def shards(tmp_path):
    """Three files of chats, with bad rows, remarks, repeats and held-out rows. Returns what prepares them."""
    for part in "abc":
        chats = [[user(f"{part} {n} " + "word " * 40), assistant(f"{n}" * (n != 30))] for n in range(60)]
        chats[9] = [user(f"find {part}"), calling(1), result("here"), assistant("done <|im_start|>")]
        write_jsonl(tmp_path / f"{part}.jsonl", [{"messages": chat, "score": 1.5} for chat in chats])
    sources = [
        WeightedSource(path=str(tmp_path / "[ab].jsonl")),
        WeightedSource(path=str(tmp_path / "c.jsonl"), weight=2),
    ]
    return partial(prepare, None, sources=sources, on_bad_rows="skip", eval_size=9)


def contents(prepared):
    return {file.name: file.read_bytes() for file in Path(prepared.summary.folder).iterdir()}


@pytest.mark.parametrize(
    ("owner", "name", "calls"), [(scan, "survey", 2), (scan.Scan, "_check", 9), (build, "_encode", 7)]
)
@pytest.mark.release(but_first=1)
def test_preparation_goes_on_where_it_was_killed(shards, cache, monkeypatch, owner, name, calls):
    monkeypatch.setattr(progress, "SHARD_SECONDS", 0)
    monkeypatch.setattr(workers, "BATCH_BYTES", 4000)
    monkeypatch.setattr(workers, "worker_count", lambda: 1)
    work = getattr(owner, name)
    made = []
    fatal = None

    def counted(*arguments):
        if len(made) == fatal:
            raise Killed
        made.append(name)
        return work(*arguments)

    monkeypatch.setattr(owner, name, counted)
    expected = contents(shards())
    whole = len(made)
    shutil.rmtree(cache)
    made.clear()
    fatal = calls
    with pytest.raises(Killed):
        shards()
    for file in cache.glob("data/*.unfinished/train.*"):  # What was written after the last shard had ended.
        file.write_bytes(file.read_bytes() + b"torn")
    fatal = None
    assert contents(shards()) == expected
    assert len(made) == whole > calls and not list(cache.glob("data/*.unfinished"))


@pytest.mark.release
def test_preparation_on_all_cores_survives_real_kills(tmp_path, cache):
    path = write_jsonl(tmp_path / "a.jsonl", numbered(30_000))
    expected = contents(prepare(path))
    shutil.rmtree(cache)
    code = f"""
import os, sys
from ftlaunch.data import progress, tally
from tests.data.helpers import prepare
progress.SHARD_SECONDS = 0.02
add, batches = tally.Tally.add, iter(range(19))
tally.Tally.add = lambda *arguments: add(*arguments) if next(batches, None) is not None else os.kill(os.getpid(), 9)
prepare({str(path)!r})
"""
    statuses = []
    while 0 not in statuses and len(statuses) < 12:
        statuses.append(subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode)
    assert statuses[-1] == 0 and set(statuses[:-1]) == {-signal.SIGKILL} and len(statuses) > 3
    assert contents(prepare(path)) == expected


def test_progress_that_is_damaged_or_would_run_code_is_not_used(tmp_path):
    with progress.Progress(tmp_path, "pass") as first:
        first.open("file").write(b"12345")
        first.save({"rows": 5})
    assert progress.Progress(tmp_path, "pass").state == {"rows": 5}
    os.truncate(tmp_path / "file", 3)
    assert progress.Progress(tmp_path, "pass").state is None

    class Touches:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "hit"),)

    data = pickle.dumps(({}, Touches()))
    (tmp_path / progress.FOLDER / "pass").write_bytes(xxhash.xxh3_128_digest(data) + data)
    assert progress.Progress(tmp_path, "pass").state is None and not (tmp_path / "hit").exists()


def test_damage_is_found_in_the_block_that_is_read(tmp_path):
    rows = write_ids(tmp_path / "a.parquet", 1000)
    folder = Path(prepare(tmp_path / "a.parquet").summary.folder)
    flip(folder / "train.tokens", (folder / "train.tokens").stat().st_size - 4)
    examples = Examples(folder, "train")
    assert examples[0].input_ids == rows[0]
    with pytest.raises(Refusal, match=r"train\.tokens does not match its checksum, in the block"):
        examples[999]


def test_other_tokens_do_not_pass_with_their_own_sums(tmp_path):
    folders = []
    for last in (7, 8):
        folders.append(Path(prepare(write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [5, last]}])).summary.folder))
    for name in ("train.tokens", "blocks.sums"):
        shutil.copy(folders[1] / name, folders[0])
    with pytest.raises(Refusal, match="does not match"):
        Examples(folders[0], "train")[0]


def test_a_large_file_is_checked_whole_only_once_a_reader_has_met_damage(on_cpu, tmp_path, monkeypatch):
    monkeypatch.setattr(integrity, "CHECKED_WHOLE_BYTES", 100)
    run = RunFolder(Path(shutil.copytree(on_cpu, tmp_path / "run")))
    flip(run.data / "train.tokens", 0)
    assert integrity.damaged_tokens(run) is None
    with pytest.raises(Refusal):
        Examples(run.data, "train")[0]
    assert "train.tokens does not match" in integrity.damaged_tokens(run)


@pytest.mark.release
def test_a_large_run_stops_at_damaged_tokens_and_resumes_to_the_same_weights(job, tmp_path):
    write_ids(tmp_path / "a.parquet", order.LARGEST_TABLE + 100)
    words = [*job, f"data.path={tmp_path / 'a.parquet'}", "checkpoint.every_steps=2"]
    calm = train(tmp_path / "calm", *words)
    assert RunFolder(calm).record().data.order == "computed"
    run = train(tmp_path / "run", *words, "recovery.drill=disk_full@3", expect=1)
    examples = Examples(run / "data", "train")
    start = 4 * int(examples.lengths[: rows_of_step(RunFolder(run).config(), len(examples), 6)[0]].sum())
    assert (run / "data/train.tokens").stat().st_size > integrity.CHECKED_WHOLE_BYTES
    flip(run / "data/train.tokens", start)
    said = " ".join(ftlaunch("resume", run, "recovery.drill=null", expect=1).stderr.split())
    assert f"block at byte {start - start % BLOCK_BYTES:,}" in said and "ftlaunch resume" in said
    assert events(run, "failure")[-1]["step"] == 6
    assert "made again" in ftlaunch("resume", run).stderr
    assert_same_weights(run, calm)


def test_a_later_launch_reads_the_files_only_if_they_were_written_since(tmp_path, monkeypatch):
    path = write_jsonl(tmp_path / "a.jsonl", numbered(3))
    prepared = prepare(path)
    with monkeypatch.context() as patch:
        patch.setattr(reader, "checksum", None)
        assert stamps_if_unchanged(prepared.config, prepared.summary) == prepared.summary.stamps
    before = path.stat()
    os.utime(path, (1, 1))
    assert stamps_if_unchanged(prepared.config, prepared.summary) not in (None, prepared.summary.stamps)
    write_jsonl(path, numbered(3, prefix="r"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert stamps_if_unchanged(prepared.config, prepared.summary) is None


@pytest.fixture
def s3(monkeypatch):
    from s3fs import S3FileSystem

    server = S3()
    for name, value in server.variables.items():
        monkeypatch.setenv(name, value)
    S3FileSystem.clear_instance_cache()
    yield server
    server.kill()


def upload(s3, name, rows):
    s3.client.put(f"/bucket/{name}", data="".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.release
def test_files_of_an_object_store_are_chosen_as_on_a_disk_and_fetched_once(s3):
    for name, prefix in (("train-0.jsonl", "a"), ("train-1.jsonl", "b"), ("test.jsonl", "c"), ("README.md", "d")):
        upload(s3, f"my set/{name}", numbered(1, prefix))
    both = ["user:a0|assistant:a0|", "user:b0|assistant:a0|"]
    assert prepare("s3://bucket/my set").texts() == prepare("s3://bucket/my set/train-[01].jsonl").texts() == both
    prepared = prepare("s3://bucket/my set/*.jsonl", eval_path="s3://bucket/my set/test.jsonl")
    assert (prepared.texts(), prepared.texts("eval")) == (both, ["user:c0|assistant:a0|"])

    assert prepare("s3://bucket/my set/test.jsonl").summary.train == 1
    s3.denied_methods = ("GET",)
    assert prepare("s3://bucket/my set/test.jsonl", seed=1).summary.train == 1
    upload(s3, "my set/test.jsonl", numbered(1, "e"))
    assert "cannot be read (" in refusal("s3://bucket/my set/test.jsonl")
    s3.denied_methods = ()
    assert prepare("s3://bucket/my set/test.jsonl").texts() == ["user:e0|assistant:a0|"]
    assert "does not exist" in refusal("s3://bucket/other.jsonl")
    assert "no data files" in refusal("s3://bucket/*.csv")


@pytest.mark.release
def test_a_run_on_an_object_store_goes_on_without_its_copy_or_the_store(s3, job, rows, on_cpu, tmp_path, cache):
    s3.client.put("/bucket/rows.jsonl", data=rows.read_bytes())
    options = {"variables": s3.variables | {"FTLAUNCH_CACHE": str(cache)}}
    words = [*job, "data.path=s3://bucket/rows.jsonl", "checkpoint.every_steps=2"]
    run = train(tmp_path / "run", *words, "recovery.drill=disk_full@4", expect=1, **options)
    shutil.rmtree(cache)
    ftlaunch("resume", run, "recovery.drill=disk_full@7", expect=1, **options)
    assert not (cache / "objects").exists()
    s3.denied_methods = ("GET", "HEAD")
    assert "tokens that it holds" in " ".join(ftlaunch("resume", run, "recovery.drill=null", **options).stderr.split())
    assert_same_weights(run, on_cpu)


def test_a_file_on_a_web_server_is_read_as_it_is_now(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a.jsonl"
        for number, prefix in enumerate("ab"):
            os.utime(write_jsonl(tmp_path / "a.jsonl", numbered(1, prefix)), (number * 10, number * 10))
            assert prepare(url).texts() == [f"user:{prefix}0|assistant:a0|"]
        assert "does not exist" in refusal(f"{url}.gz")
        server.shutdown()


@pytest.mark.parametrize(
    ("url", "said"),
    [("s3://key:hunter22@bucket/a.jsonl", "holds a credential"), ("nonesuch://bucket/a.jsonl", "cannot be opened")],
)
def test_a_url_that_cannot_be_used_is_refused(url, said):
    assert said in refusal(url) and "hunter22" not in refusal(url)


def test_a_launch_finds_what_the_data_command_has_prepared(job, rows, cache, tmp_path, monkeypatch):
    monkeypatch.chdir(rows.parent)
    words = [*job, f"data.path={rows.name}"]
    assert main(["data", *words]) == 0
    (entry,) = filter(Path.is_dir, (cache / "data").iterdir())
    launched = with_absolute_paths(load_config(words))
    assert inspect(launched, tmp_path / "tokenizer", None).data.folder == str(entry)
