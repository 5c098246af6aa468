"""The manifest, which lists what a checkpoint holds, with checksums that show whether it is complete."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ds_tp.errors import UserError
from ds_tp.models.lora.record import Lora, Target

FORMAT = 2
MANIFEST = "manifest.json"
WEIGHTS, BUFFERS = "weights", "buffers"


class DamagedCheckpoint(UserError):
    """A checkpoint is incomplete or has been altered. A resume falls back to an older one."""


@dataclass(frozen=True)
class Manifest:
    step: int
    shapes: dict[str, list[int]]  # of the full parameters
    files: dict[str, dict[str, Any]]  # by name: what it `holds` (weights, buffers or a state), its `bytes` and `sha256`
    optimizer: dict[str, Any]  # its `type`, and `counters` such as Adam's step; see `counters_key`
    scheduler: dict[str, Any] | None
    loss_scale: float
    random_states: list[str]  # of torch's CPU generator, in base64, one for each pipeline stage
    metadata: dict[str, Any]
    # Format 1 has none of these.
    buffers: dict[str, list[list[int]]] | None = None  # by name, tp rank and rank in dp x cp: the rank that wrote it
    hf_config: dict[str, Any] | None = None  # of a transformers model
    lora: Lora | None = None  # If there is one, `shapes` and the files hold nothing of the base model.
    base_fingerprint: dict[str, int] | None = None
    loss_scaler: dict[str, float] | None = None  # the state of fp16's dynamic scale

    def files_holding(self, kind: str) -> list[str]:
        return [name for name, file in self.files.items() if file["holds"] == kind]

    @property
    def optimizer_states(self) -> list[str]:
        return sorted({file["holds"] for file in self.files.values()} - {WEIGHTS, BUFFERS})

    def to_json(self) -> str:
        content = {"format": FORMAT, **asdict(self)}
        return json.dumps({**content, "checksum": _checksum(content)}, indent=1) + "\n"


def counters_key(*, in_tower: bool) -> str:
    """Where the manifest's `optimizer` has a parameter's counters. A tower has none before its first image."""
    return "tower_counters" if in_tower else "counters"


def file_name(kind: str, rank: int, number: int = 0) -> str:
    return f"{kind}-{rank:05d}-{number}.safetensors"


def _checksum(content: dict[str, Any]) -> str:
    # The round trip makes every key a string, as it will be when the file is read.
    return hashlib.sha256(json.dumps(json.loads(json.dumps(content)), sort_keys=True).encode()).hexdigest()


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_manifest(directory: Path) -> Manifest:
    path = directory / MANIFEST
    try:
        content = json.loads(path.read_bytes())
        checksum, version = content.pop("checksum"), content["format"]
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedCheckpoint(f"{path} is missing or unreadable ({error}).") from error
    if checksum != _checksum(content):
        raise DamagedCheckpoint(f"{path} has been altered: its checksum differs.")
    if version not in range(1, FORMAT + 1):
        raise UserError(f"{directory} has checkpoint format {version}; this ds_tp reads up to {FORMAT}. Upgrade it.")
    del content["format"]
    if outside := [name for name in content["files"] if Path(name).name != name]:
        raise DamagedCheckpoint(f"{path} names a file outside its folder: {outside[0]}.")
    if lora := content.get("lora"):
        content["lora"] = Lora(**lora | {"targets": {name: Target(**each) for name, each in lora["targets"].items()}})
    return Manifest(**content)


def check_files(directory: Path, manifest: Manifest, names: list[str]) -> None:
    """Check the size and the checksum of each named file."""
    for name in names:
        path, expected = directory / name, manifest.files[name]
        if not path.is_file():
            raise DamagedCheckpoint(f"{path} is missing.")
        if path.stat().st_size != expected["bytes"]:
            raise DamagedCheckpoint(
                f"{path} is truncated or altered: {path.stat().st_size} bytes, not {expected['bytes']}."
            )
        if file_checksum(path) != expected["sha256"]:
            raise DamagedCheckpoint(f"{path} has been altered: its checksum differs.")
