"""`port_configs`: the nearest configs that surely fit another GPU, in files of the same format."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tileproof.constraints.errors import InputError
from tileproof.planner.backends.triton.dialect import backend
from tileproof.planner.backends.triton.releases import OLDEST, Release, get_release
from tileproof.planner.files import PathLike, replace_file
from tileproof.planner.tools.configs import files
from tileproof.planner.tools.configs.kernels import TunedKernel, read_kind
from tileproof.planner.tools.configs.keywords import AMD_KEYS, FILLED_IN, KEYS
from tileproof.planner.tools.configs.linting import (
    ANOTHER_KERNEL,
    Status,
    counted,
    lint_entry,
    load_failures,
    worst,
)
from tileproof.planner.tools.configs.names import FileName, device_name, read_target, target_of_device
from tileproof.planner.tools.configs.nearest import nearest_fit
from tileproof.planner.tools.configs.projects import Project, looked_up, project_of, read_project
from tileproof.targets.target import Target


@dataclass(frozen=True)
class PortedEntry:
    key: str
    status: Status
    """Of the entry as it is written."""
    changes: Mapping[str, tuple[Any, Any]] = field(default_factory=dict)
    """Each key's value before and after. None stands for no such key."""
    reason: str = ""
    """What was wrong with it on the target."""

    def __str__(self) -> str:
        changed = ", ".join(
            f"{key} dropped" if new is None else f"{key} {'unset' if old is None else old} -> {new}"
            for key, (old, new) in self.changes.items()
        )
        return f"{self.key.strip()}: {changed or self.status}" + (f" ({self.reason})" if self.reason else "")

    def to_dict(self) -> dict[str, Any]:
        return {
            **vars(self),
            "changes": {key: {"from": old, "to": new} for key, (old, new) in self.changes.items()},
        }


@dataclass(frozen=True)
class PortedFile:
    path: str
    status: Status
    output: str | None = None
    """None where nothing was written."""
    entries: tuple[PortedEntry, ...] = ()
    reason: str = ""
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        head = (
            f"{self.path} -> {self.output}" if self.output else f"{self.path}: {self.status}: {self.reason}"
        )
        lines = [
            str(entry)
            for entry in self.entries
            if entry.changes or entry.status not in ("feasible", "skipped")
        ]
        return "\n  ".join([head, *lines, *(f"note: {note}" for note in self.notes)])

    def to_dict(self) -> dict[str, Any]:
        return {
            **vars(self),
            "entries": [entry.to_dict() for entry in self.entries],
            "notes": list(self.notes),
        }


@dataclass(frozen=True)
class PortReport:
    """True only where every file that was to be written is written, and surely fits."""

    target: str
    files: tuple[PortedFile, ...]
    lowering: str = f"triton-{OLDEST}"

    @property
    def status(self) -> Status:
        return worst(file.status for file in self.files)

    def __bool__(self) -> bool:
        return self.status == "feasible"

    def __str__(self) -> str:
        written = [file for file in self.files if file.output]
        entries = [entry for file in written for entry in file.entries]
        changed = f"{sum(bool(entry.changes) for entry in entries):,} of {counted(len(entries), 'entry', 'entries')}"
        count = counted(len(written), "file", "files")
        summary = f"wrote {count} for {self.target} [{self.lowering}], {changed} changed"
        return "\n".join([*map(str, self.files), summary])

    def to_dict(self) -> dict[str, Any]:
        described = [file.to_dict() for file in self.files]
        return {"status": self.status, "target": self.target, "lowering": self.lowering, "files": described}


@dataclass(frozen=True)
class _Job:
    target: Target
    dtype: str | None
    overwrite: bool
    drop_amd_keys: bool
    release: Release


def port_configs(
    paths: files.Paths,
    to: str | Target,
    *,
    out: PathLike | None = None,
    dtype: str | None = None,
    overwrite: bool = False,
    drop_amd_keys: bool = False,
    lowering: str = "triton",
    project: str | None = None,
) -> PortReport:
    """Writes each file again under the name that `to` looks for, changing only the entries that may not fit.

    `out` is a folder, or for one file a name that ends in .json; by default a file goes beside its input.
    An input is never replaced, and any other file only with `overwrite`. Keys that the loader or the launch would
    refuse are dropped, and with `drop_amd_keys` so are those that only AMD takes. `lowering` and `project` are as
    for `lint_configs`.
    """
    job = _Job(read_target(to), dtype, overwrite, drop_amd_keys, get_release(lowering))
    backend(job.target)
    read_kind(dtype)
    inputs = files.find(paths)
    identities = {_identity(found.path) for found in inputs} - {None}
    device, stated = device_name(to, job.target), read_project(project)
    results: dict[files.Found, PortedFile] = {}
    sources: dict[str, Path] = {}
    # Several GPUs' files may map to one name. The most similar GPU's is ported.
    for found in sorted(inputs, key=lambda found: _dissimilarity(found.path, job.target)):
        path, name = str(found.path), FileName.of(found.path)
        if name.is_for_another_kernel:
            results[found] = PortedFile(path, found.out_of_scope, reason=ANOTHER_KERNEL)
            continue
        try:
            config = files.read(found.path)
        except InputError as error:
            results[found] = PortedFile(
                path, "skipped" if found.is_bystander(error) else "invalid", reason=str(error)
            )
            continue
        owner = stated or project_of(found.path, config)
        output = _output(found, looked_up(owner, name, device), out, len(inputs))
        if _identity(output) in identities:
            reason = f"{output} is an input, which is never overwritten; give another place with --output"
            results[found] = PortedFile(path, "skipped", reason=reason)
        elif source := sources.get(os.path.realpath(output)):
            results[found] = PortedFile(path, "skipped", reason=f"{output} is ported from {source}")
        else:
            results[found] = _port_file(found, config, owner, output, job)
            if results[found].output:
                sources[os.path.realpath(output)] = found.path
    report = PortReport(job.target.name, tuple(results[found] for found in inputs), job.release.name)
    if report.status == "skipped":
        raise InputError(f"nothing to port: {report.files[0].reason}")
    return report


