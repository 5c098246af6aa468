"""How much of a model the fullest rank holds, relative to one process."""

import copy

import ds_tp
from ds_tp.comm.simulated import simulate
from ds_tp.hf.config import meta_model
from ds_tp.models.measure import shape_of
from ds_tp.models.recurrence import torch_form
from ds_tp.models.spec import ModelSpec
from ds_tp.models.stage import Stage
from ds_tp.probe.admission import findings_for
from ds_tp.probe.trial import undisturbed
from ds_tp.sharding.shape import Chunk
from ds_tp.training.metrics.memory import ActivationMeter
from tests.support.ranks import SHARED
from tests.support.tiny import random_samples, shared_context
from tests.support.zoo import TOKENS, model_of


def weight_share(hf_config):
    """At tp 2, with ep 2 if the model has experts."""
    return max(SHARED.run(2, _weight_share, hf_config, {"tp": 2, "ep": 2 if shape_of(hf_config).experts else 1}))


def _weight_share(hf_config, layout):
    full = (model := model_of(hf_config, attention=None)).num_parameters()
    ds_tp.parallelize(model, shared_context(layout), ds_tp.ParallelismConfig(**layout))
    return sum(parameter.numel() for parameter in model.parameters()) / full


def activation_share(hf_config, tp=1, cp=1, length=256):
    """In `reduce_scatter` mode, on threads. It leaves out the head, which saves its weight's gradient at any length."""
    model, tokens = model_of(hf_config, attention=None), min(TOKENS, hf_config.get_text_config().vocab_size)
    findings = findings_for(meta_model(hf_config), ds_tp.ParallelismConfig(tp=tp, cp=cp, tp_mode="reduce_scatter"))

    def held(topology):
        tp, cp = topology.tp_pg.size(), topology.cp_pg.size()
        spec = ModelSpec.of(copy.deepcopy(model), findings, tp, topology.tp_pg.rank())
        layout = ds_tp.ParallelismConfig(tp=tp, cp=cp, tp_mode="reduce_scatter")
        stage = Stage(spec, topology, layout, [Chunk(range(len(spec.layers)))])
        with ActivationMeter() as meter:
            stage.run(stage.collate(random_samples(4, length, 0, tokens)), None, stage.chunks[0])
        return meter.peak_bytes

    with undisturbed(), torch_form(model):
        return max(simulate(tp, cp, held)) / simulate(1, 1, held)[0]
