"""A mixin that lets transformers' Trainer, and TRL's trainers, train a parallel model."""

from ds_tp.engine.loopback import prepare_for_others_to_join

# A script names the mixin before it makes its TrainingArguments, and no other code of ours runs in between.
prepare_for_others_to_join()
