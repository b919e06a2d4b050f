"""Before training: proves access to the mirror, and brings back whatever the run folder lacks."""

import shutil
from contextlib import suppress
from pathlib import Path

from ftlaunch.common.system import rename
from ftlaunch.common.terminal import install_extra, reason_of
from ftlaunch.config.schema import Config
from ftlaunch.findings import Finding, Refusal, note, refuse, warning
from ftlaunch.integrations.mirror.claim import OWN_MIRROR, Claim, Writer
from ftlaunch.integrations.mirror.snapshot import EVENTS, folder_of, leads_on_from
from ftlaunch.integrations.mirror.store import Store, content_of
from ftlaunch.run import checkpoints, continuation
from ftlaunch.run.folder import RunFolder

STAGING = ".fetching"
LAST = (EVENTS, "run.json")
"""A folder is a run, and as far on as the mirror, only once it has these."""
EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}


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
    store, target = _open(url), RunFolder(folder).config_file
    try:
        content = store.read_index().get(target.name)
        if content and store.get(target.name, content, target):
            return target
    except Refusal:
        raise
    except Exception as problem:  # Each file system raises errors of its own.
        raise _unusable(url, problem) from None
    raise refuse("run", f"{url} holds no run", "check the address, or start the run with its first command")


def catch_up(run: RunFolder, config: Config, writer: Writer) -> list[Finding]:
    store = _open(url := str(config.checkpoint.mirror))
    claim = Claim(store, writer)
    try:
        claim.hold()
        try:
            with claim.renewed():
                return _Fetch(run, config, store).run()
        except Refusal:
            with suppress(Exception):
                claim.release()
            raise
    except Refusal:
        raise
    except Exception as problem:
        raise _unusable(url, problem) from None
    finally:
        shutil.rmtree(run.path / STAGING, ignore_errors=True)


class _Fetch:
    def __init__(self, run: RunFolder, config: Config, store: Store) -> None:
        self._run, self._config, self._store = run, config, store
        self._staged, self._files = RunFolder(run.path / STAGING), store.read_index()

    def run(self) -> list[Finding]:
        run, files, url = self._run, self._files, self._store.url
        if not files:
            return []
        is_behind = not (run.exists() and leads_on_from(run, files))
        if not is_behind and run.events_file.stat().st_size > files[EVENTS].size:
            return []  # What the folder lacks, the run may have pruned or withdrawn since.
        wanted = {name for name in files if not (run.path / name).exists() or (is_behind and self._differs(name))}
        records = [name for name in files if not folder_of(name) and (is_behind or name in wanted)]
        damaged = {name for name in records if not self._get(name)}
        if is_behind:
            self._check_records(damaged)
        folders = sorted(filter(None, set(map(folder_of, wanted))))
        damaged |= {folder for folder in folders if not all(map(self._get, self._names_in(folder)))}
        if damaged:  # Left out of the index, so that they are sent again.
            self._files = {name: each for name, each in files.items() if not {name, folder_of(name)} & damaged}
            self._store.commit(self._files)
        if is_behind:
            self._clear_checkpoints()
        for name in (*folders, *sorted(records, key=lambda name: (name in LAST, name))):
            if name not in damaged:
                self._put_in_place(name)
        back = ", ".join(name for name in (*folders, *records) if name not in damaged)
        back = f"the run, at step {checkpoints.last_step(run.checkpoints)}," if is_behind else back
        findings = [warning("mirror", f"{name} is damaged in {url}, and left out") for name in sorted(damaged)]
        return [note("mirror", f"{back} came back from {url}"), *findings] if back else findings

    def _names_in(self, folder: str) -> list[str]:
        return [name for name in self._files if folder_of(name) == folder]

    def _differs(self, name: str) -> bool:
        return content_of(self._run.path / name) != self._files[name]

    def _get(self, name: str) -> bool:
        return self._store.get(name, self._files[name], self._staged.path / name)

    def _check_records(self, damaged: set[str]) -> None:
        run, staged, url = self._run, self._staged, self._store.url
        if vital := sorted(damaged & {*LAST, "config.yaml", "plan.json"}):
            fix = "copy the run from there by hand, and give it a new mirror"
            raise refuse("mirror", f"{vital[0]} is damaged or missing in {url}", fix)
        try:
            continuation.check_settings(staged, self._config)
        except Refusal as refusal:
            raise another_job(url, refusal) from None
        size = run.events_file.stat().st_size if run.events_file.exists() else 0
        is_earlier = size and content_of(staged.events_file, size) == content_of(run.events_file)
        if run.exists() and not is_earlier and (size or checkpoints.saved_steps(run.checkpoints)):
            message = f"{run.path} and {url} hold different runs, or one run that went on in both"
            fix = f"move {run.path} away to go on from the mirror, or choose another checkpoint.mirror"
            raise refuse("mirror", message, fix)

    def _clear_checkpoints(self) -> None:
        """Those that the mirror lacks were pruned or withdrawn where the run went on."""
        kept = set(map(folder_of, self._files))
        for folder in list(self._run.checkpoints.glob("step-*")):
            if f"checkpoints/{folder.name}" not in kept:
                shutil.rmtree(folder)

    def _put_in_place(self, name: str) -> None:
        target = self._run.path / name
        shutil.rmtree(target, ignore_errors=True)
        for folder in (target.parent, self._run.logs, self._run.checkpoints):
            folder.mkdir(exist_ok=True)
        rename(self._staged.path / name, target)


def another_job(url: str, refusal: Refusal) -> Refusal:
    difference = str(refusal).rpartition("a different run: ")[2]
    fix = f"{OWN_MIRROR}; `ftlaunch resume {url}` continues that one"
    return refuse("mirror", f"{url} holds another job's run: {difference}", fix)
