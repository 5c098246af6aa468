"""Continue prompts with a model or a run, split over tensor-parallel ranks."""

import argparse
import sys
from functools import partial
from pathlib import Path

from ds_tp.cli.options import add_dtype, share_gpus_if_asked
from ds_tp.config import TensorParallelLinearMode
from ds_tp.errors import UserError
from ds_tp.generation.job import GenerationJob, Sampling


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL_OR_RUN", help="a hub name, a model's folder, a run's folder or one checkpoint in it")
    add("--prompt", action="append", default=[], metavar="TEXT", help="may be given many times")
    add("--prompts-file", type=Path, metavar="FILE", help='a prompt a line; in a .jsonl file, {"prompt": TEXT}')
    add("--chat", action="store_true", help="make each prompt a user's turn in the tokenizer's chat template")
    add("--max-new-tokens", type=int, default=128, metavar="N", help="default: 128")
    add("--batch-size", type=int, default=8, metavar="N", help="prompts at a time; default: 8")
    add("--json", action="store_true", help="print one JSON object a prompt")
    add = parser.add_argument_group("the model").add_argument
    add("--tp", type=int, default=1, metavar="N", help="tensor-parallel size; default: 1")
    add(
        "--tp-mode",
        "--tp_mode",
        default="all_reduce",
        metavar="MODE",
        help="reduce_scatter shards the prompt's tokens; default: all_reduce",
    )
    add_dtype(parser)
    add("--model", dest="base", metavar="NAME", help="the model that a run started from; default: the run's")
    add("--tokenizer", metavar="NAME", help="a hub name, a folder or bytes; default: the model's")
    add("--plugin", action="append", default=[], metavar="MODULE", help="registers the model's type")
    add = parser.add_argument_group("sampling", "Without these, the likeliest token is taken.").add_argument
    add("--temperature", type=float, metavar="T", help="default: 1 with --top-k or --top-p, else 0, which is greedy")
    add("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="draw from the fewest tokens that hold this much probability")
    add("--seed", type=int, default=0, metavar="N", help="default: 0")


def run(args: argparse.Namespace) -> int:
    job = job_from_arguments(args)
    share_gpus_if_asked(args)
    from ds_tp.launch.launcher import folder_for_logs, launch

    with folder_for_logs() as folder:
        job.save(file := folder / "job.json")
        launch("ds_tp.generation.rank", [str(file)], job.tp)
    return 0


def job_from_arguments(args: argparse.Namespace) -> GenerationJob:
    """Build the job, and find the user's mistakes before any rank starts. Flags are checked before torch loads."""
    from ds_tp.generation.text import encode_prompt, read_prompts

    for name in ("tp", "max_new_tokens", "batch_size"):
        if getattr(args, name) < 1:
            raise UserError(f"--{name.replace('_', '-')} is {getattr(args, name)}; it must be at least 1.")
    tp_mode = TensorParallelLinearMode(args.tp_mode)
    implied = 0.0 if args.top_k is None and args.top_p is None else 1.0
    sampling = Sampling(implied if args.temperature is None else args.temperature, args.top_k, args.top_p, args.seed)
    if not (texts := [*args.prompt, *(read_prompts(args.prompts_file) if args.prompts_file else ())]):
        raise UserError("There is no prompt. Give --prompt, or a --prompts-file that holds one.")

    from ds_tp.data.chat import end_of_turn_tokens
    from ds_tp.export.special_tokens import EOS, id_list, special_tokens
    from ds_tp.export.tokenizer_files import find_tokenizer
    from ds_tp.generation.source import check_model, check_text_length, locate, open_source
    from ds_tp.generation.text import Codec
    from ds_tp.models.measure import shape_of
    from ds_tp.sharding.shape import layout_errors

    say = partial(print, file=sys.stderr)
    location = locate(args.model, say)
    source = open_source(location, args.plugin, args.base, args.tokenizer)
    shape = shape_of(source.hf_config)
    if reasons := list(layout_errors(shape, tp=args.tp, pp=1, ulysses=1)):
        raise UserError(f"{'; '.join(reasons)}.")
    tokenizer = find_tokenizer(source.origin, Path(location)) if source.origin else args.tokenizer or location
    if not tokenizer:
        raise UserError(f"{args.model} was trained with no tokenizer. Name one with --tokenizer.")
    codec = Codec(tokenizer)
    prompts = [encode_prompt(text, codec, shape.vocab, chat=args.chat) for text in texts]
    check_text_length(
        source.hf_config, shape, max(len(prompt.token_ids) for prompt in prompts) + args.max_new_tokens, say
    )
    check_model(source.hf_config, args.tp, tp_mode, min(args.batch_size, len(prompts)), say)
    if source.origin:  # a run stops at the same tokens as its export
        eos_ids = id_list(special_tokens(source.origin, codec.tokenizer).generation[EOS])
    else:
        eos_ids = (source.eos_ids or codec.eos_ids) + (end_of_turn_tokens(codec.tokenizer) if args.chat else [])
    return GenerationJob(
        model=location,
        plugins=args.plugin,
        tokenizer=tokenizer,
        prompts=prompts,
        eos_ids=list(dict.fromkeys(eos_ids)),
        max_new_tokens=args.max_new_tokens,
        sampling=sampling,
        batch_size=args.batch_size,
        tp=args.tp,
        tp_mode=tp_mode.value,
        dtype=args.dtype,
        as_json=args.json,
        base=args.base,
    )
