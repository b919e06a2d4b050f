"""The same faults, applied from outside, to ftlaunch and to its peers. Prints the table in docs/gauntlet.md."""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import numpy as np
from gauntlet_tools import STEPS, TOOLS, Hang, Settings, Trial
from measuring import FTLAUNCH, build_tiny_model
from safetensors.numpy import load_file, save_file

AT_STEP = 8
ROUNDING = 5e-4
GOOD = ("same weights", "same weights, to rounding", "clear refusal")


class CannotApply(Exception):
    pass


def write_rows(path: Path, offset: int = 0, **changed_rows: str) -> Path:
    rows = [
        {"prompt": f"Please tell me: what is {n} plus {offset}?", "completion": f" It is {n + offset}."}
        for n in range(24)
    ]
    for number, completion in changed_rows.items():
        rows[int(number.removeprefix("row"))]["completion"] = completion
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def killed(trial: Trial, damage: Callable[[bytes], bytes] | None = None) -> None:
    worker = trial.worker_at(AT_STEP)
    worker.suspend()
    if damage:
        file = max(trial.out.glob("**/*6/*.safetensors"), key=lambda each: each.stat().st_size)
        file.write_bytes(damage(file.read_bytes()))
    worker.kill()


def terminated(trial: Trial) -> None:
    """Steps are slowed down, so that the run cannot simply finish while a tool waits out its grace time."""
    trial.worker_at(AT_STEP)
    (trial.folder / "slow").touch()
    trial.processes[0].terminate()
    trial.wait()
    (trial.folder / "slow").unlink()
    trial.start()


def resumed(trial: Trial, **changes: object) -> None:
    trial.worker_at(AT_STEP)
    trial.close()
    trial.start(**changes)


def injected(trial: Trial, fault: str) -> None:
    trial.worker_at(AT_STEP)
    trial.inject(fault)


def full_disk(trial: Trial) -> None:
    """The disk fills up in mid-run. Then space is freed, and the same command is run again."""
    disk = trial.out.parent
    disk.mkdir(parents=True)
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk], capture_output=True).returncode:
        raise CannotApply
    try:
        trial.worker_at(AT_STEP)
        subprocess.run(["dd", "if=/dev/zero", f"of={disk / 'ballast'}", "bs=4k"], capture_output=True)
        trial.wait()
        shutil.copytree(trial.out, trial.folder / "kept")
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
    (trial.folder / "kept").rename(trial.out)
    trial.start()


def token_beyond_embedding(trial: Trial) -> None:
    """The tokenizer has gained a token and the model no row for it."""
    model = Path(shutil.copytree(trial.settings.model, trial.folder / "model"))
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    rows = json.loads((model / "config.json").read_text())["vocab_size"]
    tokenizer["added_tokens"].append(
        tokenizer["added_tokens"][0] | {"id": rows, "content": "<extra>", "special": False}
    )
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    data = write_rows(trial.folder / "rows.jsonl", row9="<extra>")
    if trial.run(model=model, data=data) == 0:  # Then it must equal a run that added the token properly.
        trial.undisturbed = Trial(trial.tool, trial.folder / "undisturbed", trial.settings)
        trial.undisturbed.run(data=data, new_token="<extra>")


def two_runs(trial: Trial) -> None:
    """The first is held still while a second, with other data, runs. The second is the one that is judged."""
    trial.worker_at(AT_STEP).suspend()
    trial.start(data=write_rows(trial.folder / "rows.jsonl", 7)).wait()
    trial.close()


def ruinous_rate(trial: Trial) -> None:
    """Random weights have nothing to lose, so this model has first learned other rows."""
    rows = write_rows(trial.folder / "other.jsonl", 7)
    taught = trial.folder / "taught"
    words = [f"model.name={trial.settings.model}", f"data.path={rows}", "train.lr=0.01", "train.max_steps=100"]
    words += ["recipe=sft_full", "hardware.device=cpu", "train.precision=fp32", f"run.dir={taught}"]
    subprocess.run([*FTLAUNCH, *words], check=True, capture_output=True)
    if trial.run(model=taught / "model", lr=1.0) == 0:
        trial.undisturbed = Trial(trial.tool, trial.folder / "undisturbed", trial.settings)
        trial.undisturbed.run(model=taught / "model")


def changed_base(trial: Trial) -> None:
    model = Path(shutil.copytree(trial.settings.model, trial.folder / "model"))
    trial.worker_at(AT_STEP, model=model)
    trial.close()
    file = model / "model.safetensors"
    save_file({name: weight * 1.1 for name, weight in load_file(file).items()}, file, {"format": "pt"})
    trial.start(model=model)


