"""transformers' `generate` on a model that is sharded for training."""

from ds_tp.models.generation.batch import generate

__all__ = ["generate"]
