"""`data.split` with a slice, as in `train[:20%]`. It means what it does in `datasets`."""

import re
from dataclasses import dataclass

from ftlaunch.findings import refuse

_SLICED = re.compile(r"([^\[\]+]*)\[(-?\d[\d_]*%?)?:(-?\d[\d_]*%?)?\]")


@dataclass(frozen=True)
class Slice:
    start: str | None
    stop: str | None

    def of(self, rows: int) -> range:
        def place(edge: str | None) -> int | None:
            if edge is None:
                return None
            number = int(edge.rstrip("%").replace("_", ""))
            return round(number * rows / 100) + (rows if number < 0 else 0) if edge.endswith("%") else number

        return range(rows)[place(self.start) : place(self.stop)]


def parse_split(setting: str | None) -> tuple[str | None, Slice | None]:
    """Returns the split's name and its slice, each where there is one."""
    if not setting or not re.search(r"[\[\]+%]", setting):
        return setting, None
    match = _SLICED.fullmatch(setting.replace(" ", ""))
    edges = [edge for edge in match.groups()[1:] if edge and edge.endswith("%")] if match else []
    if not match or any(abs(int(edge[:-1].replace("_", ""))) > 100 for edge in edges):
        fix = "write a name and one slice, as in train[:20%] or train[100:500]; data.sources joins several"
        raise refuse("data_split", f'data.split "{setting}" is not a split or a slice of one', fix)
    return match[1] or None, Slice(match[2], match[3])
