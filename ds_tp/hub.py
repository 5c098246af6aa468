"""Finding a model's files on this node, and downloading missing ones. Each function takes a folder or a hub name.

huggingface_hub and transformers ask the hub about every file, at every start, on every rank. Here, only one of the
processes that share a cache asks, only for missing files, and at the revision that is already cached.
"""

import glob
import json
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from ds_tp.errors import UserError

TOKENIZER_FILES = (
    *("*token*.json", "vocab*", "merges*", "*.model", "*.tiktoken", "tekken.json"),
    *("chat_template*", "*templates/*"),
)
_ALL_TOKENIZER_FILES = (*TOKENIZER_FILES, "tokenizer.model.*")  # Mistral's own library reads these
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_CONFIG, _GENERATION_CONFIG = "config.json", "generation_config.json"
# In transformers' order of preference: each format as one file, and as the index of its shards.
_WEIGHTS = [(file, f"{file}.index.json") for file in ("model.safetensors", "pytorch_model.bin")]
_TOKENIZER_BASICS = ("tokenizer_config.json", "tokenizer.json", _CONFIG)
_RETRIES = 5
_TRANSIENT_STATUSES = (408, 429, *range(500, 600))


def local_folder(name: str) -> Path | None:
    """Return the folder itself, or the cached snapshot of a hub model, if there is one. Nothing is downloaded."""
    if (path := Path(name).expanduser()).exists():
        return path
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # not a hub name either
        for file in _TOKENIZER_BASICS:
            if isinstance(found := try_to_load_from_cache(name, file), str):
                return Path(found).parent
    return None


def absolute_name(name: str) -> str:
    """Return a name for the model that works from any working directory."""
    return str(path.resolve()) if name and (path := Path(name).expanduser()).is_dir() else name


def config_folder(name: str) -> Path:
    return _fetch(name, [_CONFIG])


def tokenizer_folder(name: str) -> Path:
    # Many repositories lack one of these files, and a cache filled by other tools may not record that.
    if (folder := local_folder(name)) and (folder / _TOKENIZER_BASICS[0]).is_file():
        with suppress(UserError):
            _fetch(name, _TOKENIZER_BASICS, _ALL_TOKENIZER_FILES, retries=0)
        return folder
    return _fetch(name, _TOKENIZER_BASICS, _ALL_TOKENIZER_FILES)


def tokenizer_files(name: str) -> dict[str, Path]:
    """Return the tokenizer's files on this node, keyed by their path within the model's folder."""
    if (folder := local_folder(name)) is None:
        return {}
    found = {path for pattern in _ALL_TOKENIZER_FILES for path in folder.glob(pattern) if path.is_file()}
    return {str(path.relative_to(folder)): path for path in sorted(found)}


def processor_files(name: str, *, download: bool = False) -> list[Path]:
    """Return the processor's files on this node. With `download`, fetch them first if the cache has none."""
    if (folder := local_folder(name)) is None:
        return []
    if download and not processor_files(name):
        with suppress(UserError):
            _fetch(name, _PROCESSOR_FILES, retries=0)
    return [folder / file for file in _PROCESSOR_FILES if (folder / file).is_file()]


def generation_config(name: str) -> Path | None:
    folder = config_folder(name)
    if not has_weights(folder):  # otherwise it was downloaded along with the weights
        _fetch(name, [_GENERATION_CONFIG])
    return folder / _GENERATION_CONFIG if (folder / _GENERATION_CONFIG).is_file() else None


def weight_files(name: str) -> list[Path]:
    """Return the weight files that transformers would load, downloading them if needed. There may be none."""
    folder = config_folder(name)
    for single, index in _WEIGHTS:
        if not has_weights(folder):
            _fetch(name, [single, index], companions=[_GENERATION_CONFIG, *_PROCESSOR_FILES])
        if (folder / single).is_file():
            return [folder / single]
        if (folder / index).is_file():
            try:
                shards = sorted(set(json.loads((folder / index).read_bytes())["weight_map"].values()))
            except (OSError, ValueError, KeyError) as error:
                raise UserError(f"{folder / index} cannot be read: {error!r}") from error
            _fetch(name, shards)
            return [folder / shard for shard in shards]
    return []


def has_weights(folder: Path) -> bool:
    return any((folder / file).is_file() for files in _WEIGHTS for file in files)


