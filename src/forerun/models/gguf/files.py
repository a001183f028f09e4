"""Finds a GGUF model's files, on disk or on the Hugging Face hub."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from forerun.errors import ForerunError
from forerun.models.damage import check_not_pointer
from forerun.models.hub import HubRepository, split_parts

_ON_HUB = re.compile(r"([\w-][\w.-]*/[\w.-]+(?:@[\w.-]+)?)(?:/(.+\.gguf)|:([\w.-]+))", re.IGNORECASE)
# Files that are published beside a model: its drafters, and the statistics that it was quantised with.
_COMPANION = re.compile(r"(mtp|eagle3|dflash|dspark|imatrix)[-_.]", re.IGNORECASE)


def is_gguf(name: object) -> bool:
    if not isinstance(name, str | os.PathLike):
        return False
    path = os.path.expanduser(name)  # noqa: PTH111 - pathlib's raises for an unknown user
    if not os.path.isfile(path):  # noqa: PTH113
        if os.path.isdir(path):  # noqa: PTH112
            return False
        return path.lower().endswith(".gguf") or bool(_ON_HUB.fullmatch(path))
    try:
        with Path(path).open("rb") as file:
            return path.lower().endswith(".gguf") or file.read(4) == b"GGUF"
    except OSError:
        return False


def find_files(name: str | os.PathLike[str]) -> list[Path]:
    """Any part of a split set stands for the whole. On the hub a file is OWNER/REPO/FILE.gguf or OWNER/REPO:TYPE."""
    path = os.path.expanduser(name)  # noqa: PTH111
    on_hub = _ON_HUB.fullmatch(path) if isinstance(name, str) and not os.path.lexists(path.partition("/")[0]) else None
    if on_hub:
        repository, filename, kind = on_hub.groups()
        return _from_hub(HubRepository(repository), filename, kind)
    for part in split_parts(path):
        if not os.path.isfile(part):  # noqa: PTH113
            raise ForerunError(f"there is no file {part}")
        check_not_pointer(Path(part))
    return list(map(Path, split_parts(path)))


def _from_hub(hub: HubRepository, filename: str | None, kind: str | None) -> list[Path]:
    if not hub.failure:
        return [hub.download(part) for part in split_parts(_choose(hub.name, hub.files, filename, kind))]
    snapshots = hub.snapshots()
    downloaded = {file for snapshot in snapshots for file in snapshot.files}
    if filename not in downloaded and not (kind and _files_of_kind(downloaded, kind)):
        raise hub.failure
    parts = split_parts(_choose(hub.name, downloaded, filename, kind))
    for snapshot in snapshots:
        if snapshot.files.issuperset(parts):
            hub.announce(snapshot)
            return [snapshot.folder / part for part in parts]
    raise hub.failure


def _choose(repository: str, files: Collection[str], filename: str | None, kind: str | None) -> str:
    if filename in files:
        return str(filename)
    fitting = _files_of_kind(files, kind) if kind else []
    if len(fitting) != 1:
        choices = ", ".join(fitting or _models(files)) or "no GGUF"
        raise ForerunError(f"{repository} has no single file for {filename or kind}: it has {choices}")
    return fitting[0]


def _models(files: Collection[str]) -> list[str]:
    """The first part of each model. A companion counts only in a repository that holds nothing else."""
    firsts = sorted({split_parts(file)[0] for file in files if file.lower().endswith(".gguf") and "mmproj" not in file})
    return [file for file in firsts if not _COMPANION.match(file.rpartition("/")[2])] or firsts


def _files_of_kind(files: Collection[str], kind: str) -> list[str]:
    """An underscore also occurs inside the names of types, so it is tried last as what comes before one."""
    for separator in ("[-./]", "_"):
        pattern = re.compile(rf"(.*{separator})?{re.escape(kind)}(-00001-of-\d+)?\.gguf", re.IGNORECASE)
        fitting = list(filter(pattern.fullmatch, _models(files)))
        if fitting:
            return fitting
    return []
