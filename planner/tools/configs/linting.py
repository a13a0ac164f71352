"""`lint_configs`: whether each entry of some config files can launch on its GPU."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from tileproof.constraints.errors import InputError
from tileproof.planner.backends.triton.releases import OLDEST, Release, get_release
from tileproof.planner.search.explain.explanation import RuleReport
from tileproof.planner.tools.configs import files
from tileproof.planner.tools.configs.kernels import TunedKernel, read_kind, verdict
from tileproof.planner.tools.configs.keywords import KEYS
from tileproof.planner.tools.configs.names import UNNAMED_AMD_GPU, FileName, read_target, target_of_device
from tileproof.planner.tools.configs.projects import TITLES, Project, project_of, read_project
from tileproof.targets.target import Target

Status: TypeAlias = Literal["invalid", "infeasible", "unknown", "feasible", "skipped"]
_WORST_FIRST: tuple[Status, ...] = ("invalid", "infeasible", "unknown", "feasible")
ANOTHER_KERNEL = "it tunes a kernel that has no rules here"


def worst(statuses: Iterable[Status]) -> Status:
    present = set(statuses)
    return next((status for status in _WORST_FIRST if status in present), "skipped")


def counted(number: int, one: str, many: str) -> str:
    return f"{number:,} {one if number == 1 else many}"


@dataclass(frozen=True)
class EntryReport:
    key: str
    """The batch size, as the file spells it."""
    status: Status
    config: Any
    reason: str = ""
    least_shared_bytes: int | None = None
    most_shared_bytes: int | None = None
    broken: tuple[RuleReport, ...] = ()

    @property
    def exact(self) -> bool:
        return self.least_shared_bytes is not None and self.least_shared_bytes == self.most_shared_bytes

    def __str__(self) -> str:
        config = self.config if isinstance(self.config, dict) else {}
        m, n, k, warps, stages = (str(config.get(key, "?"))[:12] for key in KEYS.values())
        shown = "" if self.status == "invalid" else f" ({m}x{n}x{k}, {warps} warps, {stages} stages)"
        return f"{self.key.strip()}{shown}: {self.status}" + (f": {self.reason}" if self.reason else "")

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "exact": self.exact, "broken": [rule.to_dict() for rule in self.broken]}


@dataclass(frozen=True)
class FileReport:
    path: str
    status: Status
    target: str | None = None
    dtype: str | None = None
    entries: tuple[EntryReport, ...] = ()
    reason: str = ""
    """Why the file as a whole has no verdicts, or cannot be loaded."""
    notes: tuple[str, ...] = ()
    project: Project | None = None

    def __str__(self) -> str:
        head = f"{self.path}: {self.status}" + (f" on {self.target}" if self.target else "")
        lines = [f"{head}: {self.reason}" if self.reason else head]
        lines += [str(entry) for entry in self.entries if entry.status not in ("feasible", "skipped")]
        return "\n  ".join([*lines, *(f"note: {note}" for note in self.notes)])

    def to_dict(self) -> dict[str, Any]:
        return {
            **vars(self),
            "entries": [entry.to_dict() for entry in self.entries],
            "notes": list(self.notes),
        }


@dataclass(frozen=True)
class LintReport:
    """True only where every entry surely fits."""

    files: tuple[FileReport, ...]
    lowering: str = f"triton-{OLDEST}"

    @property
    def status(self) -> Status:
        return worst(file.status for file in self.files)

    @property
    def counts(self) -> dict[str, int]:
        """Entries by status."""
        counts = Counter(entry.status for file in self.files for entry in file.entries)
        return {status: counts[status] for status in _WORST_FIRST[::-1]}

    def __bool__(self) -> bool:
        return self.status == "feasible"

    def __str__(self) -> str:
        lines = [str(file) for file in self.files if file.status not in ("feasible", "skipped") or file.notes]
        entries = counted(sum(self.counts.values()), "entry", "entries")
        size = f"{entries} in {counted(len(self.files), 'file', 'files')}"
        parts = [f"{number:,} {status}" for status, number in self.counts.items() if number]
        if unloadable := sum(bool(file.entries and file.reason) for file in self.files):
            parts.append(f"{counted(unloadable, 'file', 'files')} cannot be loaded")
        if unread := sum(not file.entries for file in self.files):
            parts.append(f"{counted(unread, 'file', 'files')} not checked (--json says why)")
        return "\n".join([*lines, f"{size} [{self.lowering}]: {', '.join(parts)}"])

    def to_dict(self) -> dict[str, Any]:
        described = [file.to_dict() for file in self.files]
        return {"status": self.status, "lowering": self.lowering, "counts": self.counts, "files": described}


def lint_configs(
    paths: files.Paths,
    *,
    target: str | Target | None = None,
    dtype: str | None = None,
    lowering: str = "triton",
    project: str | None = None,
) -> LintReport:
    """Checks config files, and folders of them, against the GPU and the type that each file's name states.

    `target`, `dtype` (such as "fp8_w8a8") and `project` ("vllm" or "sglang") override what a file suggests.
    `lowering` may name a version, such as "triton-3.8". A file or an entry that cannot be read is reported as
    "invalid", and the rest go on.
    """
    chosen, release = None if target is None else read_target(target), get_release(lowering)
    read_kind(dtype)
    settings = chosen, dtype, release, read_project(project)
    report = LintReport(tuple(_lint_file(found, *settings) for found in files.find(paths)), release.name)
    if report.status == "skipped":
        raise InputError(
            f"none of the .json files is a config to check; of the first, {report.files[0].reason}"
        )
    return report


def _lint_file(
    found: files.Found, target: Target | None, dtype: str | None, release: Release, project: Project | None
) -> FileReport:
    name, path = FileName.of(found.path), str(found.path)
    device, dtype, notes = name.setting("device_name"), dtype or name.setting("dtype"), []
    if target is None and device:
        target = target_of_device(device)
        if target and device == UNNAMED_AMD_GPU:
            notes.append(
                f"{device} names no GPU, so it is taken for {target.name}; give a target for another"
            )
    if name.is_for_another_kernel:
        return FileReport(path, found.out_of_scope, target.name if target else None, reason=ANOTHER_KERNEL)
    try:
        config = files.read(found.path)
    except InputError as error:
        return FileReport(path, "skipped" if found.is_bystander(error) else "invalid", reason=str(error))
    if target is None:
        problem = f"the device {device} is not known" if device else "its name states no device"
        status: Status = found.out_of_scope if str(device).startswith("Intel") else "unknown"
        return FileReport(path, status, dtype=dtype, reason=f"{problem}; give a target")
    try:
        kernel = TunedKernel.of(name, project or project_of(found.path, config), target, release, dtype)
    except InputError as error:
        return FileReport(path, "unknown", target.name, dtype, reason=str(error))
    entries = tuple(lint_entry(kernel, key, entry) for key, entry in config.entries.items())
    status = worst(["feasible", *(entry.status for entry in entries)])
    notes += config.notes
    version = files.tuned_version(found.path, config)
    if status == "infeasible" and version and version.split(".")[:2] != release.version.split("."):
        notes.append(
            f"it was tuned with Triton {version}, which may allocate differently from {release.version}"
        )
    if crash := "; ".join(load_failures(kernel, config)):
        status = worst([status, "infeasible"])
    return FileReport(
        path, status, target.name, dtype or "bf16", entries, crash, tuple(notes), kernel.project
    )


def load_failures(kernel: TunedKernel, config: files.ConfigFile) -> dict[str, str]:
    """Each reason why the project's loader raises on the file, so that no entry launches, and what `port` does."""
    cannot, found = f"{TITLES[kernel.project]} cannot load a file", {}
    if config.misencoded:
        found[f"{cannot} that {config.misencoded}, only plain UTF-8"] = "the ported file is plain UTF-8"
    if named := ", ".join(key or '""' for key in kernel.unloadable_keys(config.document))[:200]:
        found[f"{cannot} with keys that are not batch sizes: {named}"] = "they are dropped"
    return found