def _identity(path: Path) -> tuple[int, int] | None:
    """The same for all the names and links of one file."""
    try:
        status = os.stat(os.path.realpath(path))  # also through folders that are yet to be made
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _dissimilarity(path: Path, target: Target) -> tuple[bool, bool]:
    source = target_of_device(FileName.of(path).setting("device_name") or "")
    return (True, True) if source is None else (source.vendor != target.vendor, source.arch != target.arch)


def _output(found: files.Found, name: str, out: PathLike | None, count: int) -> Path:
    if out is None:
        return found.path.with_name(name)
    place = Path(os.path.expanduser(out))
    if place.suffix.lower() != ".json" or os.path.isdir(place):
        return place / found.path.parent.relative_to(found.folder or found.path.parent) / name
    if count > 1:
        raise InputError(f"{count:,} files cannot all be written to {place}; give a folder")
    return place


def _port_file(
    found: files.Found, config: files.ConfigFile, project: Project, output: Path, job: _Job
) -> PortedFile:
    name, path = FileName.of(found.path), str(found.path)
    try:
        kernel = TunedKernel.of(name, project, job.target, job.release, job.dtype or name.setting("dtype"))
    except InputError as error:
        return PortedFile(path, "unknown", reason=str(error))
    entries = tuple(_port_entry(kernel, key, entry, job) for key, entry in config.entries.items())
    status = worst(["feasible", *(entry.status for entry in entries)])
    if status in ("invalid", "infeasible"):
        failed = next(entry for entry in entries if entry.status == status)
        return PortedFile(path, status, reason=f"nothing was written, as entry {failed.key}: {failed.reason}")
    if not any(files.is_batch_size(entry.key) for entry in entries):
        return PortedFile(path, "infeasible", reason="nothing was written, as no key is a batch size")
    notes = [*config.notes, *map("; ".join, load_failures(kernel, config).items())]
    for entry in entries:
        keywords = config.document[entry.key]
        for key, (_, new) in entry.changes.items():
            if new is None:
                del keywords[key]
            else:
                keywords[key] = new
    for key in kernel.unloadable_keys(config.document):
        del config.document[key]
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        if os.path.lexists(output) and not job.overwrite:
            return PortedFile(path, "invalid", reason=f"{output} exists; --overwrite replaces it")
        replace_file(output, f"{json.dumps(config.document, indent=4)}\n".encode())
    except FileExistsError:
        return PortedFile(path, "invalid", reason=f"cannot write {output}: its folder's name is a file's")
    except OSError as error:
        return PortedFile(path, "invalid", reason=f"cannot write {output}: {error.strerror}")
    if FileName.of(output).setting("device_name") == job.target.name:
        notes.append(
            f"vLLM and SGLang look for the driver's name of a GPU, not {job.target.name}; rename the file"
        )
    return PortedFile(path, status, str(output), entries, notes=tuple(notes))


def _port_entry(kernel: TunedKernel, key: str, entry: Any, job: _Job) -> PortedEntry:
    if not files.is_batch_size(key):
        removed = {name: (value, None) for name, value in entry.items()}
        return PortedEntry(key, "skipped", removed, "its key is not a batch size")
    before = lint_entry(kernel, key, entry)
    if before.status in ("invalid", "skipped"):
        return PortedEntry(key, before.status, reason=before.reason)
    dropped = [*kernel.refused_keys(entry), *kernel.unmodelled_keys(entry), *(AMD_KEYS * job.drop_amd_keys)]
    if entry.get("USE_TMA") and not job.target.has("tma"):  # which would only cost the pipeline
        dropped.append("USE_TMA")
    ported = {name: value for name, value in entry.items() if name not in dropped}
    for name in kernel.refused_keys(ported):  # which only a dropped key made acceptable
        del ported[name]
    tuned = kernel.schedule(ported)
    defaults = FILLED_IN | {KEYS[name]: value for name, value in tuned.items()}
    ported |= {name: defaults[name] for name in kernel.missing_keys(ported) if name in defaults}
    if len(tuned) < len(KEYS):
        return PortedEntry(key, "infeasible", reason=before.reason)
    if (unfit := lint_entry(kernel, key, ported)).status != "feasible":
        nearest = nearest_fit(kernel, kernel.model(ported), tuple(tuned.items()))
        if nearest is None:
            return PortedEntry(key, "infeasible", reason=unfit.reason)
        moved = [name for name in KEYS if nearest[name] != tuned[name]]
        if {"tile_n", "tile_k"} & set(moved):  # vLLM chooses the two together, or neither
            moved += [name for name in ("tile_n", "tile_k") if KEYS[name] not in entry]
        ported |= {KEYS[name]: nearest[name] for name in moved}
    changes = {
        name: (entry.get(name), ported.get(name))
        for name in {**ported, **entry}
        if name not in entry or name not in ported or entry[name] is not ported[name]
    }
    return PortedEntry(key, "feasible", changes, before.reason)
