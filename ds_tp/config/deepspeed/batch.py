"""DeepSpeed's three batch keys. They do not depend on cp, which splits each sample and not the batch."""

from collections.abc import Mapping
from typing import Any

from ds_tp.config.parallelism import ParallelismConfig
from ds_tp.config.validation import ConfigErrors

BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")

# These limits are far beyond any real run, and only catch typos.
_MAX_SAMPLES = 2**24
_MAX_TOKENS_AT_ONCE = 2**26  # at width 1,024, one bf16 activation of them is 137 GB
_MAX_TOKENS_READ = 2**32  # their ids, labels and positions are 103 GB


def fill_batch(settings: Mapping[str, Any], dp: int | None, errors: ConfigErrors) -> dict[str, int]:
    """Return all three keys, with batch = micro x accumulation x dp. If dp is None, check that some dp fits."""
    batch, micro, accumulation = (settings.get(key) for key in BATCH_KEYS)
    given = (micro or 1) * (accumulation or 1) * (dp or 1)
    if batch is None:
        batch = given
    exact = micro and accumulation and dp
    if batch != given if exact else batch % given:
        factors = zip((*BATCH_KEYS[1:], "dp"), (micro, accumulation, dp), strict=True)
        product = " x ".join(f"{name} {size}" for name, size in factors if size)
        fix = f"should be {'equal to' if exact else 'a multiple of'} {product} = {given}; change it or one of those"
        errors.refuse("deepspeed.train_batch_size", batch, f"{fix} (cp does not count)")
        return {}
    micro = micro or batch // given
    return dict(zip(BATCH_KEYS, (batch, micro, batch // (micro * (dp or 1))), strict=True))


def check_step_size(settings: Mapping[str, Any], seq_len: int, layout: ParallelismConfig, errors: ConfigErrors) -> None:
    """Refuse a sample, a micro-batch or a step that no machine could hold."""
    batch, micro, _ = (settings.get(key, 0) for key in BATCH_KEYS)
    too_large = [key for key in BATCH_KEYS if settings.get(key, 0) > _MAX_SAMPLES]
    for key in too_large:
        errors.refuse(f"deepspeed.{key}", settings[key], f"it counts samples, not tokens; at most {_MAX_SAMPLES:,}")
    if seq_len > _MAX_TOKENS_AT_ONCE:
        errors.refuse("data.seq_len", seq_len, f"it is the length of one sample; at most {_MAX_TOKENS_AT_ONCE:,}")
    elif too_large:
        return
    elif (tokens := micro * seq_len // layout.cp) > _MAX_TOKENS_AT_ONCE:
        fix = (
            f"with data.seq_len = {seq_len}, a rank would run {tokens:,} tokens at once, which no device holds; "
            "lower it or train_batch_size, or raise gradient_accumulation_steps"
        )
        errors.refuse("deepspeed.train_micro_batch_size_per_gpu", micro, fix)
    elif layout.dp and (tokens := batch // layout.dp * seq_len) > _MAX_TOKENS_READ:
        fix = (
            f"with data.seq_len = {seq_len}, a rank would read {tokens:,} tokens per step, which no node holds; "
            "lower it or gradient_accumulation_steps"
        )
        errors.refuse("deepspeed.train_batch_size", batch, fix)
