"""List the model types that have been tested, or say how one model would be parallelised."""

import argparse
from pathlib import Path

from ds_tp.config import ModelConfig, ParallelismConfig
from ds_tp.errors import UserError
from ds_tp.probe.census import read_census

_AXES = ("tp x cp", "pp", "ep", "export")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="a hub name, a folder or a model type")
    parser.add_argument("--tp", type=int, default=2, help="default: 2")
    parser.add_argument("--plugin", action="append", default=[], metavar="MODULE", help="a module to import first")


def run(args: argparse.Namespace) -> int:
    census = read_census()
    if args.name is None:
        _list(census)
    else:
        from transformers import CONFIG_MAPPING

        is_type = args.name in CONFIG_MAPPING and not Path(args.name, "config.json").is_file()
        source = {"overrides": {"model_type": args.name}} if is_type else {"name_or_path": args.name}
        _describe(ModelConfig(**source, plugins=args.plugin), args.tp)
    return 0


def _list(census: dict) -> None:
    types = census["types"]
    print(f"{'type':<28}{'tp x cp':<9}{'pp':<9}{'ep':<9}{'export':<9}{'share':<7}{'saved':<7}runs")
    for name, row in types.items():
        shares = "".join(f"{row[key]:<7.2f}" for key in ("share", "activations") if key in row)
        results = "".join(f"{row.get(axes, ''):<9}" for axes in _AXES)
        print(f"{name:<28}{results}{shares}{row.get('runs', '')}".rstrip())
    exact = {axes: sum(row.get(axes) == "exact" for row in types.values()) for axes in _AXES}
    split = sum(row.get("tp x cp") == "exact" and row["runs"] == "split" for row in types.values())
    print(
        f"\nOf the {len(types)} types of transformers {census['transformers']}, a tiny model of {exact['tp x cp']} "
        f"equals one process at tp 2 x cp 2, of {exact['pp']} at pp 2, and of {exact['ep']} at ep 2.\n"
        f"At tp 2 x cp 2, {split} of them are really split. In the others, ranks repeat some or all of the work.\n"
        "`export` says whether an export has its source's tensors and types, and gives the trained logits.\n"
        "`rounding` misses 1e-4, but by no more than the model's own rounding. `untried` has no tiny default model.\n"
        "`share` is the part of its parameters that a rank holds at tp 2, and `saved` that of its activations at "
        "cp 2.\n`ds-tp models NAME` probes one model."
    )


def _describe(source: ModelConfig, tp: int) -> None:
    layout = ParallelismConfig(tp=tp, cp=2, tp_mode="reduce_scatter")  # type: ignore[arg-type]
    from ds_tp.hf.config import meta_model, read_hf_config
    from ds_tp.models.measure import shape_of
    from ds_tp.probe.admission import admit, describe_tiers

    hf_config = read_hf_config(source)
    model = meta_model(hf_config)
    tiers, costs = describe_tiers(model, layout)
    print(f"{type(model).__name__}, {model.num_parameters():,} parameters, at tp {tp} x cp 2:")
    print(*(f"  {line}" for line in (*tiers.split("; "), *costs)), sep="\n")
    others = [("pp", ParallelismConfig(pp=2), 0), ("ZeRO-3", layout, 3)]
    if shape_of(hf_config).experts:
        others.append(("ep", layout.model_copy(update={"ep": 2}), 0))
    for name, other, zero_stage in others:
        try:
            admit(hf_config, other, zero_stage)
            print(f"{name} works.")
        except UserError as error:
            print(f"{name} is refused: {error}")
