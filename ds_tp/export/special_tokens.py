"""Choosing the special token ids of an export, so that the model stops generating where its training data did."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from ds_tp.checkpoint.provenance import Origin
from ds_tp.data import BYTES
from ds_tp.data.chat import end_of_turn_tokens

EOS = "eos_token_id"
_NAMES = ("bos_token_id", "pad_token_id", EOS)


class SpecialTokens(NamedTuple):
    """The fields to set in config.json and in generation_config.json."""

    config: dict[str, Any]
    generation: dict[str, Any]


def special_tokens(origin: Origin, tokenizer: Any | None) -> SpecialTokens:
    """Choose the BOS, EOS and pad ids. `tokenizer` is the run's, or None for bytes or if it is unavailable."""
    config = {name: token_id(origin.hf_config, name) for name in _NAMES}
    generation = {name: (origin.generation_config or config).get(name) for name in _NAMES}
    inherited = id_list(generation[EOS]) or id_list(config[EOS])
    chosen = _chosen(origin, config)
    if not _suit_tokenizer(origin, tokenizer, inherited + id_list(config[EOS])):
        of_tokenizer = {name: getattr(tokenizer, name, None) for name in _NAMES}
        config = {name: _field(_known(origin, id_list(token))) for name, token in of_tokenizer.items()}
        generation = dict(config)
        # A base model may still write its own EOS, which its instruct variant's tokenizer keeps as a special token.
        special = tokenizer.added_tokens_decoder if tokenizer is not None and origin.source else ()
        inherited = id_list(config[EOS]) + [token for token in inherited if token in special]
    config, generation = config | chosen, generation | chosen
    # Token files, custom loops and older checkpoints do not say what ends a turn, so the chat template must.
    guessed = [] if origin.stop_tokens or tokenizer is None else end_of_turn_tokens(tokenizer)
    stops = id_list(chosen.get(EOS)) or inherited
    generation[EOS] = _extended(generation[EOS], [*stops, *_known(origin, [*origin.stop_tokens, *guessed])])
    if EOS not in chosen:
        config[EOS] = _extended(config[EOS], [*id_list(config[EOS]), *origin.stop_tokens])
    return SpecialTokens(config, generation)


def token_id(hf_config: Any, name: str) -> int | list[int] | None:
    """Read a token id from a config. A multimodal config may have it at the top level or in its text config."""
    ids = getattr(hf_config, name, None)
    return getattr(hf_config.get_text_config(decoder=True), name, None) if ids is None else ids


def id_list(field: int | list[int] | None) -> list[int]:
    return [] if field is None else field if isinstance(field, list) else [field]


def _chosen(origin: Origin, config: dict[str, Any]) -> dict[str, Any]:
    """Return the ids that the user set. A null EOS is ignored, because the model must stop somewhere."""
    chosen = origin.overrides
    if chosen is None:  # a custom training loop sets them in the config itself
        before = _lifted(type(origin.hf_config)().to_dict()) | _lifted(origin.source_config)
        chosen = {name: value for name, value in config.items() if value != before.get(name)}
    chosen = _lifted(chosen)
    return {name: chosen[name] for name in _NAMES if name in chosen and (name, chosen[name]) != (EOS, None)}


def _lifted(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the fields with those of the text config moved to the top level."""
    text = fields.get("text_config") or {}
    return text | {name: value for name, value in fields.items() if value is not None or name not in text}


def _suit_tokenizer(origin: Origin, tokenizer: Any | None, eos_ids: list[int]) -> bool:
    """Whether the model's ids were written for this tokenizer. Without a source, they are its class's defaults."""
    if tokenizer is None:  # trust the ids of a source, or of a custom loop
        return origin.tokenizer != BYTES and (origin.source is not None or origin.overrides is None)
    return origin.has_source_tokenizer and tokenizer.eos_token_id in [*eos_ids, None]


def _known(origin: Origin, tokens: Iterable[int]) -> list[int]:
    """Keep the tokens that are in the model's vocabulary."""
    return [token for token in tokens if token < origin.hf_config.get_text_config().vocab_size]


def _extended(field: int | list[int] | None, tokens: list[int]) -> int | list[int] | None:
    """Return `tokens` as a config field. If `field` holds the same tokens, it is kept as it is written."""
    return field if set(id_list(field)) == set(tokens) else _field(list(dict.fromkeys(tokens)))


def _field(tokens: list[int]) -> int | list[int] | None:
    return tokens[0] if len(tokens) == 1 else tokens or None
