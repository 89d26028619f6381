"""Carries parcels between the key holder's process and its SuperNode, through a private folder."""

import time
import zipfile
from dataclasses import dataclass
from pathlib import Path

from ...files import replacing

_REPORT, _REPLY = "report.zip", "reply.zip"


@dataclass(frozen=True)
class Mailbox:
    folder: Path

    def ask(self, report: dict[str, bytes], timeout: float) -> dict[str, bytes]:
        """The node's side."""
        self._put(_REPORT, report)
        deadline = time.monotonic() + timeout
        while (reply := self._take(_REPLY)) is None:
            if time.monotonic() > deadline or not self.folder.exists():
                raise TimeoutError("The key holder did not answer.")
            time.sleep(0.02)
        return reply

    def report(self) -> dict[str, bytes] | None:
        return self._take(_REPORT)

    def reply(self, parcel: dict[str, bytes]) -> None:
        self._put(_REPLY, parcel)

    def _put(self, name: str, parcel: dict[str, bytes]) -> None:
        with replacing(self.folder / name) as file, zipfile.ZipFile(file, "w") as archive:
            for key, data in parcel.items():
                archive.writestr(key, data)

    def _take(self, name: str) -> dict[str, bytes] | None:
        if not (path := self.folder / name).exists():
            return None
        with zipfile.ZipFile(path) as archive:
            parcel = {key: archive.read(key) for key in archive.namelist()}
        path.unlink()
        return parcel
