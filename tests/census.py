"""Every causal model type on real ranks and DeepSpeed's engines, against one untouched process.

python -m tests.census [TYPE ...]     rewrites these types' rows of the table that `ds-tp models` shows
python -m tests.census --export-only  only whether each type's export loads as it was trained; it starts no rank
"""

import argparse
import gc
import json
import multiprocessing.util
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

import ds_tp
from ds_tp.hf.config import check_hf_config
from ds_tp.models.measure import shape_of
from ds_tp.models.spec import Sharding
from ds_tp.models.stage import stage_of
from ds_tp.probe.admission import admit
from ds_tp.sharding.shape import check_fit
from tests.support.census_export import export_problem
from tests.support.ranks import SHARED
from tests.support.shares import activation_share
from tests.support.tiny import deepspeed_config, random_samples, shared_context, world_of
from tests.support.zoo import TOKENS, TYPES, model_of, zoo_config

TABLE = Path(ds_tp.__file__).with_name("probe") / "census.json"
LAYOUTS = {"tp x cp": {"tp": 2, "cp": 2, "tp_mode": "reduce_scatter"}, "pp": {"pp": 2}}
WITH_EXPERTS = LAYOUTS | {"ep": LAYOUTS["tp x cp"] | {"ep": 2}}


def verify_model(hf_config, layout, steps=1, tolerance=1e-4, **engine):
    """On each rank: the result, the share of the parameters that it holds, and how the model runs."""
    context, model = shared_context(layout), model_of(hf_config, attention=None)
    whole = model.num_parameters()
    ds_tp.parallelize(model, context, ds_tp.ParallelismConfig(**layout))
    share = sum(parameter.numel() for parameter in model.parameters()) / whole
    reference = model_of(hf_config) if dist.get_rank() == 0 else None
    torch.manual_seed(0)  # rank 0 alone has drawn the reference
    rows, tokens = 4 * context.data_parallel_size, min(TOKENS, model.config.get_text_config().vocab_size)
    batches = [random_samples(rows, 32, seed, tokens, documents=0.04, masked=0.2) for seed in range(steps)]
    result = ds_tp.verify(model, reference, context, deepspeed_config(**engine), batches, tolerance=tolerance)
    return result, share, _how_it_runs(model)


def _how_it_runs(model):
    spec = stage_of(model).spec
    if spec.findings.sharding is Sharding.NONE:
        return "a document at a time"
    is_split = not any(block.is_replicated for block in spec.all_blocks if block.has_matrices)
    return "split" if is_split else "partly replicated"


def measure(model_type):
    gc.collect()  # the last type's models, which refer to themselves
    try:
        hf_config, row = zoo_config(model_type), {}
        has_experts = shape_of(hf_config).experts
    except Exception as error:
        print(f"{model_type}: no tiny model. {error}", flush=True)
        return dict.fromkeys(LAYOUTS, "untried")
    for axes, layout in (WITH_EXPERTS if has_experts else LAYOUTS).items():
        start = time.process_time()
        try:
            check_hf_config(hf_config)
            check_fit(shape_of(hf_config), ds_tp.ParallelismConfig(**layout))
            admit(hf_config, ds_tp.ParallelismConfig(**layout))  # as `ds-tp train` does, before any rank waits
            seconds = time.process_time() - start
            result, share, how = SHARED.run(world_of(layout), verify_model, hf_config, layout, 1, None)[0]
        except ds_tp.UserError as error:
            row[axes], detail = "refused", error
        except Exception as error:
            row[axes], detail = "CRASH", str(error)[-600:]
        else:
            row[axes] = "exact" if result.worst <= 1e-4 else "rounding" if result.passed else "WRONG"
            detail = f"{str(result).splitlines()[-1]} The probe took {seconds:.1f} s."
            if axes == "tp x cp":
                activations = activation_share(hf_config, cp=2, length=64)
                row |= {"share": round(share, 2), "activations": round(activations, 2), "runs": how}
        print(f"{model_type}, {axes}: {row[axes]}. {detail}", flush=True)
    return row | measure_export(model_type)


def measure_export(model_type):
    try:
        problem = export_problem(zoo_config(model_type))
    except ds_tp.UserError as error:
        result, problem = "refused", error
    except Exception as error:
        result, problem = "CRASH", repr(error)[-600:]
    else:
        result = "WRONG" if problem else "exact"
    print(f"{model_type}, export: {result}. {problem or ''}", flush=True)
    return {"export": result}


def _close_ranks_at_exit():
    multiprocessing.util.Finalize(None, SHARED.close, exitpriority=0)  # a worker does not run `atexit`


def _write_table(types):
    rows = ",\n".join(f"  {json.dumps(name)}: {json.dumps(row)}" for name, row in sorted(types.items()))
    TABLE.write_text(f'{{"transformers": "{transformers.__version__}", "types": {{\n{rows}\n}}}}\n')


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("types", nargs="*", default=TYPES)
    parser.add_argument("--export-only", action="store_true")
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    gc.freeze()
    gc.set_threshold(50_000)
    transformers.logging.disable_progress_bar()
    os.environ["OMP_NUM_THREADS"] = "1"  # for the ranks
    torch.set_num_threads(1)
    types = json.loads(TABLE.read_text())["types"] if TABLE.exists() else {}
    chosen = [name for name in args.types if not args.export_only or "runs" in types.get(name, {})]
    # A probe or an export keeps one core busy, so several types are measured at once, each worker with its own ranks.
    with ProcessPoolExecutor(args.workers, multiprocessing.get_context("fork"), _close_ranks_at_exit) as workers:
        for name, row in zip(chosen, workers.map(measure_export if args.export_only else measure, chosen), strict=True):
            types[name] = types[name] | row if args.export_only else row
            _write_table(types)
    return any(row.get(axes) in ("WRONG", "CRASH") for row in types.values() for axes in (*WITH_EXPERTS, "export"))


if __name__ == "__main__":
    sys.exit(main())
