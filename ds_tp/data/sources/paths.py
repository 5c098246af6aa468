"""Finding the files, or the `datasets` data set, that `data.path` names."""

import glob
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from pathlib import Path

from ds_tp.data.cache.entries import is_cached
from ds_tp.data.encode.shapes import shapes_by_rank
from ds_tp.data.sources.row import Row
from ds_tp.data.sources.textfile import DECOMPRESSORS, holds_array, json_rows, json_values, read_blocks
from ds_tp.errors import UserError

FLAT = (".npy", ".bin")
_TEXT = (".txt", ".jsonl", ".ndjson", ".json")
_BINARY = (".parquet", *FLAT)
_ONE_OBJECT = re.compile(r"\s*\{ *\n(?!.*\n\{).*", re.DOTALL)  # spread over lines, with no second one after it
_HF = re.compile(r"hf:([^:@]+)(?::([^@]+))?(?:@(.+))?")


@dataclass(frozen=True)
class HfSource:
    """A data set of the `datasets` library: on the hub, or in a local folder."""

    name: str
    config: str | None = None
    split: str = "train"
    revision: str | None = None  # a commit on the hub

    def __str__(self) -> str:
        return f"hf:{self.name}{f':{self.config}' if self.config else ''}@{self.split}"

    def is_saved(self) -> bool:
        """Whether `save_to_disk` wrote it."""
        folder = Path(self.name)
        return (folder / "dataset_dict.json").is_file() or all(
            (folder / name).is_file() for name in ("state.json", "dataset_info.json")
        )


Source = Path | HfSource


def find_sources(
    spec: str,
    is_read: Callable[[Path], bool] | None = None,
    held_out: Collection[Source] = (),
    text_field: str | None = None,
) -> tuple[list[Source], list[str]]:
    """Return the sources that `spec` names, in order, and notices about any files that were skipped.

    In a folder with other training data, a .json file is skipped as metadata. Files in `held_out` (resolved paths) are
    returned too, but do not count as other training data. If `text_field` is given, a .json file with any row that can
    be trained on is kept.
    """
    if spec.startswith("hf:"):
        if not (match := _HF.fullmatch(spec)):
            raise UserError(f"The data path {spec!r} must have the form hf:NAME[:CONFIG][@SPLIT].")
        return [HfSource(str(Path(match[1]).expanduser()), match[2], match[3] or "train")], []
    path = Path(spec).expanduser()
    if (saved := HfSource(str(path))).is_saved():
        return [saved], []
    # Megatron names its pair of files by their common prefix.
    files = _files_at(path) if path.exists() else _matching(str(path)) or _matching(f"{path}.idx")
    if not files:
        raise UserError(f"No file matches the data path {spec!r} (the working folder is {Path.cwd()}).")
    files = sorted({_bin_for_index(file) for file in files})
    used = [file for file in files if _is_known(file) and (is_read is None or is_read(file))]
    if path.is_dir():
        kept = set(_without_metadata(used, held_out))
        if text_field and not any(kind(file) in FLAT for file in kept):
            kept.update(file for file in set(used) - kept if _has_data(file, text_field))
        used = sorted(kept)
    if not used:
        raise UserError(
            f"{files[0]} is of an unknown kind. The name of a data file ends in {', '.join(_BINARY)} or "
            f"{', '.join(_TEXT)}. The latter may be compressed, as {', '.join(DECOMPRESSORS)}."
        )
    training = [file for file in used if not held_out or file.resolve() not in held_out] or used
    if len({kind(file) in FLAT for file in training}) > 1:
        raise UserError(f"{spec} mixes token files (.npy, .bin) with other data. Pick one kind with a glob.")
    skipped = sorted(set(files) - set(used))
    notices = [f"Files of an unknown kind, left out: {len(skipped):,}, such as {skipped[0]}."] if skipped else []
    with suppress(UserError):  # A file that is not used need not be readable.
        if array := next((file for file in skipped if file.suffix.lower() == ".json" and holds_array(file)), None):
            notices.append(f"{array} was taken for metadata. If it holds rows, name the files with a glob.")
    return list(used), notices


def _without_metadata(files: list[Path], held_out: Collection[Source]) -> list[Path]:
    """Drop the .json files if there is other training data, since they are then usually its metadata."""
    others = [file for file in files if file.suffix.lower() != ".json"]
    if others and all(file.resolve() in held_out for file in others):
        return [file for file in files if file.suffix.lower() != ".json" or _holds_rows(file)]
    return others or files


def _holds_rows(file: Path) -> bool:
    """Whether a JSON file holds an array or several lines of rows. Metadata is a single object."""
    with suppress(UserError):
        return holds_array(file) or len(list(islice(json_rows(file, lambda _: None), 2))) == 2
    return False


def _has_data(file: Path, text_field: str) -> bool:
    """Whether any row has a known shape. An invalid file that seems to have one counts, so that reading reports it."""
    if not _names_a_shape(file, text_field):
        return False
    try:
        return any(_has_shape(row, text_field) for row in json_values(file, lambda _: None))
    except UserError:  # One indented object is not valid JSON lines, but it is the usual form of metadata.
        return not _ONE_OBJECT.fullmatch(next(read_blocks(file, lambda _: None)))


def _names_a_shape(file: Path, text_field: str) -> bool:
    """Whether the file's text has the key of any shape. This is much quicker than parsing it."""
    keys = [f'"{shape[-1]}"' for shape in shapes_by_rank(text_field)]
    with suppress(UserError):  # It is not text.
        blocks = map("".join, pairwise(chain([""], read_blocks(file, lambda _: None))))
        return any(key in block for block in blocks for key in keys) or not text_field.isascii()  # it may be escaped
    return False


def _has_shape(row: Row, text_field: str) -> bool:
    return isinstance(row.fields, dict) and any(set(shape) <= row.fields.keys() for shape in shapes_by_rank(text_field))


def kind(source: Source) -> str:
    """Return the suffix that says how to read a file, ignoring compression, or "hf" for a data set."""
    if isinstance(source, HfSource):
        return "hf"
    return (source.with_suffix("") if source.suffix.lower() in DECOMPRESSORS else source).suffix.lower()


def index_of(path: Path) -> Path | None:
    """Return the .idx file of a .bin file, if both exist."""
    return index if path.suffix == ".bin" and (index := path.with_suffix(".idx")).is_file() and path.is_file() else None


def _bin_for_index(file: Path) -> Path:
    """Return the .bin file for a .idx file. Any other file is returned unchanged."""
    return file.with_suffix(".bin") if file.suffix == ".idx" and index_of(file.with_suffix(".bin")) else file


def _is_known(file: Path) -> bool:
    return kind(file) in _TEXT or file.suffix.lower() in _BINARY


def stamp(source: Source) -> list[object]:
    """Return JSON values that change when the source does, without reading it."""
    if isinstance(source, HfSource):
        return [str(source), *filter(None, [source.revision]), *map(stamp, _files_at(Path(source.name)))]
    status = source.stat()
    # The change time catches an edit that keeps the size and restores the modification time, as `cp -p` can.
    return [str(source.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _files_at(path: Path) -> list[Path]:
    return [path] if path.is_file() else _matching(f"{glob.escape(str(path))}/**")


def _matching(pattern: str) -> list[Path]:
    # Unlike Path.glob, this takes absolute patterns and passes over hidden files.
    paths = map(Path, glob.glob(pattern, recursive=True))  # noqa: PTH207
    return sorted(path for path in paths if path.is_file() and not is_cached(path))
