"""Before training: proves access to the mirror, and brings back whatever the run folder lacks."""

import shutil
from contextlib import suppress
from pathlib import Path

from ftlaunch.common.files import free_name
from ftlaunch.common.outputs import set_aside_if_users
from ftlaunch.common.system import rename
from ftlaunch.common.terminal import install_extra, reason_of
from ftlaunch.common.urls import EXTRAS
from ftlaunch.config.schema import Config
from ftlaunch.findings import Finding, Refusal, note, refuse, warning
from ftlaunch.integrations.mirror.claim import OWN_MIRROR, Claim, Writer
from ftlaunch.integrations.mirror.snapshot import EVENTS, checkpoint_folder, folder_of, is_checkpoint, leads_on_from
from ftlaunch.integrations.mirror.store import Store, content_of
from ftlaunch.run import checkpoints, continuation
from ftlaunch.run.command import COMMAND_RECIPE
from ftlaunch.run.continuation import DifferentRun
from ftlaunch.run.folder import RunFolder

STAGING = ".fetching"
REPORT = "report.html"
LAST = (EVENTS, "run.json", "command.json")
"""A folder is a run, and as far on as the mirror, only once it has these."""


def _open(url: str) -> Store:
    try:
        return Store(url)
    except (ImportError, ValueError) as problem:
        extra = EXTRAS.get(url.partition("://")[0])
        fix = install_extra(extra) if extra else "name a folder, or a URL such as s3://bucket/job"
        raise refuse("mirror", f"checkpoint.mirror={url} cannot be opened ({reason_of(problem)})", fix) from None


def _unusable(url: str, problem: Exception) -> Refusal:
    fix = "check its address, that its bucket exists, and that this machine's credentials may read and write there"
    code = "access" if isinstance(problem, PermissionError) else "network"
    return refuse(code, f"the mirror {url} cannot be used ({reason_of(problem)})", fix)


def stored_config(url: str, folder: Path) -> Path:
    """Fetches the `config.yaml` of the mirror's run, and changes nothing there."""
    store = _open(url)
    target = RunFolder(folder).config_file
    try:
        files = store.read_index()
        if "command.json" in files:  # Whoever can write to the mirror could otherwise run any command here.
            fix = f"give the command again, after `ftlaunch run checkpoint.mirror={url} --`"
            raise refuse("run", f"{url} holds the run of a command, which is never taken from a mirror", fix)
        content = files.get(target.name)
        if content and store.get(target.name, content, target):
            return target
    except Refusal:
        raise
    except Exception as problem:  # Each file system raises errors of its own.
        raise _unusable(url, problem) from None
    raise refuse("run", f"{url} holds no run", "check the address, or start the run with its first command")


def catch_up(run: RunFolder, config: Config, writer: Writer) -> list[Finding]:
    url = str(config.checkpoint.mirror)
    store = _open(url)
    try:
        return _claim_and_fetch(run, config, store, Claim(store, writer))
    except Refusal:
        raise
    except Exception as problem:
        raise _unusable(url, problem) from None
    finally:
        shutil.rmtree(run.path / STAGING, ignore_errors=True)


def _claim_and_fetch(run: RunFolder, config: Config, store: Store, claim: Claim) -> list[Finding]:
    try:
        claim.hold()
    except OSError as problem:  # A mirror that is read-only, or full, can still give its run back.
        if not store.read_index():
            raise
        message = f"the mirror {store.url} cannot be written ({reason_of(problem)}), so it is only read"
        unwritable = warning("mirror", message, "to mirror what follows, give `resume` another checkpoint.mirror")
        return [*_Fetch(run, config, store, may_write=False).run(), unwritable]
    try:
        with claim.renewed():
            return _Fetch(run, config, store, may_write=True).run()
    except Refusal:
        with suppress(Exception):
            claim.release()
        raise


