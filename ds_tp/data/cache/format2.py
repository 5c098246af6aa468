"""How data was read up to cache format 2, so that a run that started on those samples can finish on them.

Nothing here may change. It is used only if the current rules do not reproduce a checkpoint's samples.
"""

from dataclasses import replace
from pathlib import Path

from ds_tp.config import DataConfig
from ds_tp.data.corpus import Corpus
from ds_tp.data.sources.paths import HfSource, Source


def with_equal_weights(config: DataConfig) -> DataConfig:
    """Give the weight 1 to each source that has none. Format 2 did so even if no source had a weight."""
    sources = config.sources and [
        source.model_copy(update={"weight": source.weight or 1.0}) for source in config.sources
    ]
    return config.model_copy(update={"sources": sources})


def without_split(source: Source) -> Source:
    """Drop the split of a single saved Dataset. Format 2 read all its rows, whatever split was named."""
    if isinstance(source, HfSource) and source.is_saved() and Path(source.name, "state.json").is_file():
        return HfSource(source.name, source.config)
    return source


def as_plain_text(corpus: Corpus) -> Corpus:
    """Mark every row as plain text. Format 2 split all rows at the end of a sample, even chats."""
    return replace(corpus, has_context=None)
