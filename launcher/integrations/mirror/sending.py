"""Keeps the mirror up to date, in a process of its own: a store that is slow or down cannot touch training."""

import math
import posixpath
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ftlaunch.common.terminal import reason_of
from ftlaunch.findings import Refusal, refuse
from ftlaunch.integrations.mirror.claim import OWN_MIRROR, Claim, Writer
from ftlaunch.integrations.mirror.snapshot import (
    EVENTS,
    ROLLBACKS,
    Snapshot,
    folder_of,
    is_checkpoint,
    leads_on_from,
    step_of,
)
from ftlaunch.integrations.mirror.store import PIECE_BYTES, Content, Files, Store
from ftlaunch.run import checkpoints
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.mirror_state import MirrorState, log_warning
from ftlaunch.run.parts import RESULT_FOLDER

POLL_SECONDS = 0.1
RETRY_SECONDS = 10.0
RECORD_SECONDS = 60.0


class Sender:
    def __init__(self, run: RunFolder, store: Store, claim: Claim) -> None:
        self._run = run
        self._store = store
        self._claim = claim
        self._snapshot = Snapshot(run)
        self._sent: dict[str, Content] = {}
        """Files that arrived in a round that then failed."""

    def send(self, *, all_checkpoints: bool = False) -> None:
        """Makes the mirror a copy of this moment. Older checkpoints would delay it, and go only if asked for."""
        store = self._store
        snapshot = self._snapshot
        try:
            self._claim.hold()
        except OSError:  # A mirror that is read-only may well lack nothing.
            there = store.read_index()
            snapshot.take()
            if snapshot.files.items() <= there.items():
                return
            raise
        store.undeleted = None
        there = store.read_index()
        if not leads_on_from(self._run, there):
            raise refuse("mirror", f"{store.url} holds another run", OWN_MIRROR)
        store.settle(there)
        snapshot.take()
        files = dict(snapshot.files)
        if not all_checkpoints:
            changed = {folder_of(name) for name, content in files.items() if there.get(name) != content}
            later = set(filter(is_checkpoint, changed)) - snapshot.needed
            files = {name: content for name, content in files.items() if folder_of(name) not in later}
        new = {name for name, content in files.items() if there.get(name) != content}
        snapshot.drop(snapshot.files.keys() - new)
        for name in sorted(new, key=lambda name: (name.endswith(checkpoints.MANIFEST), name)):
            if name in there or self._sent.get(name) != files[name]:
                self._keep_edit(name, there.get(name), files[name])
                self._sent.pop(name, None)
                store.put(name, files[name], snapshot.sources[name], replaces=name in there)
                self._sent[name] = files[name]
        files |= _lost_here(there, files)
        if files != there:
            self._claim.hold()
            self._sent.clear()
            store.commit(files)
            snapshot.drop(new)
        self._remove_others(there, files)

    def _keep_edit(self, name: str, indexed: Content | None, new: Content | None = None) -> None:
        """Before a small file is replaced or removed there, saves what a user may have made of it."""
        folder = folder_of(name)
        content = indexed or new
        if (
            not content
            or content.size > PIECE_BYTES
            or name == EVENTS
            or is_checkpoint(folder)
            or name.startswith("episodes/")
        ):
            return
        if indexed or RESULT_FOLDER.fullmatch(folder or ""):
            self._store.keep_if_edited(name, [indexed, new, self._sent.get(name)])

    def _remove_others(self, before: Files, files: Files) -> None:
        """Removes what has left the index, and checkpoints that were only ever half sent. Other files stay."""
        store = self._store
        gone = before.keys() - files.keys()
        present = {f"checkpoints/{name}" for name in store.names_in("checkpoints")}
        for folder in filter(is_checkpoint, present - set(map(folder_of, files))):
            gone |= {f"{folder}/{name}" for name in store.names_in(folder) if checkpoints.OWN_FILE.fullmatch(name)}
        for name in gone:
            self._keep_edit(name, before.get(name))
            store.remove(name)
        for folder in sorted({posixpath.dirname(name) for name in gone if "/" in name}, reverse=True):
            store.remove_if_empty(folder)


def _lost_here(there: Files, here: Files) -> Files:
    """What the run folder lacks, and the run has neither pruned, withdrawn nor renamed. The mirror keeps that."""
    folders = set(map(folder_of, here))
    contents = set(here.values())
    newest = max(map(step_of, filter(is_checkpoint, folders)), default=0)
    is_rolled_back = here.get(ROLLBACKS) not in (None, there.get(ROLLBACKS))

    def is_lost(folder: str | None) -> bool:
        if is_checkpoint(folder):
            return not is_rolled_back and step_of(folder) > newest
        return any(content not in contents for name, content in there.items() if folder_of(name) == folder)

    lost = set(filter(is_lost, set(map(folder_of, there)) - folders))
    return {name: content for name, content in there.items() if folder_of(name) in lost}


def follow(run: RunFolder, url: str, writer: Writer, signals: Path) -> MirrorState:
    """Sends from when `signals` has a `go` until it has a `done`. Returns how far the mirror has got."""
    store = Store(url)
    claim = Claim(store, writer)
    sender = Sender(run, store, claim)
    state = MirrorState(url=url)
    sent_for = None
    next_round = 0.0
    with claim.renewed():
        while True:
            is_last = (signals / "done").exists()
            moment = checkpoints.saved_steps(run.checkpoints)
            has_begun = (signals / "go").exists() and run.events_file.exists() and run.events_file.stat().st_size
            is_due = is_last or time.monotonic() >= next_round or (moment != sent_for and not state.problem)
            if has_begun and is_due:
                problem, pause = _send_once(sender, is_last)
                sent_for = moment
                next_round = time.monotonic() + pause
                earlier = state
                state = MirrorState(url=url, problem=problem, undeleted=store.undeleted)
                if not is_last:
                    _report(run, earlier, state)
            if is_last:
                break
            time.sleep(POLL_SECONDS)
    with suppress(Exception):
        claim.release()
    return replace(state, is_complete=not state.problem)


def _send_once(sender: Sender, is_last: bool) -> tuple[str | None, float]:
    """Returns why the round failed, if it did, and the seconds until the next."""
    try:
        sender.send()
        if is_last:
            sender.send(all_checkpoints=True)
    except Refusal as refusal:
        return str(refusal), math.inf
    except Exception as failure:  # Each file system raises errors of its own.
        return reason_of(failure), RETRY_SECONDS
    return None, RECORD_SECONDS


def _report(run: RunFolder, earlier: MirrorState, state: MirrorState) -> None:
    """Saves the state for `status`, and logs a trouble as it begins. The supervisor prints the event."""
    state.save(run)
    new = MirrorState(
        url=state.url,
        problem=None if earlier.problem else state.problem,
        undeleted=None if earlier.undeleted else state.undeleted,
    )
    for finding in new.warnings(run, is_running=True):
        log_warning(run, finding)