def _fetch(name: str, files: Sequence[str], companions: Sequence[str] = (), retries: int = _RETRIES) -> Path:
    """Download the missing `files` that the model has, and return its folder.

    Any files that match the patterns in `companions` are downloaded along with them.
    """
    if (path := Path(name).expanduser()).exists():
        return path
    from huggingface_hub import constants, is_offline_mode

    from ds_tp.locks import acquire_lock

    if (missing := _missing(name, files)) and not is_offline_mode():
        lock = Path(constants.HF_HUB_CACHE, ".locks", f"ds_tp--{name.replace('/', '--')}.lock")
        try:
            with acquire_lock(lock):
                if _missing(name, files):  # another process may have fetched them meanwhile
                    _download(name, files, companions, retries)
        except Exception as error:  # the hub's errors and its HTTP client's have no common base
            raise UserError(
                f"{name!r} is not a local folder, and its {missing[0]} is not in {constants.HF_HUB_CACHE} and could "
                f"not be downloaded: {' '.join(str(error).split())}\n{_advice(error)}For a node with no network, run "
                f"`hf download {name}` into the same cache; HF_HUB_OFFLINE=1 uses the cache as it is."
            ) from error
    if (folder := local_folder(name)) is None:
        where = f"{constants.HF_HUB_CACHE} (HF_HUB_OFFLINE is set)" if is_offline_mode() else "its hub repository"
        raise UserError(f"{name!r} is not a local folder, and has no {files[0]} in {where}.")
    return folder


def _missing(name: str, files: Sequence[str]) -> list[str]:
    """Return the files that are neither cached nor known to be absent from the repository."""
    from huggingface_hub import try_to_load_from_cache

    try:
        return [file for file in files if try_to_load_from_cache(name, file) is None]
    except ValueError as error:
        raise UserError(f"{name!r} is neither a folder nor a hub name.") from error


def _download(name: str, files: Sequence[str], companions: Sequence[str], retries: int) -> None:
    revision = folder.name if (folder := local_folder(name)) else None
    listed = _list_files(name, revision, retries)
    wanted = {file for file in listed for pattern in companions if _matches(file, pattern)}
    # `files` come last, so that their presence shows that the companions arrived, even after an interruption.
    for batch in filter(None, (wanted - set(files), listed & set(files))):
        folder = _download_batch(name, revision, batch, retries)
        revision = folder.name
    if folder:
        # Record the absent files as huggingface_hub does. Requesting them would do so too, but not on all mirrors.
        (lacking := folder.parents[1] / ".no_exist" / folder.name).mkdir(parents=True, exist_ok=True)
        for file in set(files) - listed:
            (lacking / Path(file).name).touch()


def _list_files(name: str, revision: str | None, retries: int) -> set[str]:
    """List the repository's files. Unlike `model_info`, this retries, logs each retry and obeys rate limits."""
    from huggingface_hub import constants
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

    response = http_backoff(
        "GET",
        f"{constants.ENDPOINT}/api/models/{name}" + (f"/revision/{revision}" if revision else ""),
        max_retries=retries,
        retry_on_status_codes=_TRANSIENT_STATUSES,
        headers=build_hf_headers(),
        timeout=constants.HF_HUB_ETAG_TIMEOUT,
    )
    hf_raise_for_status(response)
    return {sibling["rfilename"] for sibling in response.json().get("siblings") or ()}


def _download_batch(name: str, revision: str | None, files: set[str], retries: int) -> Path:
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=[*map(glob.escape, files)]))
        if absent := [file for file in files if not (folder / file).is_file()]:  # an outage raises no error here
            raise OSError(f"{absent[0]} did not arrive.")
    except Exception as error:
        if not retries or _status(error) not in (None, *_TRANSIENT_STATUSES):
            raise
        # snapshot_download does not retry all its requests. This call does, and returns once the hub answers again.
        _list_files(name, revision, retries)
        return _download_batch(name, revision, files, retries // 2)
    return folder


def _status(error: BaseException | None) -> int | None:
    """Return the status code of the HTTP response that caused an error, if there was one."""
    if error is None:
        return None
    return getattr(getattr(error, "response", None), "status_code", None) or _status(error.__cause__)


def _advice(error: Exception) -> str:
    if (status := _status(error)) == 429:
        return "The hub kept limiting the rate of requests. Try again later; with HF_TOKEN set, its limits are higher. "
    if status in _TRANSIENT_STATUSES:
        return "The hub kept failing. Try again later. "
    return "Check the name and HF_TOKEN. " if status else ""


def _matches(file: str, pattern: str) -> bool:
    """Match as a glob does, where `*` stays within a folder, to skip extra copies such as those in onnx/."""
    return fnmatch(file, pattern) and file.count("/") == pattern.count("/")
