"""A loss of your own: direct preference optimisation, written with no regard to the layout.

deepspeed --num_gpus 4 examples/dpo.py --tp 2 --cp 2
deepspeed --num_gpus 2 examples/dpo.py --pp 2
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor

import ds_tp

BETA, PAIRS, PROMPT, ANSWER, VOCAB, STEPS = 0.1, 4, 6, 10, 64, 10
MODEL = ds_tp.ModelConfig(
    overrides={
        "model_type": "llama",
        "vocab_size": VOCAB,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
)


def dpo_loss(logprobs: Tensor, samples: dict[str, Tensor]) -> Tensor:
    """`logprobs` is `[rows, length]`, whole in every layout. Rows alternate: chosen, rejected."""
    chosen, rejected = (logprobs.sum(1) - samples["reference"]).view(-1, 2).unbind(1)
    return -F.logsigmoid(BETA * (chosen - rejected)).mean()


def preference_pairs() -> dict[str, Tensor]:
    """To each prompt, an answer of even tokens is preferred to one of odd tokens."""
    generator = torch.Generator().manual_seed(0)
    prompts = torch.randint(VOCAB, (PAIRS, PROMPT), generator=generator).repeat_interleave(2, 0)
    answers = 2 * torch.randint(VOCAB // 2, (2 * PAIRS, ANSWER), generator=generator)
    answers[1::2] += 1
    input_ids = torch.cat([prompts, answers], 1)
    return {"input_ids": input_ids, "labels": torch.cat([torch.full_like(prompts, -100), answers], 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for size in ("--tp", "--cp", "--pp", "--local_rank"):
        parser.add_argument(size, type=int, default=1)
    args = parser.parse_args()
    context = ds_tp.ParallelContext(args.tp, args.pp, 1, args.cp)
    model, weights = ds_tp.open_model(MODEL)  # or a hub name: each rank will read only its own slices
    ds_tp.parallelize(model, context, tp_mode="reduce_scatter")
    settings = {
        "train_batch_size": 2 * PAIRS,
        "train_micro_batch_size_per_gpu": 4,  # even, so that a pair stays together
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": 3e-3}},
    }
    engine = ds_tp.initialize(model, context, settings, weights=weights)

    samples = preference_pairs()
    samples["reference"] = ds_tp.token_logprobs(engine, samples).sum(1)  # the model before training
    for step in range(1, STEPS + 1):
        result = ds_tp.train_step(engine, samples, dpo_loss)
        if context.rank == 0:
            print(f"step {step} loss {result.loss:.4f}", flush=True)


if __name__ == "__main__":
    main()