def lost_disk(trial: Trial) -> None:
    """The machine goes, and its disk with it. A folder elsewhere remains, for a tool that can keep a copy there."""
    mirror = trial.folder / "elsewhere"
    trial.worker_at(AT_STEP + 3, mirror=mirror)
    trial.close()
    for folder in (trial.out.parent, trial.folder / "cache"):
        shutil.rmtree(folder, ignore_errors=True)
    trial.start(mirror=mirror)


# Each fault, and the words with which a refusal names it.
FAULTS: dict[str, tuple[Callable[[Trial], object], str]] = {
    "worker killed": (killed, "SIGKILL"),
    "newest checkpoint truncated": (
        lambda trial: killed(trial, lambda data: data[: len(data) // 2]),
        "damaged|corrupt",
    ),
    "a bit flipped in it": (
        lambda trial: killed(trial, lambda data: data[:-2] + bytes([data[-2] ^ 64]) + data[-1:]),
        "damaged|corrupt",
    ),
    "SIGTERM, then the same command": (terminated, "SIGTERM"),
    "a hang": (lambda trial: trial.worker_at(AT_STEP).suspend(), "hang"),
    "a CUDA error": (lambda trial: injected(trial, "CUDA error: unspecified launch failure"), "CUDA"),
    "out of memory": (lambda trial: injected(trial, "CUDA out of memory. Tried to allocate 2 GiB"), "out of memory"),
    "NaN": (lambda trial: injected(trial, "NaN"), "NaN"),
    "full disk, then the same command": (full_disk, "No space"),
    "a token beyond the embedding": (token_beyond_embedding, "embedding (has|rows)|<extra>"),
    "all labels cut off": (lambda trial: trial.start(max_length=3), "max_length|cutoff_len"),
    "a dirty data file": (
        lambda trial: trial.start(data=write_rows(trial.folder / "rows.jsonl", row5="", row9=" ")),
        r"lines? 6",
    ),
    "a config typo": (lambda trial: trial.start(typo=True), r"train\.lrr|learning_rat'"),
    "data changed before a resume": (
        lambda trial: resumed(trial, data=write_rows(trial.folder / "rows.jsonl", 7)),
        "data has changed",
    ),
    "two runs in one folder": (two_runs, "in use"),
    "a resume with another micro-batch": (lambda trial: resumed(trial, micro_batch=2), "batch size"),
    "divergence": (ruinous_rate, "left its range"),
    "a wrong gradient, once": (lambda trial: injected(trial, "wrong gradient"), "silent_corruption"),
    "the base model changed before a resume": (changed_base, "model .*ha(s|ve) changed|model's files .* changed"),
    "the disk is lost, then the same command": (lost_disk, "mirror"),
}


def weights(trial: Trial) -> dict[str, np.typing.NDArray[np.float32]]:
    return load_file((trial.out / "model" if trial.tool == "ftlaunch" else trial.out) / "adapter_model.safetensors")


def outcome(trial: Trial, calm: Trial, fault: str) -> str:
    apply, words = FAULTS[fault]
    try:
        apply(trial)
        status = trial.wait()
    except Hang:
        return "hang"
    except CannotApply:
        return "not run: needs root"
    if status:
        return "clear refusal" if re.search(words, trial.output) else "crash"
    found = weights(trial)
    expected = weights(trial.undisturbed or calm)
    distance = np.max([np.abs(found[name] - expected[name]).max() for name in expected])
    if not distance <= ROUNDING:
        return "wrong, with a warning" if re.search(f"warning: .*({words})", trial.output) else "silently wrong"
    return "starts over" if len(trial.steps()) >= STEPS + AT_STEP else "same weights" + ", to rounding" * bool(distance)


def main(folder: Path, tools: list[str], faults: list[str]) -> int:
    settings = Settings(build_tiny_model(folder / "model"), write_rows(folder / "rows.jsonl"))
    calm = {tool: Trial(tool, folder / f"calm-{number}", settings) for number, tool in enumerate(tools)}
    for trial in calm.values():
        if trial.run():
            raise RuntimeError(trial.output)
    print(f"| Fault | {' | '.join(tools)} |\n" + "|---" * (len(tools) + 1) + "|", flush=True)
    lost = 0
    for row, fault in enumerate(faults):
        cells = {}
        for column, tool in enumerate(tools):
            (folder / f"{row}-{column}").mkdir()
            with closing(Trial(tool, folder / f"{row}-{column}", settings)) as trial:
                cells[tool] = outcome(trial, calm[tool], fault)
        print(f"| {fault} | {' | '.join(cells.values())} |", flush=True)
        lost += not cells.get("ftlaunch", GOOD[0]).startswith((*GOOD, "not run"))
    return lost


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=list(FAULTS), metavar="FAULT")
    parser.add_argument("--keep", type=Path, help="a new folder to keep the runs in")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(arguments.keep or Path(scratch), arguments.tools, arguments.faults))
