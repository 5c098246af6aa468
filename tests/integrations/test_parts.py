"""What the comparisons with the stock trainers cannot see."""

import random
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ds_tp
from ds_tp.integrations.forward import Scoring
from ds_tp.integrations.models import shard
from ds_tp.kernels import choice
from ds_tp.models.blocks.vocabulary import ReplicatedHead
from ds_tp.sharding import splits
from tests.support.mixin_runs import PARALLEL, RANKS, Script, build, run, zero
from tests.support.parity import SMALL_PIECES, swept
from tests.support.ranks import run_ranks
from tests.support.stand_in_hub import recording_kernelized
from tests.support.tiny import SHAPE, random_samples, shared_context, tiny_model

TP_CP = {"tp": 2, "cp": 2, "tp_mode": "reduce_scatter"}


def _token_scores(fields, samples):
    model = tiny_model(**fields)
    shard(model, shared_context(TP_CP), ds_tp.ParallelismConfig(**TP_CP), Scoring(with_statistics=True), images=False)
    with mock.patch.multiple(splits, **SMALL_PIECES), torch.no_grad():
        return dict(model(**samples, fused_lm_head=True))


@pytest.mark.parametrize(
    "fields", [{}, {"model_type": "gemma2", "final_logit_softcapping": 1.0}], ids=["plain", "capped"]
)
def test_the_scores_that_trl_reads_are_those_of_the_whole_logits(fields):
    samples = random_samples(3, 61, masked=0.2)
    logits = tiny_model(**fields)(samples["input_ids"]).logits.detach()[:, :-1]
    samples["labels"][:, 1::3] = logits.argmax(-1)[:, ::3]
    labels, logprobs = samples["labels"][:, 1:], logits.log_softmax(-1)
    expected = {
        "log_probs": logprobs.gather(2, labels.clamp(min=0)[..., None])[..., 0],
        "label_mask": labels != -100,
        "entropy": -(logprobs.exp() * logprobs).sum(-1),
        "mean_logits": logits.mean(-1),
        "log_sum_sq_probs": (2 * logprobs).logsumexp(-1),
        "is_top1": logits.argmax(-1) == labels,
    }
    expected = {name: values.masked_fill(labels == -100, 0) for name, values in expected.items()}
    torch.testing.assert_close(PARALLEL.run(RANKS, _token_scores, fields, samples), [expected] * RANKS)


def _statistics_of_a_whole_head(logits, compiles):
    choice.configure(compile=compiles)
    head, reports = ReplicatedHead(), []
    head(head.input_from(logits), torch.zeros(len(logits), dtype=torch.long), "none", report=reports.append)
    return reports


@pytest.mark.parametrize("compiles", [False, swept(True)])
def test_a_head_that_is_not_split_reports_statistics_too(compiles):
    logits = 30 * torch.randn(7, 50, generator=torch.Generator().manual_seed(0))
    logprobs = logits.log_softmax(1)
    expected = -(logprobs.exp() * logprobs).sum(1), logits.mean(1), (2 * logprobs).logsumexp(1), logits.argmax(1)
    ((statistics,),) = run_ranks(1, _statistics_of_a_whole_head, logits, compiles)
    torch.testing.assert_close(tuple(statistics), expected)


class _RowsOfLogits(TorchDispatchMode):
    """The most rows of any tensor that is as wide as the vocabulary, but for the weights."""

    most = 0

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.shape[-1:] == (SHAPE["vocab_size"],):
                self.most = max(self.most, tensor.numel() // SHAPE["vocab_size"])
        return result


def _rows_of_logits(script, output):
    trainer = build(script, output, {"cp": 4})
    trainer.evaluate()
    with mock.patch.multiple(splits, **SMALL_PIECES), _RowsOfLogits() as seen:
        trainer.train()
    return seen.most


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "smoothing"), [("Trainer", 0), ("Trainer", 0.1), ("SFTTrainer", 0), ("DPOTrainer", 0)]
)
def test_logits_exist_only_a_chunk_at_a_time(llama, tmp_path, kind, smoothing):
    """Without tp, a rank has the whole vocabulary. It has over 60 tokens, and a chunk is 32."""
    script = Script(
        llama, kind, {"max_steps": 1, "per_device_train_batch_size": 12, "label_smoothing_factor": smoothing}
    )
    padded = script if kind != "Trainer" else replace(script, extras=_long_rows)
    assert PARALLEL.run(RANKS, _rows_of_logits, padded, tmp_path) == [32] * RANKS