def lint_entry(kernel: TunedKernel, key: str, entry: Any) -> EntryReport:
    if reason := kernel.why_unused(entry):
        return EntryReport(key, "skipped", entry, reason)
    try:
        schedule = kernel.schedule(entry)
    except InputError as error:
        return EntryReport(key, "invalid", entry, str(error))
    faults = [
        f"{TITLES[kernel.project]}'s launch {verb} {', '.join(keys)[:200]}"
        for verb, keys in (("needs", kernel.missing_keys(entry)), ("refuses", kernel.refused_keys(entry)))
        if keys
    ]
    if not files.is_batch_size(key):
        faults.append("its key is not a batch size")
    if len(schedule) < len(KEYS):
        return EntryReport(key, "infeasible", entry, "; ".join(faults))
    if not faults and (unmodelled := kernel.unmodelled_keys(entry)):
        return EntryReport(key, "unknown", entry, f"the rules do not cover its {', '.join(unmodelled)}")
    judged = verdict(kernel.model(entry), tuple(schedule.items()))
    least, most = judged.least_shared_bytes, judged.most_shared_bytes
    reasons = [_worded(rule, least, most) for rule in judged.broken]
    if most is None and not reasons:
        reasons = ["a value is larger than the rules cover"]
    status: Status = "infeasible" if faults else judged.status
    return EntryReport(key, status, entry, "; ".join(faults + reasons), least, most, judged.broken)


def _worded(rule: RuleReport, least: int, most: int | None) -> str:
    if rule.id == "shared_memory_bound":
        return f"needs {least:,} to {rule.needed:,} shared bytes, the limit is {rule.available:,}"
    if rule.id == "shared_memory":
        return f"needs {'' if least == most else 'at least '}{least:,} shared bytes, the limit is {rule.available:,}"
    if key := KEYS.get(rule.id.removesuffix("_power_of_two")):
        return f"{key} = {rule.detail}"
    if rule.needed is not None:
        return f"{rule.sentence.rstrip('.')} (needs {rule.needed:,} {rule.unit}, has {rule.available:,})"
    return rule.detail or rule.sentence.rstrip(".")
