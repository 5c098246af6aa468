"""TRL's vLLM server mode, with TRL's own client and a stand-in for the server."""

import pytest
import torch

import ds_tp
from tests.support.mixin_runs import PARALLEL, RANKS, TP_CP, TP_DP, assert_alike, build, run, zero
from tests.support.trl_scripts import script_for
from tests.support.vllm_server import WithoutVllm, serving

LORA = {"r": 4, "target_modules": ["q_proj", "o_proj"], "init_lora_weights": False, "modules_to_save": ["norm"]}
# The server's log-probabilities equal the trainer's but for rounding, so their difference means nothing.
ROUNDING = ("logp_difference/mean", "logp_difference/max")


def _script(kind, model, server, arguments=(), **options):
    served = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": server.url, "max_steps": 2}
    return script_for(kind, model, served | dict(arguments), (model / "reference",), methods=WithoutVllm, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "model", "layout", "arguments", "lora"),
    [
        ("GRPO", "llama", TP_DP, zero(3), LORA),
        ("RLOO", "mixtral", {"tp": 2, "ep": 2}, {}, None),
        ("Distillation", "llama", TP_CP, {}, None),
    ],
)
def test_the_server_gets_the_stock_trainers_weights_and_prompts(
    request, tmp_path, kind, model, layout, arguments, lora
):
    folder = request.getfixturevalue(model)
    with serving(folder) as ours, serving(folder) as stock:
        actual = run(_script(kind, folder, ours, arguments, lora=lora), tmp_path, layout)
        expected = run(_script(kind, folder, stock, lora=lora), tmp_path)
    assert_alike(actual, expected, ignoring=ROUNDING)
    assert ours.prompts == stock.prompts
    assert len(ours.updates) == 3
    torch.testing.assert_close(ours.updates, stock.updates, rtol=1e-4, atol=1e-6)
    for info, sent in zip(ours.announced, ours.updates, strict=True):
        announced = list(zip(info["names"], info["dtype_names"], info["shapes"], strict=True))
        assert announced == [(name, "float32", list(tensor.shape)) for name, tensor in sent.items()]


def _fails(script, output, error, message):
    with pytest.raises(error, match=message):
        build(script, output, TP_DP).train()


def test_every_rank_learns_of_a_server_that_cannot_be_used(llama, tmp_path):
    with serving(llama) as server:
        server.returns_sampling_mask = server.refuses_weights = True
        script = _script("GRPO", llama, server)
        PARALLEL.run(RANKS, _fails, script.changed(top_k=5), tmp_path, ds_tp.UserError, "return_sampling_mask")
        PARALLEL.run(RANKS, _fails, script, tmp_path, ds_tp.RunError, "Sending the weights to the vLLM server failed")
