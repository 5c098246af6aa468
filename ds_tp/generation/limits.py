"""What a model cannot do in generation, found before any rank starts."""

from collections.abc import Callable

from ds_tp.errors import UserError
from ds_tp.hf.config import meta_model
from ds_tp.hf.fields import HfConfig
from ds_tp.probe.generation import inference_form
from ds_tp.sharding.shape import ModelShape


def check_length(hf_config: HfConfig, shape: ModelShape, longest: int, say: Callable[[str], None]) -> None:
    # The last new token is never fed back, so it needs no position.
    if shape.positions and longest - 1 > shape.positions:
        raise UserError(
            f"A text may reach {longest} tokens, but the model has only {shape.positions} positions. "
            "Lower --max-new-tokens, or shorten the longest prompt."
        )
    limit = getattr(hf_config.get_text_config(decoder=True), "max_position_embeddings", None)
    if limit and 0 < limit < longest:
        say(f"A text may reach {longest} tokens, beyond the model's max_position_embeddings of {limit}.")


def check_model(hf_config: HfConfig, tp: int, batch_size: int, say: Callable[[str], None]) -> None:
    """Runs the probe, whose result the ranks then find in the cache."""
    form = inference_form(meta_model(hf_config), tp)
    if tp > 1 and not form.findings.tiers:
        say("No block of this model can be split for generation, so every rank holds all of its layers.")
    if not form.use_cache:
        say("This model's cache does not work here, so each new token runs the whole text again.")
    if batch_size > 1 and not form.takes_padding:
        say("A batch would change this model's answers, so the prompts run one at a time.")
