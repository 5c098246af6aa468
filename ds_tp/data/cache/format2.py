"""How ds_tp read data up to cache format 2, so that a run which began on those samples can end on them.

Nothing here may change. It is used only for a checkpoint whose samples today's rules do not give.
"""

from dataclasses import replace
from pathlib import Path

from ds_tp.config import DataConfig
from ds_tp.data.corpus import Corpus
from ds_tp.data.sources.paths import HfSource, Source


def with_equal_weights(config: DataConfig) -> DataConfig:
    """A source without a weight had the weight 1, even if none had any."""
    sources = config.sources and [
        source.model_copy(update={"weight": source.weight or 1.0}) for source in config.sources
    ]
    return config.model_copy(update={"sources": sources})


def without_split(source: Source) -> Source:
    """All the rows of a lone saved Dataset were read, whatever split was named."""
    if isinstance(source, HfSource) and source.is_saved() and Path(source.name, "state.json").is_file():
        return HfSource(source.name, source.config)
    return source


def as_plain_text(corpus: Corpus) -> Corpus:
    """Packing cut every row at a sample's end, chats too."""
    return replace(corpus, has_context=None)
