"""GRPO with LoRA, as an ordinary TRL script but for one base class and one argument. It rewards a short opening.

deepspeed --num_gpus 3 examples/trl_grpo.py --tp 3 --output_dir runs/grpo
On CPUs, add --use_cpu --bf16 false. It takes every option of `GRPOConfig`.
"""

import re
from dataclasses import dataclass
from itertools import product

from datasets import Dataset
from peft import LoraConfig
from transformers import HfArgumentParser
from trl import GRPOConfig, GRPOTrainer

import ds_tp

MAX_TOKENS = 24
QUESTIONS = ("What is {}?", "Describe {}.", "Tell me about {}.", "Why do people like {}?")
SUBJECTS = ("the sea", "a violin", "bread", "the moon", "chess", "a bicycle", "rain", "a library", "coffee", "a cat")


class ParallelGRPOTrainer(ds_tp.ParallelTrainerMixin, GRPOTrainer):
    pass


@dataclass
class Options:
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tp: int = 1
    cp: int = 1
    ep: int = 1


def short_opening(completions: list[list[dict[str, str]]], **_: object) -> list[float]:
    """The first sentence should have about seven words. If fewer were always better, the model would say nothing."""
    openings = (re.split(r"[.!?]", reply["content"])[0] for (reply,) in completions)
    return [-abs(len(opening.split()) - 7) / 10 for opening in openings]


def on_topic(completions: list[list[dict[str, str]]], subject: list[str], **_: object) -> list[float]:
    """The reply should name its subject, or one short sentence would do for every question."""
    pairs = zip(completions, subject, strict=True)
    return [float(each.split()[-1] in reply["content"].lower()) for (reply,), each in pairs]


def chat(question: str) -> list[dict[str, str]]:
    return [{"role": "system", "content": "You are helpful."}, {"role": "user", "content": question}]


def main() -> None:
    parser = HfArgumentParser((Options, GRPOConfig))
    parser.set_defaults(max_steps=15, learning_rate=4e-4, logging_steps=1, max_completion_length=MAX_TOKENS)
    parser.set_defaults(lr_scheduler_type="constant", activation_checkpointing=False)
    options, args = parser.parse_args_into_dataclasses()
    pairs = product(QUESTIONS, SUBJECTS)
    prompts = [{"prompt": chat(question.format(subject)), "subject": subject} for question, subject in pairs]
    trainer = ParallelGRPOTrainer(
        options.model,  # by name, so that each rank reads only its shards
        [short_opening, on_topic],
        args,
        train_dataset=Dataset.from_list(prompts),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
        parallelism=ds_tp.ParallelismConfig(tp=options.tp, cp=options.cp, ep=options.ep),
    )
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.save_model()

    tokenizer = trainer.processing_class
    inputs = tokenizer.apply_chat_template(chat("What is a river?"), add_generation_prompt=True, return_tensors="pt")
    tokens = trainer.model.eval().generate(**inputs, max_new_tokens=MAX_TOKENS)  # all ranks call it
    if trainer.is_world_process_zero():
        print(tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))


if __name__ == "__main__":
    main()
