"""Keeps the mirror up to date, in a process of its own: a store that is slow or down cannot touch training."""

import math
import time
from contextlib import suppress
from pathlib import Path

from ftlaunch.common.files import atomic_write
from ftlaunch.common.terminal import reason_of
from ftlaunch.findings import Refusal, refuse
from ftlaunch.integrations.mirror.claim import OWN_MIRROR, Claim, Writer
from ftlaunch.integrations.mirror.snapshot import ROLLBACKS, Snapshot, folder_of, leads_on_from
from ftlaunch.integrations.mirror.store import Content, Files, Store
from ftlaunch.run import checkpoints
from ftlaunch.run.folder import RunFolder

POLL_SECONDS, RETRY_SECONDS, RECORD_SECONDS = 0.1, 10.0, 60.0


class Sender:
    def __init__(self, run: RunFolder, store: Store, claim: Claim) -> None:
        self._run, self._store, self._claim = run, store, claim
        self._snapshot = Snapshot(run)
        self._sent: dict[str, Content] = {}
        """Files that arrived in a round that then failed."""

    def send(self, *, all_checkpoints: bool = False) -> None:
        """Makes the mirror a copy of this moment. Older checkpoints would delay it, and go only if asked for."""
        store, snapshot = self._store, self._snapshot
        self._claim.hold()
        there = store.read_index()
        if not leads_on_from(self._run, there):
            raise refuse("mirror", f"{store.url} holds another run", OWN_MIRROR)
        store.settle(there)
        snapshot.take()
        files = dict(snapshot.files)
        if not all_checkpoints:
            changed = {folder_of(name) for name, content in files.items() if there.get(name) != content}
            later = set(filter(_is_checkpoint, changed)) - snapshot.needed
            files = {name: content for name, content in files.items() if folder_of(name) not in later}
        new = {name for name, content in files.items() if there.get(name) != content}
        snapshot.drop(snapshot.files.keys() - new)
        for name in sorted(new, key=lambda name: (name.endswith(checkpoints.MANIFEST), name)):
            if name in there or self._sent.get(name) != files[name]:
                self._sent.pop(name, None)
                store.put(name, files[name], snapshot.sources[name], replaces=name in there)
                self._sent[name] = files[name]
        files |= _lost_here(there, files)
        if files == there:
            return
        self._claim.hold()
        self._sent.clear()
        store.commit(files)
        snapshot.drop(new)
        self._remove_others(there, files)

    def _remove_others(self, before: Files, files: Files) -> None:
        """Removes what has left the index, and checkpoints that were only ever half sent."""
        folders = set(map(folder_of, files))
        gone = {
            name if folder_of(name) in folders else folder_of(name) or name for name in before.keys() - files.keys()
        }
        present = {f"checkpoints/{name}" for name in self._store.names_in("checkpoints") if name.startswith("step-")}
        for name in gone | (present - folders):
            self._store.remove(name)


def _is_checkpoint(folder: str | None) -> bool:
    return bool(folder and folder.startswith("checkpoints/"))


def _lost_here(there: Files, here: Files) -> Files:
    """What the run folder lacks, and the run has neither pruned, withdrawn nor renamed. The mirror keeps that."""
    folders, contents = set(map(folder_of, here)), set(here.values())
    newest = max(map(_order, filter(_is_checkpoint, folders)), default=_order(None))
    is_rolled_back = here.get(ROLLBACKS) not in (None, there.get(ROLLBACKS))

    def is_lost(folder: str | None) -> bool:
        if _is_checkpoint(folder):
            return not is_rolled_back and _order(folder) > newest
        return any(content not in contents for name, content in there.items() if folder_of(name) == folder)

    lost = set(filter(is_lost, set(map(folder_of, there)) - folders))
    return {name: content for name, content in there.items() if folder_of(name) in lost}


def _order(checkpoint: str | None) -> int:
    return int(checkpoint.rpartition("-")[2]) if checkpoint else 0


def follow(run: RunFolder, url: str, writer: Writer, signals: Path) -> str | None:
    """Sends from when `signals` has a `go` until it has a `done`. Returns why the mirror is behind, if it is."""
    store = Store(url)
    claim = Claim(store, writer)
    sender, problem = Sender(run, store, claim), None
    sent_for, next_round = None, 0.0
    with claim.renewed():
        while True:
            is_last, now = (signals / "done").exists(), time.monotonic()
            moment = checkpoints.saved_steps(run.checkpoints)
            has_begun = (signals / "go").exists() and run.events_file.exists() and run.events_file.stat().st_size
            if has_begun and (is_last or now >= next_round or (moment != sent_for and not problem)):
                try:
                    sender.send()
                    if is_last:
                        sender.send(all_checkpoints=True)
                    problem, sent_for, next_round = None, moment, time.monotonic() + RECORD_SECONDS
                except Exception as failure:  # Each file system raises errors of its own.
                    is_final = isinstance(failure, Refusal)
                    problem = str(failure) if is_final else reason_of(failure)
                    next_round = math.inf if is_final else time.monotonic() + RETRY_SECONDS
                    atomic_write(signals / "problem", problem)
            if is_last:
                break
            time.sleep(POLL_SECONDS)
    with suppress(Exception):
        claim.release()
    return problem
