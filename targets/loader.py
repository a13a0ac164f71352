"""Finds a target by name, architecture or path, and follows `extends` to a whole record."""

import os
import re
from functools import cache
from pathlib import Path

from tileproof.constraints.errors import InputError, misspelt
from tileproof.targets.files import Document, leaves, overlay, read_document, to_target, with_canonical_names
from tileproof.targets.target import Target

_HERE = Path(__file__).parent
# Words of a driver's device name that do not tell one GPU from another.
_NOISE = re.compile(
    r"nvidia|amd|geforce|tesla|instinct|radeon|gpu|graphics|generation|oam|vf|sxm\d?|hbm\de?"
    r"|blackwell|workstation|edition"
)
_MEMORY = re.compile(r"(\d+)gb?")
# Keys of the built-in files that say how to find a target, and are no part of its record.
_CATALOGUE_KEYS = ("extends", "typical_gpu", "other_gpus", "device", "memory_gb")


@cache
def _builtin(folder: str) -> dict[str, Document]:
    return {path.stem: read_document(path) for path in sorted((_HERE / folder).glob("*.toml"))}


def _architectures() -> dict[str, Document]:
    return {name: document for name, document in _builtin("architectures").items() if "arch" in document}


def _inherited(document: Document) -> Document:
    own = {key: value for key, value in document.items() if key not in _CATALOGUE_KEYS}
    if "extends" not in document:
        return own
    return overlay({**_inherited(_builtin("architectures")[document["extends"]]), "aliases": []}, own)


@cache
def _named(name: str) -> Target:
    """A built-in GPU, or an architecture with the size and rates of its typical GPU."""
    if name in _builtin("gpus"):
        return to_target(_inherited(_builtin("gpus")[name]))
    return _named(_architectures()[name]["typical_gpu"]).model_copy(update={"name": name, "aliases": ()})


def _key(spelling: str) -> tuple[str, int | None]:
    """What all the usual spellings of one GPU or architecture have in common, and the gigabytes if stated."""
    text = re.sub(r"\((r|tm)\)|:(sramecc|xnack)[+-]|(?<=\d)[ _](?=gb\b)", "", spelling.lower()[:200])
    words = [word for word in re.findall(r"[^\W_]+", text) if not _NOISE.fullmatch(word)]
    model = "".join(word for word in words if not _MEMORY.fullmatch(word))
    capability = re.fullmatch(r"(?:sm|compute)(\d+)[af]?", model)
    sizes = (int(size[1]) for word in words if (size := _MEMORY.fullmatch(word)))
    return f"sm{capability[1]}" if capability else model, next(sizes, None)


@cache
def _names_by_key() -> dict[tuple[str, int | None], str]:
    """A board whose name states its memory, such as a100-40gb, is found only where that is stated."""
    names: dict[tuple[str, int | None], str] = {}
    for name, document in (_builtin("gpus") | _architectures()).items():
        is_variant = _key(name)[1] is not None
        for spelling in (name, document.get("device", name), *document.get("aliases", ())):
            model, stated = _key(spelling)
            names |= {(model, size): name for size in document.get("memory_gb", ())}
            if not is_variant and (stated is None or spelling == document.get("device")):
                names[model, None] = name
    return names


def architecture_of(device: str) -> str | None:
    """The architecture of a GPU's name, also for well-known GPUs that are not built in, such as the A30."""
    key = _key(device)[0], None
    if key in _names_by_key():
        return _named(_names_by_key()[key]).arch
    for name, document in _architectures().items():
        if key in map(_key, document.get("other_gpus", ())):
            return name
    return None


def device_name(target: Target) -> str | None:
    """What the driver calls a built-in GPU."""
    name: str | None = _builtin("gpus").get(target.name, {}).get("device")
    return name


def filled_sms(target: Target) -> list[int]:
    """The SMs that clusters of 1, 2, 3 and so on fill. The last entry holds for larger ones too."""
    usual = _inherited(_architectures().get(target.arch, {})).get("limits", {})
    measured = target.limits.cluster_sms or usual.get("cluster_sms", [1])
    return [max(target.sm_count * sms // measured[0], 1) for sms in measured]


def _is_other(model: str, name: str) -> bool:
    """Whether two names have different model numbers of one length, as the H800 and the H200 do."""
    one, other = (sorted(re.findall(r"\d", text)) for text in (model, _key(name)[0]))
    return len(one) == len(other) and one != other


def _by_name(spelling: str) -> Target:
    key = _key(spelling)
    if key in _names_by_key():
        return _named(_names_by_key()[key])
    if arch := architecture_of(spelling):
        hint = f'it has the limits of {arch}, so name that, or write a file with extends = "{arch}"'
    elif meant := misspelt(
        key[0], (name for name in _names_by_key().values() if not _is_other(key[0], name))
    ):
        hint = f"did you mean {meant!r}?"
    else:
        hint = "choose from those that 'tileproof targets' lists, or give a TOML file"
    raise InputError(f"unknown target {repr(spelling)[:100]}; {hint}")


def _is_path(text: str, folder: Path) -> bool:
    if _key(text) in _names_by_key() and not text.startswith((".", "/", "~")):
        return False
    return text.lower().endswith(".toml") or os.sep in text or os.path.isfile(folder / text)


def _extend(base: Target, own: Document) -> Document:
    """`own` over `base`, less what was true only of the base: its aliases, and what a change outdates."""
    inherited = base.model_dump(mode="json", exclude_none=True, exclude={"aliases"})
    before = dict(leaves(inherited))
    changed = [key for key, value in leaves(own) if before.get(key) != value]
    facts = ("sm_count", "features", "instruction_sets", "limits.", "rates.")
    inherited["sources"] |= {key: f"the file of {own['name']}" for key in changed if key.startswith(facts)}
    if "calibration" in own or any(key.startswith(("rates.", "sm_count", "arch")) for key in changed):
        inherited.pop("calibration", None)
    return overlay(inherited, own)


def _from_file(path: Path, extending: tuple[str, ...] = ()) -> Target:
    try:
        own = {"name": path.stem, **with_canonical_names(read_document(path))}
        if os.path.realpath(path) in extending:
            raise InputError("it extends itself")
        base = own.pop("extends", None)
        if base is None:
            return to_target(own)
        if not isinstance(base, str):
            raise InputError(f"extends takes one name or path, not {base!r}")
        if not _is_path(base, path.parent):
            return to_target(_extend(_by_name(base), own))
        chain = (*extending, os.path.realpath(path))
        return to_target(_extend(_from_file(path.parent / os.path.expanduser(base), chain), own))
    except InputError as error:
        raise InputError(f"target file {path}: {error}") from None


def get_target(target: str | os.PathLike[str] | Target) -> Target:
    """A target by a GPU's name in any usual spelling, by architecture, or from a TOML file."""
    if isinstance(target, Target):
        return target
    if isinstance(target, str) and not _is_path(target, Path()):
        return _by_name(target)
    if isinstance(target, str | os.PathLike):
        return _from_file(Path(os.path.expanduser(target)))
    raise InputError(f"a target is a GPU's name, an architecture or a TOML path, not {repr(target)[:100]}")


def list_targets() -> tuple[Target, ...]:
    """The built-in GPUs: NVIDIA's and then AMD's, by architecture."""

    def order(target: Target) -> tuple[bool, int, str, str]:
        return target.vendor != "nvidia", len(target.arch), target.arch, target.name

    return tuple(sorted(map(_named, _builtin("gpus")), key=order))
