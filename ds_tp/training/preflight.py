"""The checks of a run that need no ranks, so that a mistake costs seconds and not a job's start."""

from pathlib import Path

from ds_tp.checkpoint.manifest import read_manifest
from ds_tp.checkpoint.rotation import newest_whole
from ds_tp.config import Config
from ds_tp.config.deepspeed.keys import has_passed_on_keys
from ds_tp.engine.devices import prefer_cpu_without_gpu
from ds_tp.hf.config import meta_model
from ds_tp.models.trainable import select_trained
from ds_tp.models.weights import initial_weights
from ds_tp.probe.admission import admit
from ds_tp.training.folder import RunFolder
from ds_tp.training.inputs import Inputs, load_inputs, provenance
from ds_tp.training.resume import ResumePlan, course_from
from ds_tp.training.schedule import schedule_of


def preflight(*configs: Config) -> None:
    """Also downloads the model and tokenises the data, once, while no rank is waiting."""
    for config in configs:
        _check(config)
    for folder in map(RunFolder, configs):  # none is made unless all pass
        folder.claim()
        folder.release()


def in_steps(config: Config) -> Config:
    """With `train.epochs` counted out, as the ranks will."""
    return _course(config, RunFolder(config).resume_candidates(), load_inputs(config)).config


def _course(config: Config, resumes: list[Path], inputs: Inputs) -> ResumePlan:
    found = newest_whole(resumes, read_manifest) if resumes else None
    is_own = bool(found and RunFolder(config).holds(found.directory))
    return course_from(found, config, inputs.dataset, provenance(config, inputs), is_own=is_own)


def _check(config: Config) -> None:
    resumes = RunFolder(config).resume_candidates()
    check_deepspeed_keys(config)
    inputs = load_inputs(config)
    admit(inputs.hf_config, config.parallelism, config.zero_stage)
    if config.model.has_lora or config.model.freeze:
        select_trained(meta_model(inputs.hf_config), config.model)
    schedule_of(_course(config, resumes, inputs).config)
    if config.model.has_lora or not resumes:
        initial_weights(config.model, inputs.hf_config, config.train.seed, check=True)


def check_deepspeed_keys(config: Config) -> None:
    """Importing DeepSpeed takes seconds, so it is done only if there is a key that the config has passed on unseen."""
    if has_passed_on_keys(config.deepspeed):
        prefer_cpu_without_gpu()
        from ds_tp.engine.config_check import check_with_deepspeed

        check_with_deepspeed(config.deepspeed)
