"""One rank of `ds-tp verify`."""

import argparse
from pathlib import Path

from ds_tp.config import Config
from ds_tp.errors import RunError
from ds_tp.launch.rank import run_rank


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--config-file", required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--tolerance", type=float)
    parser.add_argument("--report", type=Path, required=True)
    args = parser.parse_args()
    _verify(Config.from_file(args.config_file), args.steps, args.tolerance, args.report)


def _verify(config: Config, steps: int, tolerance: float | None, report: Path) -> None:
    import torch

    from ds_tp.engine.mpu import context_of, join_job
    from ds_tp.kernels import choice
    from ds_tp.launch.rank import rank_log, redirect_output
    from ds_tp.models.lora.sources import FreshAdapters
    from ds_tp.models.trainable import select_trained
    from ds_tp.models.weights import base_weights, empty_model
    from ds_tp.parallelization import parallelize
    from ds_tp.training.agreement import check_same_job, describe_job
    from ds_tp.training.inputs import load_inputs
    from ds_tp.training.samples import step_order
    from ds_tp.verification.check import verify
    from ds_tp.verification.reference import untouched_model
    from ds_tp.verification.shrink import SlowDecay, hard_sample

    inputs, layout, seed = load_inputs(config), config.parallelism, config.train.seed
    orders = (step_order(config, inputs.dataset, step) for step in range(1, steps + 1))
    choice.configure(compile=config.train.compile, deterministic=config.train.deterministic)
    job = describe_job(config, inputs, resumes=False)
    with redirect_output(rank_log(report.parent)):
        join_job(config)
        check_same_job(job)
        context = context_of(config)
        base = base_weights(config.model, inputs.hf_config, seed)
        if config.model.init == "random":
            base = SlowDecay(base, config.data.seq_len)
        weights = FreshAdapters(base, seed, random_B=True)
        model = select_trained(empty_model(inputs.hf_config), config.model, dropout=False)
        model = parallelize(model, context, layout, seq_len=config.data.seq_len)
        reference = (
            untouched_model(config.model, inputs.hf_config, weights).to(context.device) if context.rank == 0 else None
        )
        batches = [inputs.dataset.read(order) for order in orders]
        for name, values in hard_sample(config.data.seq_len, inputs.shape.vocab).items():
            batches[0][name][-1] = values
        torch.manual_seed(seed)  # rank 0 alone has built the reference
        result = verify(model, reference, context, config.deepspeed, batches, weights=weights, tolerance=tolerance)
    if context.rank == 0:
        report.write_text(str(result))
        if not result.passed:
            raise RunError(str(result).splitlines()[-1])


if __name__ == "__main__":
    run_rank(main)
