"""Fine-tuning on images with TRL, which is ordinary but for one base class and one argument.

deepspeed --num_gpus 4 examples/trl_images.py --tp 2 --cp 2 --data chats.jsonl --output_dir runs/images
On CPUs, add --use_cpu --bf16 false.

Each line of the data has `messages`, or `prompt` and `completion`, and in `images` a list of paths, which may be empty.
"""

from dataclasses import dataclass

import datasets
from transformers import HfArgumentParser
from trl import SFTConfig, SFTTrainer

import ds_tp


class ParallelSFTTrainer(ds_tp.ParallelTrainerMixin, SFTTrainer):
    pass


@dataclass
class Options:
    data: str
    model: str = "Qwen/Qwen3-VL-2B-Instruct"
    freeze_tower: bool = False
    tp: int = 1
    cp: int = 1


def main() -> None:
    options, args = HfArgumentParser((Options, SFTConfig)).parse_args_into_dataclasses()
    args.model_init_kwargs = {"dtype": "auto"} | (args.model_init_kwargs or {})
    args.max_length = None  # truncation could cut an image's tokens off
    rows = datasets.load_dataset("json", data_files=options.data, split="train")
    trainer = ParallelSFTTrainer(
        options.model,
        args,
        train_dataset=rows.cast_column("images", datasets.List(datasets.Image())),
        parallelism=ds_tp.ParallelismConfig(tp=options.tp, cp=options.cp, tp_mode="reduce_scatter"),
    )
    if options.freeze_tower:
        trainer.model.get_encoder("image").requires_grad_(False)
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.save_model()


if __name__ == "__main__":
    main()
