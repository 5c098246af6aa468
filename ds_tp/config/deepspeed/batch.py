"""DeepSpeed's three batch keys. Context parallelism splits a sample, so cp has no part in them."""

from collections.abc import Mapping
from typing import Any

from ds_tp.config.parallelism import ParallelismConfig
from ds_tp.config.validation import ConfigErrors

BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")

# Far beyond any real run, so that they catch a slip and judge no machine.
_MOST_SAMPLES = 2**24
_MOST_TOKENS_AT_ONCE = 2**26  # at width 1,024, one bf16 activation of them is 137 GB
_MOST_TOKENS_READ = 2**32  # their ids, labels and positions are 103 GB


def fill_batch(settings: Mapping[str, Any], dp: int | None, findings: ConfigErrors) -> dict[str, int]:
    """Return all three keys, with batch = micro x accumulation x dp. With dp open, check that some dp fits."""
    batch, micro, accumulation = (settings.get(key) for key in BATCH_KEYS)
    given = (micro or 1) * (accumulation or 1) * (dp or 1)
    if batch is None:
        batch = given
    exact = micro and accumulation and dp
    if batch != given if exact else batch % given:
        factors = zip((*BATCH_KEYS[1:], "dp"), (micro, accumulation, dp), strict=True)
        product = " x ".join(f"{name} {size}" for name, size in factors if size)
        fix = f"should be {'equal to' if exact else 'a multiple of'} {product} = {given}; change it or one of those"
        findings.refuse("deepspeed.train_batch_size", batch, f"{fix} (cp does not count)")
        return {}
    micro = micro or batch // given
    return dict(zip(BATCH_KEYS, (batch, micro, batch // (micro * (dp or 1))), strict=True))


def check_step_size(
    settings: Mapping[str, Any], seq_len: int, layout: ParallelismConfig, findings: ConfigErrors
) -> None:
    """Refuse a sample, a micro-batch or a step that no machine could hold."""
    batch, micro, _ = (settings.get(key, 0) for key in BATCH_KEYS)
    absurd = [key for key in BATCH_KEYS if settings.get(key, 0) > _MOST_SAMPLES]
    for key in absurd:
        findings.refuse(f"deepspeed.{key}", settings[key], f"it counts samples, not tokens; at most {_MOST_SAMPLES:,}")
    if seq_len > _MOST_TOKENS_AT_ONCE:
        findings.refuse("data.seq_len", seq_len, f"it is the length of one sample; at most {_MOST_TOKENS_AT_ONCE:,}")
    elif absurd:
        return
    elif (tokens := micro * seq_len // layout.cp) > _MOST_TOKENS_AT_ONCE:
        fix = (
            f"with data.seq_len = {seq_len}, a rank would run {tokens:,} tokens at once, which no device holds; "
            "lower it or train_batch_size, or raise gradient_accumulation_steps"
        )
        findings.refuse("deepspeed.train_micro_batch_size_per_gpu", micro, fix)
    elif layout.dp and (tokens := batch // layout.dp * seq_len) > _MOST_TOKENS_READ:
        fix = (
            f"with data.seq_len = {seq_len}, a rank would read {tokens:,} tokens per step, which no node holds; "
            "lower it or gradient_accumulation_steps"
        )
        findings.refuse("deepspeed.train_batch_size", batch, fix)
