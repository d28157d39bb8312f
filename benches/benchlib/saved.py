"""Raw results that outlast a run, so that one part of a long benchmark can be measured again alone."""

import json
from typing import Any

from benchlib import WORK
from benchlib.report import hardware


class Saved:
    """JSON values by key. Those from another kind of machine are dropped."""

    def __init__(self, name: str, *, read: bool, write: bool) -> None:
        self.path, self._write = WORK / f"{name}.json", write
        earlier = json.loads(self.path.read_text()) if read and self.path.is_file() else {}
        self._values = earlier if earlier.get("hardware") == hardware() else {"hardware": hardware()}

    def get(self, key: str, default: Any = None) -> Any:
        return self._values.get(key, default)

    def put(self, key: str, value: object) -> None:
        self._values[key] = value
        if self._write:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            # A run that is interrupted must not leave half a file.
            (partial := self.path.with_suffix(".partial")).write_text(json.dumps(self._values, indent=1))
            partial.replace(self.path)
