"""Opening the data set that a config describes, through the token cache."""

from contextlib import suppress
from pathlib import Path

from ds_tp.config import DataConfig
from ds_tp.data.cache import format1, format2
from ds_tp.data.cache.entries import FORMAT, Cache, publish
from ds_tp.data.cache.store import read_corpus, write_corpus
from ds_tp.data.corpus import Corpus
from ds_tp.data.dataset import Concatenation, Dataset, Mixture
from ds_tp.data.encode.rows import RowEncoder
from ds_tp.data.encode.shapes import check_trainable
from ds_tp.data.encode.tokenizer import LazyTokenizer
from ds_tp.data.progress import progress_bar
from ds_tp.data.sources.hf_datasets import Revisions, at_revision, without_held_out
from ds_tp.data.sources.paths import FLAT, HfSource, Source, find_sources, kind, stamp
from ds_tp.data.sources.readers import read_rows
from ds_tp.data.sources.token_files import open_flat
from ds_tp.errors import UserError


def open_dataset(
    config: DataConfig,
    *,
    tokenizer: str | None,
    vocab_size: int,
    path: str | None = None,
    progress: bool = True,
    cache_format: int = FORMAT,
    revisions: Revisions | None = None,
) -> Dataset:
    """Open the data, tokenising and checking it first unless the cache has it. Many ranks may call this at once.

    Args:
        config: what to read, and how to cut it into samples.
        tokenizer: a hub name, a folder or `BYTES`. It is loaded only if text must be tokenised.
        vocab_size: the model's. Tokens and labels beyond it are refused.
        path: replaces `config.path` or `config.sources`, as for a held-out set.
        progress: show a bar on stderr if this process is the one that does the work.
        cache_format: an older format reproduces that release's samples, bugs included, to resume one of its runs.
        revisions: the commits at which to read hub data sets. A missing one is set to the newest commit.
    """
    cache, lazy_tokenizer = Cache(config.cache_dir, cache_format), LazyTokenizer(tokenizer)
    if cache_format <= 2:
        config = format2.with_equal_weights(config)
    paths = [path] if path else config.paths
    eval_path = config.eval_path if cache_format > 1 and paths[0] in config.paths else None
    revisions = {} if revisions is None else revisions
    parts = []
    for one in paths:
        sources, notices = _sources(one, eval_path, config.text_field, cache, revisions)
        parts.append(_open_sources(one, sources, notices, config, lazy_tokenizer, vocab_size, cache, progress))
    if path or not config.sources:
        return parts[0]
    return (Mixture if any(source.weight for source in config.sources) else Concatenation)(parts, config)


def _sources(
    path: str, eval_path: str | None, text_field: str, cache: Cache, revisions: Revisions
) -> tuple[list[Source], list[str]]:
    """Return the sources that `path` names, without the files or rows in `eval_path`, and notices about them."""
    data_field = text_field if cache.format > 2 else None
    held_out: set[Source] = set()
    if eval_path:
        with suppress(UserError):  # reported when the evaluation set is opened
            held_out = set(map(_resolved, find_sources(eval_path, text_field=data_field)[0]))
    is_read = format1.is_read if cache.format == 1 else None
    sources, notices = find_sources(path, is_read, () if path == eval_path else held_out, data_field)
    kept = [source for source in sources if _resolved(source) not in held_out]
    if kept and (left_out := [source for source in sources if _resolved(source) in held_out]):
        notices.append(
            f"Files of data.eval_path, left out of the training data: {len(left_out):,}, such as {left_out[0]}."
        )
    if cache.format > 2 and isinstance(source := sources[0], HfSource):  # an hf: path has one source
        source, other = at_revision(source, revisions, cache), next(iter(held_out), None)
        rest, shared = without_held_out(source, other, cache) if isinstance(other, HfSource) else (source, 0)
        sources, kept = [source], [rest] if rest else []
        if rest and shared:
            notices.append(f"Rows of data.eval_path, left out of the training data: {shared:,}. That leaves {rest}.")
    if not kept:
        notices.append("WARNING: data.eval_path holds all the training data, so the evaluation is not held out.")
    sources = kept or sources
    return (sources if cache.format > 2 else list(map(format2.without_split, sources))), notices


def _resolved(source: Source) -> Source:
    return source.resolve() if isinstance(source, Path) else source


def _open_sources(
    path: str,
    sources: list[Source],
    notices: list[str],
    config: DataConfig,
    tokenizer: LazyTokenizer,
    vocab_size: int,
    cache: Cache,
    progress: bool,
) -> Dataset:
    flat = [source for source in sources if isinstance(source, Path) and kind(source) in FLAT]
    if flat:
        corpora = [open_flat(file, config, vocab_size, cache, progress) for file in flat]
    else:
        corpora = [_open_rows(sources, f"Tokenising {path}", config, tokenizer, vocab_size, cache, progress)]
    if cache.format <= 2:
        corpora = list(map(format2.as_plain_text, corpora))
    dataset = Dataset(corpora, config, notices)
    if not dataset.tokens:
        raise UserError(" ".join([f"{path} is empty: it holds no text and no tokens.", *dataset.notices]))
    if not dataset.has_target():
        raise UserError(
            f"{path} has no token to train on, among {dataset.tokens:,}. One counts if it is in a sample, is not the "
            "first of its document, has a label other than -100 and, in a chat, has the role 'assistant'."
        )
    return dataset


def _open_rows(
    sources: list[Source],
    title: str,
    config: DataConfig,
    tokenizer: LazyTokenizer,
    vocab_size: int,
    cache: Cache,
    progress: bool,
) -> Corpus:
    """Open the cached corpus of these sources, tokenising their rows first if it is not cached yet."""
    by_line = not config.pack and any(kind(source) == ".txt" for source in sources)
    date = [config.template_date] if config.template_date else []
    key = ([stamp(source) for source in sources], config.text_field, by_line, vocab_size, *date)

    # Whether the rows need the tokenizer is known only after reading them, so the entry has two possible names.
    def entry(used_tokenizer: bool) -> Path:
        if not used_tokenizer:
            return cache.entry(*key)
        files, model = tokenizer.stamps
        return cache.entry(*key, files) if cache.format <= 2 else cache.entry(*key, files, model)

    def find() -> Path | None:
        return next((folder for folder in map(entry, (False, True)) if folder.exists()), None)

    if not (folder := find()):
        with cache.building(entry(False)) as draft:
            tokenizer.forget_stamps()  # Whoever held the lock may have downloaded it.
            if not (folder := find()):
                encoder = (format1.Encoder if cache.format == 1 else RowEncoder)(config, tokenizer, vocab_size)
                with progress_bar(title, progress) as report:
                    rows = read_rows(sources, config, report)
                    if cache.format >= 3:
                        rows = (check_trainable(row, config.text_field) for row in rows)
                    write_corpus(draft, rows, encoder, vocab_size, cache.format)
                publish(draft, folder := entry(encoder.used_tokenizer))
    return read_corpus(folder)
