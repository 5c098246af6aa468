"""One layer's dispatch: its values for any loads, what hides its transfers, and how it adds up gradients."""

import copy
import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import ds_tp
from ds_tp.comm import collectives
from ds_tp.kernels import choice, grouped
from ds_tp.models.blocks.experts import fuse_router
from tests.support.dispatch_reference import dispatch_errors
from tests.support.nccl import as_on_gpus
from tests.support.parity import swept
from tests.support.ranks import SHARED
from tests.support.tiny import describe, random_samples, shared_context, tiny_model
from tests.support.zoo import model_of, zoo_config

aten = torch.ops.aten


def _errors(ranks, experts, chosen=None, dtype=torch.float32, tokens=23, **options):
    context = shared_context({"dp": ranks})
    return dispatch_errors(context.dp_pg, context.device, dtype, tokens, experts, chosen, **options)


def _errors_under_nccl_s_rules(*arguments):
    shared_context({"dp": arguments[0]})
    with as_on_gpus():
        return _errors(*arguments)


@pytest.mark.parametrize(
    ("ranks", "experts", "chosen"),
    [
        pytest.param(1, 3, None, id="one rank"),
        pytest.param(2, 2, None, id="one local expert"),
        pytest.param(2, 6, None, id="an odd number"),
        pytest.param(2, 8, [0, 1, 7], id="empty pieces"),
        pytest.param(4, 8, [2, 3, 5], id="empty ranks"),
        pytest.param(2, 260, [0, 129, 258, 259], id="keys beyond a byte"),
    ],
)
def test_any_loads_give_the_textbook_s_values_and_gradients(ranks, experts, chosen):
    for errors in SHARED.run(ranks, _errors_under_nccl_s_rules, ranks, experts, chosen):
        assert all(error < 1e-5 for error in errors), errors


def test_an_unknown_activation_stays_exact():
    assert all(error < 1e-5 for error in SHARED.run(2, _errors, 2, 4, activation=F.softsign)[0])


def _compiled_errors(ranks, experts, chosen):
    choice.configure(compile=True)
    try:
        return _errors(ranks, experts, chosen) + _errors(ranks, experts, None, tokens=1)
    finally:
        choice.configure()


@pytest.mark.parametrize(("ranks", "experts", "chosen"), [swept(1, 4, [0, 2]), swept(2, 6, [0, 1, 5])])
def test_the_compiled_kernels_work_together(ranks, experts, chosen):
    for errors in SHARED.run(ranks, _compiled_errors, ranks, experts, chosen, timeout=900):
        assert all(error < 1e-5 for error in errors), errors


class GarbageForEmptyGroups(TorchDispatchMode):
    """As torch's kernel for Blackwell has done. It also notes the passes that mask a whole gradient."""

    masks = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.masks += function.overloadpacket is aten.masked_fill_
        if function is aten._grouped_mm.default and result.ndim == 3:
            result[args[2].diff(prepend=args[2].new_zeros(1)) == 0] = torch.nan
        return result


def _with_garbage(ranks):
    with mock.patch.object(grouped, "_writes_empty_groups", lambda device: False), GarbageForEmptyGroups() as mode:
        return _errors(ranks, 8, [1, 2, 7]), mode.masks


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_expert_with_no_rows_has_a_zero_gradient_on_any_card(ranks):
    for errors, masks in SHARED.run(ranks, _with_garbage, ranks):
        assert all(error < 1e-5 for error in errors), errors
        assert ranks == 1 or not masks  # the host knows which experts to clear


@pytest.mark.parametrize(("capability", "is_trusted"), [((8, 0), True), ((9, 0), True), ((10, 0), False)])
def test_only_cards_up_to_hopper_are_trusted_with_empty_groups(monkeypatch, capability, is_trusted):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert grouped._writes_empty_groups.__wrapped__(torch.device("cuda", 0)) == is_trusted


