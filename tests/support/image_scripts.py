"""Scripts that train on images: processors that need no torchvision, and data with several images in a row or none."""

from dataclasses import dataclass, replace

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support.images import END, IMAGE, MERGE, PATCH, START, VIDEO, VOCABULARY, image_model
from tests.support.mixin_runs import ANSWERS, Script, texts
from tests.support.trl_scripts import completion_for, script_for

_MARKS = {"image_token": "<image>", "video_token": "<video>", "boi_token": "<start>", "eoi_token": "<end>"}
_TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "{{ ' <eos>' if message.role == 'assistant' else ' w3' }}{% endfor %}"
)
# In order and four to a step, the rows give a step with no image, and one with none in its first micro-batch.
IMAGES_BY_ROW = [2, 0, 1, 1, 0, 0, 0, 0, 0, 0, 1, 0, 3, 1]
IN_ORDER = {"train_sampling_strategy": "sequential", "per_device_train_batch_size": 2, "max_steps": 3}


class QwenProcessor(transformers.ProcessorMixin):
    """transformers' own needs torchvision, for video."""

    return_mm_token_type_ids = True
    image_token, image_token_id = "<image>", IMAGE

    def __init__(self, image_processor=None, tokenizer=None, chat_template=None):
        super().__init__(image_processor, tokenizer, chat_template=chat_template)

    def replace_image_token(self, image_inputs, image_idx, **_):
        return self.image_token * int(image_inputs["image_grid_thw"][image_idx].prod() // MERGE**2)


class MistralProcessor(QwenProcessor):
    return_mm_token_type_ids = False

    def replace_image_token(self, image_inputs, image_idx, **_):
        height, width = (int(side) // (PATCH * MERGE) for side in image_inputs["image_sizes"][image_idx])
        return "<video>".join([self.image_token * width] * height)  # a token between the rows, as in Pixtral's


def processor_for(kind, padding_side="right"):
    names = {number: f"w{number}" for number in range(VOCABULARY)} | {0: "<pad>", 1: "<eos>", 2: "<unk>"}
    names |= dict(zip((IMAGE, VIDEO, START, END), _MARKS.values(), strict=True))
    words = Tokenizer(models.WordLevel({name: number for number, name in names.items()}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    options = {"pad_token": "<pad>", "eos_token": "<eos>", "extra_special_tokens": _MARKS, "padding_side": padding_side}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, **options)
    template = _TEMPLATE.replace("IMAGE", "<start>" if kind == "gemma3" else "<start><image><end>")
    if kind == "gemma3":
        images = transformers.Gemma3ImageProcessorPil(size={"height": 6 * PATCH, "width": 6 * PATCH})
        return transformers.Gemma3Processor(images, tokenizer, chat_template=template, image_seq_length=9)
    if kind == "mistral3":
        side = PATCH * MERGE
        images = transformers.PixtralImageProcessorPil(patch_size={"height": side, "width": side})
        return MistralProcessor(images, tokenizer, template)
    images = transformers.Qwen2VLImageProcessorPil(patch_size=PATCH, size={"shortest_edge": 16, "longest_edge": 10**4})
    return QwenProcessor(images, tokenizer, template)


def save_image_model(folder, kind):
    image_model(kind).save_pretrained(folder)
    image_model(kind, seed=1).save_pretrained(folder / "reference")
    processor = processor_for(kind)
    (processor if kind == "gemma3" else processor.tokenizer).save_pretrained(folder)
    return folder


def rows_with_images(trainer, counts, seed=0):
    draw = np.random.default_rng(seed)

    def words(first_seed):  # none of the special tokens
        return [
            " ".join(f"w{int(word[1:]) % 90 + 4}" for word in row.split()) for row in texts(first_seed, len(counts))
        ]

    def image():
        return Image.fromarray(draw.integers(256, size=(*PATCH * MERGE * draw.integers(2, 5, 2), 3), dtype=np.uint8))

    rows = [{"images": [image() for _ in range(count)]} for count in counts]
    answers = ANSWERS.get(trainer, ["completion"] * (trainer == "Trainer"))
    for column_seed, name in enumerate(["prompt", *answers], seed):
        for row, text in zip(rows, words(column_seed), strict=True):
            row[name] = [{"role": "user" if name == "prompt" else "assistant", "content": text}]
    return [row | ({"label": number % 3 > 0} if trainer == "KTOTrainer" else {}) for number, row in enumerate(rows)]


@dataclass(frozen=True)
class Collator:
    """What a script for the plain Trainer would write. `packs` puts the rows end to end."""

    processor: object
    packs: bool

    def __call__(self, rows):
        if not self.packs:
            return self._padded(rows)
        alone = [self._padded([row]) for row in rows]
        batch = {name: values for name, values in self._padded(rows).items() if name != "attention_mask"}
        batch |= {
            name: torch.cat([each[name] for each in alone], 1) for name in batch if name.endswith(("ids", "labels"))
        }
        positions = torch.cat([torch.arange(each["input_ids"].shape[1]) for each in alone])[None]
        batch["labels"] = batch["labels"].masked_fill(positions == 0, -100)
        if "mm_token_type_ids" in batch and "token_type_ids" not in batch:  # any three axes will do
            positions = torch.stack([positions, positions // 2, positions % 5, positions % 7])
        return batch | {"position_ids": positions, "use_cache": False}

    def _padded(self, rows):
        def chat(row):
            parts = [{"type": "image", "image": image} for image in row["images"]]
            question = {"role": "user", "content": [*parts, {"type": "text", "text": row["prompt"][0]["content"]}]}
            return [
                question,
                {"role": "assistant", "content": [{"type": "text", "text": row["completion"][0]["content"]}]},
            ]

        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "processor_kwargs": {"padding": True}}
        batch = dict(self.processor.apply_chat_template(list(map(chat, rows)), **options))
        is_ignored = (batch["attention_mask"].cumsum(1) * batch["attention_mask"] < 2) | (batch["input_ids"] == IMAGE)
        return batch | {"labels": batch["input_ids"].masked_fill(is_ignored, -100)}


@dataclass(frozen=True)
class ImageData:
    """A `Script`'s `extras`."""

    kind: str
    trainer: str
    others: object = None  # further `extras`
    padding_side: str = "right"
    packs: bool = False
    freezes_tower: bool = False
    counts: tuple = tuple(IMAGES_BY_ROW)

    def __call__(self, model):
        from datasets import Dataset

        if self.freezes_tower:
            model.get_encoder("image").requires_grad_(False)
        processor = processor_for(self.kind, self.padding_side)
        rows = rows_with_images(self.trainer, self.counts), rows_with_images(self.trainer, self.counts[:4], 10)
        train, held_out = rows if self.trainer == "Trainer" else map(Dataset.from_list, rows)
        given = {"processing_class": processor, "train_dataset": train, "eval_dataset": held_out}
        given |= {"data_collator": Collator(processor, self.packs)} if self.trainer == "Trainer" else {}
        return given | (self.others(model) if self.others else {})


@dataclass(frozen=True)
class Reference:
    folder: object

    def __call__(self, _model):
        return {"ref_model": transformers.AutoModelForImageTextToText.from_pretrained(self.folder)}


class WithoutKeyBias:
    """A bias of SigLIP's keys changes nothing, so its gradient would be all rounding."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        for name, parameter in self.model.named_parameters():
            if name.endswith("k_proj.bias"):
                parameter.requires_grad_(False)


class TextCompletions(WithoutKeyBias):
    def _generate_single_turn(self, prompt_ids, *_, **__):
        completions = [[word % IMAGE for word in completion_for(ids, row)] for row, ids in enumerate(prompt_ids)]
        return (completions, None, None) if self._name == "GRPO" else completions


def image_script(folder, kind, trainer, arguments=None, lora=None, **data):
    if trainer in ("GRPO", "RLOO", "Distillation"):
        script = script_for(trainer, folder, arguments, (folder / "reference",), lora=lora)
        # TRL needs prompts that are padded on the left, and that all have images.
        data = {"counts": (1, 2, 1) * 3, "padding_side": "left"} | data
        return replace(script, extras=ImageData(kind, script.kind, script.extras, **data), methods=TextCompletions)
    trainer = trainer if trainer == "Trainer" else f"{trainer}Trainer"
    own = {"remove_unused_columns": False} if trainer == "Trainer" else {"max_length": None, "pad_to_multiple_of": None}
    others = Reference(folder / "reference") if trainer in ("DPOTrainer", "KTOTrainer") and not lora else None
    extras, by_name = ImageData(kind, trainer, others, **data), trainer == "SFTTrainer" and "freezes_tower" not in data
    arguments = IN_ORDER | own | (arguments or {})
    return Script(folder, trainer, arguments, lora=lora, by_name=by_name, extras=extras, methods=WithoutKeyBias)
