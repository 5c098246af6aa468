"""What ZeRO-3 leaves gathered."""

import ds_tp
from tests.support.ranks import SHARED
from tests.support.tiny import make_workspace, reuse_groups, run_config


def _gathered_when_backward_ends(config):
    reuse_groups()
    trainer, found = ds_tp.Trainer(config), []
    weights = dict(trainer.model.model.layers[-1].named_parameters())
    embedding = trainer.model.get_input_embeddings().weight
    embedding.register_hook(lambda _: found.append([name for name, weight in weights.items() if weight.numel()]))
    trainer.train_step()
    return found


def test_backward_releases_a_layer_s_weights_as_it_leaves_the_layer(tmp_path):
    keys = ("param_persistence_threshold", "max_reuse_distance", "prefetch_bucket_size")
    releasing = {f"deepspeed.zero_optimization.stage3_{key}": 0 for key in keys}
    config = run_config(make_workspace(tmp_path), tmp_path / "run", {"dp": 2}, 3, **releasing)
    assert SHARED.run(2, _gathered_when_backward_ends, config) == [[[], []]] * 2