class SumsIn16Bits(TorchDispatchMode):
    """Notes the operators that on CUDA add each term atomically into a result of 16 bits."""

    ATOMIC = re.compile("index_add|scatter_add|scatter_reduce|index_reduce|(_index_put_impl|index_put|put)_?$")

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if self.ATOMIC.match(name) and args[0].dtype == torch.bfloat16 and ("put" not in name or any(args[3:4])):
            self.names.add(name)
        return function(*args, **(kwargs or {}))


def _sums_of_gpt_oss(ep):
    fields = {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2, "output_router_logits": True}
    model = ds_tp.parallelize(tiny_model(**fields).bfloat16(), shared_context({"dp": ep}), ep=ep)
    with SumsIn16Bits() as sums:
        model(**random_samples(2, 12)).loss.backward()
    assert model.model.layers[0].mlp.experts.down_proj_bias.grad.any()
    return sums.names


@pytest.mark.parametrize("ep", [1, 2])
def test_no_gradient_of_an_expert_s_bias_is_added_up_in_16_bits(ep):
    assert SHARED.run(ep, _sums_of_gpt_oss, ep)[0] == set()


def test_a_long_sum_in_bf16_is_rounded_once():
    rows, ends = torch.ones(3000, 8, dtype=torch.bfloat16), torch.tensor([2048, 3000], dtype=torch.int32)
    assert grouped.grouped_sum(rows, ends).tolist() == [[2048] * 8, [952] * 8]  # a running sum would stop at 256


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [("mixtral", {}), ("qwen3_moe", {"norm_topk_prob": True}), ("olmoe", {}), ("qwen3_5_moe_text", {})],
    ids=describe,
)
def test_a_known_router_gives_its_own_outputs_and_dtypes(model_type, fields):
    hf_config = copy.deepcopy(zoo_config(model_type))
    hf_config.update(fields)
    router = model_of(hf_config).model.layers[0].mlp.gate.bfloat16()
    with torch.no_grad():
        router.weight.normal_(std=0.2, generator=torch.Generator().manual_seed(0))
    hidden_states = torch.randn(2, 9, router.hidden_dim, generator=torch.Generator().manual_seed(1)).bfloat16()
    expected = router(hidden_states)
    fuse_router(router)
    assert "forward" in vars(router)
    torch.testing.assert_close(router(hidden_states), expected)


def _events(experts):
    """`(` is a launch, `)` a wait, `m` a grouped matmul of rows, and `w` a wgrad."""
    fields = {"model_type": "mixtral", "num_local_experts": experts, "num_hidden_layers": 1}
    model = ds_tp.parallelize(tiny_model(**fields), shared_context({"dp": 2}), ep=2)
    events, all_to_all = [], collectives.all_to_all

    def launch(*args, **kwargs):
        assert kwargs["overlap"]
        events.append("(")
        wait = all_to_all(*args, **kwargs)
        return lambda: events.append(")") or wait()

    class Matmuls(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is aten._grouped_mm.default:
                events.append("m" if args[1].ndim == 3 else "w")
            return function(*args, **(kwargs or {}))

    with mock.patch.object(collectives, "all_to_all", launch), Matmuls():
        loss = model(**random_samples(2, 64)).loss
        events.append(" ")
        loss.backward()
    return "".join(events)


@pytest.mark.parametrize("experts", [2, 8])
def test_with_no_shared_expert_matmuls_run_beside_each_of_the_four_all_to_alls(experts):
    assert SHARED.run(2, _events, experts) == ["(()mm()mm()) (()mm()mm(ww))"] * 2


def _stopping_at_the_experts():
    context, samples = shared_context({"dp": 2}), random_samples(2, 12)
    model = ds_tp.parallelize(tiny_model(model_type="mixtral", num_hidden_layers=1), context, ep=2)
    weight = model.model.layers[0].mlp.experts.down_proj
    with as_on_gpus(watch_reads=False) as checker:
        loss = model(**samples).loss
        (gradient,) = torch.autograd.grad(loss, weight, retain_graph=True)
        assert not checker.under_way
        loss.backward()
    torch.testing.assert_close(gradient, weight.grad)


def test_a_backward_pass_that_stops_at_the_experts_leaves_nothing_in_flight():
    SHARED.run(2, _stopping_at_the_experts)