def _long_rows(_model):
    return {"train_dataset": [{"input_ids": row} for row in random_samples(12, 40)["input_ids"].tolist()]}


def _random_collator(_samples):
    return {"draw": torch.tensor(random.random())}


def _as_one_process(model, output):
    script = Script(
        model, arguments={"dataloader_num_workers": 1}, extras=lambda _: {"data_collator": _random_collator}
    )
    trainer = build(script, output, {"tp": 2})
    accelerator = trainer.accelerator
    collected = accelerator.num_processes, accelerator.gather(torch.ones(2)).tolist()
    assert accelerator.gather_for_metrics(["a", "b"]) == ["a", "b"]
    with accelerator.split_between_processes([1, 2, 3, 4]) as part:
        assert part == [1, 2, 3, 4]
    if accelerator.is_main_process:
        accelerator.set_trigger()
    assert [accelerator.check_trigger(), accelerator.check_trigger()] == [True, False]
    return collected, accelerator.is_main_process, next(iter(trainer.get_train_dataloader()))["draw"].item()


def test_all_ranks_count_as_one_process_and_their_loader_workers_draw_alike(llama, tmp_path):
    collected, is_main, draws = zip(*PARALLEL.run(RANKS, _as_one_process, llama, tmp_path), strict=True)
    assert collected == ((1, [1, 1]),) * RANKS
    assert is_main == (True, False, False, False)
    assert len(set(draws)) == 1


def _local_tokens(batches):
    model, computed = tiny_model(), []
    shard(model, shared_context({"dp": RANKS}), ds_tp.ParallelismConfig(), Scoring(), images=False)
    model.model.embed_tokens.register_forward_pre_hook(lambda _, args: computed.append(args[0].flatten().tolist()))
    for batch in batches:
        model(**{name: torch.tensor(rows) for name, rows in batch.items()})
    return computed


def test_each_dp_rank_computes_only_its_rows_or_documents_without_their_padding():
    padded = {"input_ids": [[9, 9, 1, 2], [3, 4, 5, 9], [6, 7, 8, 9]]}
    padded["attention_mask"] = [[0, 0, 1, 1], [1, 1, 1, 0], [1, 1, 1, 1]]
    packed = {"input_ids": [list(range(1, 13))], "position_ids": [[0, 1, 2] * 3 + [0] * 3]}
    of_padded, of_packed = zip(*PARALLEL.run(RANKS, _local_tokens, [padded, packed]), strict=True)
    assert of_padded == ([1, 2], [3, 4, 5], [6, 7, 8, 9], [0, 0])
    assert of_packed == ([1, 2, 3], [4, 5, 6], [7, 8, 9], [10, 11, 12])


def _even_rows(_model):
    return {
        "train_dataset": [{"input_ids": row} for row in (1 + random_samples(32, 8, vocab=100)["input_ids"]).tolist()]
    }


def test_the_log_has_each_steps_traffic_and_none_of_the_evaluations(llama, tmp_path):
    script = Script(
        llama,
        arguments={"max_steps": 4, "logging_steps": 2, "eval_strategy": "steps", "eval_steps": 3},
        extras=_even_rows,
    )
    log = run(script, tmp_path, {"tp": 4})
    # Per micro-batch, each of 2 layers sums hidden states 4 times, and the embedding and the head once each.
    hidden_states, ring = 4 * 8 * SHAPE["hidden_size"] * 4, 2 * 3 / 4
    first, second = log.column("comm/tp/bytes")
    assert first == second == pytest.approx(2 * 10 * hidden_states * ring, rel=0.2)
    assert min(log.column("comm/tp/seconds")) > 0
    assert log.column("comm/dp/bytes") == []


def _kernelized_by_name(script, output):
    with recording_kernelized() as models:
        trainer = build(script, output, {"tp": 2})
    return models, trainer.model.use_kernels, trainer.ref_model.use_kernels


def test_trl_loads_a_named_model_and_its_reference_without_hub_kernels(llama, tmp_path):
    script = Script(llama, "DPOTrainer", zero(3), by_name=True)
    assert PARALLEL.run(RANKS, _kernelized_by_name, script, tmp_path) == [([], False, False)] * RANKS
