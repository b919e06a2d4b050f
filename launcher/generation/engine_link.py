"""The files through which a supervisor and its workers share one vLLM server. It imports no torch."""

from dataclasses import dataclass
from pathlib import Path

from ftlaunch.common.serialization import from_json, read_json, write_json


@dataclass(frozen=True)
class EngineState:
    url: str | None = None
    """None while the server starts. Each start has another."""
    failure: str | None = None
    """Why the supervisor has given up on it."""


@dataclass(frozen=True)
class EngineLink:
    """The supervisor writes the state. Workers read it, and report a server that is stuck."""

    folder: Path
    name: str

    def read(self) -> EngineState:
        try:
            return from_json(EngineState, read_json(self.file("json")))
        except (OSError, ValueError):
            return EngineState()

    def write(self, state: EngineState) -> None:
        self.folder.mkdir(exist_ok=True)
        write_json(self.file("json"), state)

    def report_stuck(self, url: str) -> None:
        self.file("stuck").write_text(url, encoding="utf-8")

    def is_reported_stuck(self, url: str) -> bool:
        return self.file("stuck").exists() and self.file("stuck").read_text(encoding="utf-8") == url

    def note_loaded(self, url: str, version: str) -> None:
        write_json(self.file("loaded"), [url, version])

    def has_loaded(self, url: str, version: str) -> bool:
        return self._loaded() == [url, version]

    def loaded_version(self) -> str:
        """Names the weights that were last given to this engine, or to one that it has replaced."""
        return self._loaded()[1]

    def _loaded(self) -> list[str]:
        return list(read_json(self.file("loaded"))) if self.file("loaded").exists() else ["", ""]

    def file(self, kind: str) -> Path:
        return self.folder / f"{self.name}.{kind}"


def link_of(folder: Path, node: int, number: int) -> EngineLink:
    """Returns the link to one of a node's engines."""
    return EngineLink(folder, f"node-{node}-engine-{number}")
