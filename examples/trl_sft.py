"""An ordinary TRL script, but for one base class and one argument. It takes every option of `SFTConfig`.

deepspeed --num_gpus 6 examples/trl_sft.py --tp 3 --cp 2 --data chats.jsonl --output_dir runs/sft
On CPUs, add --use_cpu --bf16 false.
"""

from dataclasses import dataclass

from datasets import load_dataset
from transformers import HfArgumentParser
from trl import SFTConfig, SFTTrainer

import ds_tp


class ParallelSFTTrainer(ds_tp.ParallelTrainerMixin, SFTTrainer):
    pass


@dataclass
class Options:
    data: str  # a JSON lines file, in any of TRL's formats
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tp: int = 1
    cp: int = 1
    ep: int = 1


def main() -> None:
    options, args = HfArgumentParser((Options, SFTConfig)).parse_args_into_dataclasses()
    # TRL would save the model in fp32. The optimizer keeps fp32 weights either way.
    args.model_init_kwargs = {"dtype": "auto"} | (args.model_init_kwargs or {})
    trainer = ParallelSFTTrainer(
        options.model,  # by name, so that each rank reads only its shards
        args,
        train_dataset=load_dataset("json", data_files=options.data, split="train"),
        parallelism=ds_tp.ParallelismConfig(tp=options.tp, cp=options.cp, ep=options.ep, tp_mode="reduce_scatter"),
    )
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.save_model()


if __name__ == "__main__":
    main()
