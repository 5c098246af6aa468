"""From a data config to a data set, by way of the cache."""

from contextlib import suppress
from pathlib import Path

from ds_tp.config import DataConfig
from ds_tp.data import format1, format2
from ds_tp.data.cache import FORMAT, Cache, publish
from ds_tp.data.corpus import Corpus
from ds_tp.data.dataset import Dataset
from ds_tp.data.encoding import RowEncoder
from ds_tp.data.flat import open_flat
from ds_tp.data.mixture import Concatenation, Mixture
from ds_tp.data.progress import progress_bar
from ds_tp.data.readers import read_rows
from ds_tp.data.sources import FLAT, Source, find_sources, kind, stamp
from ds_tp.data.store import read_corpus, write_corpus
from ds_tp.data.tokenizer import LazyTokenizer
from ds_tp.data.untrainable import check_trainable
from ds_tp.errors import UserError


def open_dataset(
    config: DataConfig,
    *,
    tokenizer: str | None,
    vocab_size: int,
    path: str | None = None,
    progress: bool = True,
    cache_format: int = FORMAT,
) -> Dataset:
    """Open the data, tokenising and checking it first unless the cache has it. Many ranks may call this at once.

    Args:
        config: what to read, and how to cut it into samples.
        tokenizer: a hub name, a folder or `BYTES`. It is loaded only if text must be tokenised.
        vocab_size: the model's. Tokens and labels beyond it are refused.
        path: replaces `config.path` or `config.sources`, as for a held-out set.
        progress: show a bar on stderr if this process is the one that does the work.
        cache_format: an earlier one gives the samples of its release, mistakes included, for a run that began on them.
    """
    cache, lazy = Cache(config.cache_dir, cache_format), LazyTokenizer(tokenizer)
    if cache_format <= 2:
        config = format2.with_equal_weights(config)
    paths = [path] if path else config.paths
    eval_path = config.eval_path if cache_format > 1 and paths[0] in config.paths else None
    parts = [_open_path(one, eval_path, config, lazy, vocab_size, cache, progress) for one in paths]
    if path or not config.sources:
        return parts[0]
    return (Mixture if any(source.weight for source in config.sources) else Concatenation)(parts, config)


def _open_path(
    path: str,
    eval_path: str | None,
    config: DataConfig,
    tokenizer: LazyTokenizer,
    vocab_size: int,
    cache: Cache,
    progress: bool,
) -> Dataset:
    text_field = config.text_field if cache.format > 2 else None
    if eval_path:
        sources, notices = _training_sources(path, eval_path, text_field)
    else:
        sources, notices = find_sources(path, format1.is_read if cache.format == 1 else None, text_field=text_field)
    if cache.format <= 2:
        sources = list(map(format2.without_split, sources))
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


def _training_sources(path: str, eval_path: str, text_field: str | None) -> tuple[list[Source], list[str]]:
    def identity(source: Source) -> Source:
        return source.resolve() if isinstance(source, Path) else source

    held_out = set()
    with suppress(UserError):  # said when that set is opened
        held_out = set(map(identity, find_sources(eval_path, text_field=text_field)[0]))
    sources, notices = find_sources(path, held_out=() if path == eval_path else held_out, text_field=text_field)
    kept = [source for source in sources if identity(source) not in held_out]
    if not kept:
        notices.append("WARNING: data.eval_path holds all the training data, so the evaluation is not held out.")
    elif left_out := [source for source in sources if identity(source) in held_out]:
        notices.append(
            f"Files of data.eval_path, left out of the training data: {len(left_out):,}, such as {left_out[0]}."
        )
    return kept or sources, notices


def _open_rows(
    sources: list[Source],
    title: str,
    config: DataConfig,
    tokenizer: LazyTokenizer,
    vocab_size: int,
    cache: Cache,
    progress: bool,
) -> Corpus:
    by_line = not config.pack and any(kind(source) == ".txt" for source in sources)
    date = [config.template_date] if config.template_date else []
    key = ([stamp(source) for source in sources], config.text_field, by_line, vocab_size, *date)

    # Only reading the rows tells whether they need the tokenizer, so an entry has one of two names.
    def entry(used_tokenizer: bool) -> Path:
        if not used_tokenizer:
            return cache.entry(*key)
        files, model = tokenizer.stamps
        return cache.entry(*key, files) if cache.format <= 2 else cache.entry(*key, files, model)

    def find() -> Path | None:
        return next((folder for folder in map(entry, (False, True)) if folder.exists()), None)

    if not (folder := find()):
        with cache.building(entry(False)) as draft:
            tokenizer.look_again()  # Whoever held the lock may have downloaded it.
            if not (folder := find()):
                encoder = (format1.Encoder if cache.format == 1 else RowEncoder)(config, tokenizer, vocab_size)
                with progress_bar(title, progress) as report:
                    rows = read_rows(sources, config, report)
                    if cache.format >= 3:
                        rows = (check_trainable(row, config.text_field) for row in rows)
                    write_corpus(draft, rows, encoder, vocab_size, cache.format)
                publish(draft, folder := entry(encoder.used_tokenizer))
    return read_corpus(folder)
