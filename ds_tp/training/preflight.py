"""The checks of a run that need no ranks, so that a mistake costs seconds and not a job's start."""

from pathlib import Path

from ds_tp.checkpoint.manifest import read_manifest
from ds_tp.checkpoint.rotation import newest_complete
from ds_tp.config import Config
from ds_tp.config.deepspeed.keys import has_passed_on_keys
from ds_tp.engine.devices import prefer_cpu_without_gpu
from ds_tp.hf.config import meta_model
from ds_tp.models.trainable import select_trained
from ds_tp.models.weights import initial_weights
from ds_tp.probe.admission import admit
from ds_tp.training.folder import RunFolder
from ds_tp.training.inputs import Inputs, load_inputs, provenance
from ds_tp.training.resume import plan_resume, resume_candidates
from ds_tp.training.schedule import schedule_of


def preflight(*configs: Config) -> None:
    """Check these runs before any rank starts. This also downloads the model and tokenises the data, once."""
    for config in configs:
        _check(config)
    for folder in map(RunFolder, configs):  # none is made unless all pass
        folder.claim()
        folder.release()


def in_steps(config: Config) -> Config:
    """Return the config with `train.epochs` converted to steps, as the ranks will convert it."""
    return _config_as_planned(config, resume_candidates(config), load_inputs(config))


def _config_as_planned(config: Config, candidates: list[Path], inputs: Inputs) -> Config:
    found = newest_complete(candidates, read_manifest) if candidates else None
    return plan_resume(found, config, inputs.dataset, provenance(config, inputs)).config


def _check(config: Config) -> None:
    candidates = resume_candidates(config)
    check_deepspeed_keys(config)
    inputs = load_inputs(config)
    admit(inputs.hf_config, config.parallelism, config.zero_stage)
    if config.model.has_lora or config.model.freeze:
        select_trained(meta_model(inputs.hf_config), config.model)
    schedule_of(_config_as_planned(config, candidates, inputs))
    if config.model.has_lora or not candidates:
        initial_weights(config.model, inputs.hf_config, config.train.seed, check=True)


def check_deepspeed_keys(config: Config) -> None:
    """Have DeepSpeed check the keys that our schema does not know. It is slow to import, so only if any exist."""
    if has_passed_on_keys(config.deepspeed):
        prefer_cpu_without_gpu()
        from ds_tp.engine.config_check import check_with_deepspeed

        check_with_deepspeed(config.deepspeed)