class _Fetch:
    def __init__(self, run: RunFolder, config: Config, store: Store, may_write: bool) -> None:
        self._run = run
        self._config = config
        self._is_command = config.recipe == COMMAND_RECIPE
        self._store = store
        self._may_write = may_write
        self._staged = RunFolder(run.path / STAGING)
        self._files = store.read_index()

    def run(self) -> list[Finding]:
        run = self._run
        files = self._files
        url = self._store.url
        if not files:
            return []
        is_behind = not (run.has_record() and leads_on_from(run, files))
        if not is_behind and run.events_file.stat().st_size > files[EVENTS].size:
            return []  # What the folder lacks, the run may have pruned or withdrawn since.
        missing = {name for name in files if not (run.path / name).exists()}
        records = [name for name in files if not folder_of(name) and (is_behind or name in missing)]
        damaged = {name for name in records if not self._get(name)}
        outdated: set[str] = set()
        if is_behind:
            self._check_records(damaged)
            outdated = self._outdated_folders(files.keys() - missing)
        folders = sorted(outdated.union(filter(None, map(folder_of, missing))))
        for folder in folders:
            wanted = [name for name in self._names_in(folder) if name in missing or folder in outdated]
            if not all(map(self._get, wanted)):
                damaged.add(folder)
        if damaged:  # Left out of the index, so that they are sent again.
            self._files = {name: each for name, each in files.items() if not {name, folder_of(name)} & damaged}
            if self._may_write:
                self._store.commit(self._files)
        findings = self._make_way(outdated - damaged) if is_behind else []
        for name in (*folders, *sorted(records, key=lambda name: (name in LAST, name))):
            if name not in damaged:
                self._put_in_place(name)

        back = ", ".join(sorted({folder_of(name) or name for name in missing} - damaged))
        if is_behind:
            back = f"the run, at step {checkpoints.last_step(run.checkpoints)},"
        elif back:
            back = f"what was missing of {back}"
        if back:
            findings.append(note("mirror", f"{back} came back from {url}"))
        return findings + [warning("mirror", f"{name} is damaged in {url}, and left out") for name in sorted(damaged)]

    def _outdated_folders(self, present: set[str]) -> set[str]:
        """Those whose files differ from the mirror's. A result's card may differ: it is the user's to edit."""
        compared = (name for name in present if folder_of(name) and not name.endswith("/README.md"))
        return set(filter(None, map(folder_of, filter(self._differs, compared))))

    def _names_in(self, folder: str) -> list[str]:
        return [name for name in self._files if folder_of(name) == folder]

    def _differs(self, name: str) -> bool:
        return content_of(self._run.path / name) != self._files[name]

    def _get(self, name: str) -> bool:
        return self._store.get(name, self._files[name], self._staged.path / name)

    def _check_records(self, damaged: set[str]) -> None:
        run = self._run
        staged = self._staged
        url = self._store.url
        if vital := sorted(damaged & {*LAST, "config.yaml", "plan.json"}):
            fix = "copy the run from there by hand, and give it a new mirror"
            raise refuse("mirror", f"{vital[0]} is damaged or missing in {url}", fix)
        if staged.is_command() != self._is_command:
            kind = "a command of your own" if staged.is_command() else "a recipe"
            raise refuse("mirror", f"{url} holds the run of {kind}", OWN_MIRROR)
        try:
            if not self._is_command:  # A script's settings are compared once it has built its trainer.
                continuation.check_settings(staged, self._config)
        except Refusal as refusal:
            raise another_job(url, refusal) from None
        size = run.events_file.stat().st_size if run.events_file.exists() else 0
        is_earlier = size and content_of(staged.events_file, size) == content_of(run.events_file)
        if run.has_record() and not is_earlier and (size or checkpoints.saved_steps(run.checkpoints)):
            message = f"{run.path} and {url} hold different runs, or one run that went on in both"
            fix = f"move {run.path} away to go on from the mirror, or choose another checkpoint.mirror"
            raise refuse("mirror", message, fix)

    def _make_way(self, outdated: set[str]) -> list[Finding]:
        """Clears what the run has left behind where it went on. What may be the user's gets another name."""
        run = self._run
        in_mirror = set(map(folder_of, self._files))
        for step in checkpoints.saved_steps(run.checkpoints):
            if checkpoint_folder(step) in outdated or checkpoint_folder(step) not in in_mirror:
                checkpoints.remove(run.checkpoints, step)
        kept = [set_aside_if_users(run.path / REPORT)] if REPORT in self._files else []
        contents = set(self._files.values())
        for folder in (run.path / name for name in sorted(outdated) if not is_checkpoint(name)):
            if all(content_of(file) in contents for file in folder.rglob("*") if file.is_file()):
                shutil.rmtree(folder)
            else:
                kept.append(rename(folder, free_name(run.path, f"{folder.name}-kept")))
        return [note("mirror", f"what the mirror has a later form of is kept as {path}") for path in kept if path]

    def _put_in_place(self, name: str) -> None:
        """Moves a fetched file or folder in. A folder that is here only gains the files that it lacks."""
        staged = self._staged.path / name
        target = self._run.path / name
        for folder in (self._run.logs, self._run.checkpoints, target.parent):
            folder.mkdir(parents=True, exist_ok=True)
        if staged.is_dir() and target.is_dir():
            for child in staged.iterdir():
                self._put_in_place(f"{name}/{child.name}")
        else:
            rename(staged, target)


def another_job(url: str, refusal: Refusal) -> Refusal:
    difference = refusal.difference if isinstance(refusal, DifferentRun) else str(refusal)
    fix = f"{OWN_MIRROR}; `ftlaunch resume {url}` continues that one"
    return refuse("mirror", f"{url} holds another job's run: {difference}", fix)
