"""Finding and reading config files: JSON objects that map a batch size to a launch's keywords."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

from tileproof.constraints.errors import InputError
from tileproof.planner.files import PathLike

MAX_FILES = 20_000
MAX_FILE_BYTES = 4 * 2**20

Paths: TypeAlias = PathLike | Iterable[PathLike]


class NotAConfig(InputError):
    """The file is JSON, but of some other kind."""


@dataclass(frozen=True)
class Found:
    path: Path
    folder: Path | None
    """The folder that was searched for it. None where the user named the file itself."""

    @property
    def out_of_scope(self) -> Literal["skipped", "unknown"]:
        """The status of a config that cannot be checked. It does not fail a folder that it only lies in."""
        return "unknown" if self.folder is None else "skipped"

    def is_bystander(self, error: InputError) -> bool:
        """Whether it is some other JSON file that happens to lie in a folder of configs."""
        return isinstance(error, NotAConfig) and self.folder is not None and "=" not in self.path.name


@dataclass(frozen=True)
class ConfigFile:
    document: dict[str, Any]
    notes: tuple[str, ...]
    misencoded: str
    """How it differs from the plain UTF-8 that `json.load(open(path))` takes, if it does."""

    @property
    def entries(self) -> dict[str, Any]:
        """Those under a batch size, and block sizes under any other key, such as "default"."""
        return {
            key: value
            for key, value in self.document.items()
            if is_batch_size(key) or (isinstance(value, dict) and "BLOCK_SIZE_M" in value)
        }


def is_batch_size(key: str) -> bool:
    """Both projects turn every key of a file into a number, in this way."""
    try:
        int(key)
    except ValueError:
        return False
    return True


def find(paths: Paths) -> list[Found]:
    """Each named file, and the JSON files under each named folder, once."""
    found: dict[str, Found] = {}
    for given in paths if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]:
        if not isinstance(given, str | os.PathLike):
            raise InputError(f"expected the path of a file or folder, not {repr(given)[:100]}")
        path = Path(os.path.expanduser(given))
        if not os.path.exists(path):
            raise InputError(f"{path} does not exist")
        for item in _under(path) if path.is_dir() else [Found(path, None)]:
            # A link to a file under another GPU's name is a config of its own.
            found.setdefault(os.path.join(os.path.realpath(item.path.parent), item.path.name), item)
            if len(found) > MAX_FILES:
                raise InputError(f"there are more than {MAX_FILES:,} files, which is the limit for one run")
    if not found:
        raise InputError("found no .json file")
    return list(found.values())


def _under(folder: Path) -> Iterator[Found]:
    def refuse(error: OSError) -> None:
        raise InputError(f"cannot list {error.filename}: {error.strerror}")

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            if name.lower().endswith(".json") and not name.startswith("."):
                yield Found(Path(parent, name), folder)


def read(path: Path) -> ConfigFile:
    try:
        if not path.is_file():
            raise InputError("it is not a regular file")
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"it is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
    notes = []

    def as_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(result := dict(pairs)) < len(pairs):
            repeated = next(key for key, count in Counter(key for key, _ in pairs).items() if count > 1)
            notes.append(f"the key {repeated[:40]!r} is repeated, and only the last one counts")
        return result

    try:
        document = json.loads(data, object_pairs_hook=as_dict)
    except json.JSONDecodeError as error:
        raise InputError(
            f"it is not JSON: {error.msg} at line {error.lineno}, column {error.colno}"
        ) from None
    except UnicodeDecodeError:
        raise InputError("it is not text in UTF-8 or UTF-16") from None
    except (RecursionError, ValueError):
        raise InputError("it is nested too deeply, or has a number of thousands of digits") from None
    encoding = json.detect_encoding(data)
    wrong = {"utf-8": "", "utf-8-sig": "starts with a byte-order mark"}.get(
        encoding, f"is in {encoding.upper()}"
    )
    config = ConfigFile(document if isinstance(document, dict) else {}, tuple(dict.fromkeys(notes)), wrong)
    has_tiles = any(isinstance(entry, dict) and "BLOCK_SIZE_M" in entry for entry in config.entries.values())
    if not has_tiles and not (config.entries and "=" in path.name):
        raise NotAConfig('it has no entry such as "16": {"BLOCK_SIZE_M": 16, ...}')
    return config


def tuned_version(path: Path, config: ConfigFile) -> str | None:
    """vLLM puts the Triton version in the file, SGLang in the folder's name."""
    folder = re.fullmatch(r"triton_(\d+(?:_\d+)+)", path.parent.name)
    version = config.document.get("triton_version") or (folder and folder[1].replace("_", "."))
    return str(version)[:20] if version else None
