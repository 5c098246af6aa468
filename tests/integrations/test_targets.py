"""The head scores little more than the targets. That the scores are right shows in the trainers' tests."""

from types import SimpleNamespace

import pytest
import torch

from ds_tp.comm.meter import Meter
from ds_tp.context_parallel.collator import Batch
from ds_tp.integrations.targets import Targets
from ds_tp.models.objective import LazyLogits

LABELS = torch.tensor([[-100, -100, 5, 6], [-100, 7, -100, -100]])
TOKENS = torch.arange(8.0).unsqueeze(1)


def _logits(hidden_states, labels=LABELS):
    return LazyLogits(hidden_states, None, Batch(labels, labels, labels, None, 3, 4))


def test_only_the_targets_are_scored_and_their_scores_return_to_their_places():
    targets = Targets(LABELS.flatten() != -100, 1, _logits(TOKENS))
    selected = targets.select(_logits(TOKENS))
    assert (selected.hidden_states.flatten().tolist(), selected.batch.labels.tolist()) == ([2, 3, 5], [[5, 6, 7]])
    assert targets.scatter(selected.hidden_states[None])[..., 0].tolist() == [[0, 0, 2, 3], [0, 5, 0, 0]]


@pytest.mark.parametrize(("tp_rank", "kept"), [(0, [2, 3]), (1, [5, 4])])
def test_shards_stay_equally_long_and_a_model_with_no_shards_takes_the_same_tokens(tp_rank, kept):
    sharded, full = _logits(TOKENS.chunk(2)[tp_rank]), _logits(TOKENS)
    targets = Targets(LABELS.flatten() != -100, tp_rank, full, sharded)
    assert targets.select(sharded).hidden_states.flatten().tolist() == kept
    assert targets.select(full).hidden_states.flatten().tolist() == [2, 3, 5, 4]
    assert targets.select(sharded).batch.labels.tolist() == [[5, 6, 7, -100]]


def test_a_rank_with_no_target_scores_one_token_so_that_it_joins_the_collectives():
    logits = _logits(TOKENS, torch.full_like(LABELS, -100))
    assert Targets(torch.zeros(8, dtype=torch.bool), 0, logits).select(logits).batch.labels.tolist() == [[-100]]


def test_the_skipped_tokens_do_not_count_as_this_rank_s_work():
    head = SimpleNamespace(is_replicated=False, vocabulary=SimpleNamespace(span=range(10, 20)))
    logits = _logits(torch.ones(8, 3, requires_grad=True))._replace(head=head)
    with Meter(torch.device("cpu")) as meter:
        Targets(LABELS.flatten() != -100, 0, logits).select(logits)
    assert meter.timeline.forward_flops == {"weights": -2 * 5 * 10 * 3}
