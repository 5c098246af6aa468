"""Tiny image models, and batches in the form that their processors give."""

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForImageTextToText

from ds_tp.probe.trial import randomized

NAMED = ("qwen3_vl", "qwen3_5", "gemma3", "mistral3")
IMAGE, VIDEO, START, END, VOCABULARY = 96, 97, 98, 99, 101
PATCH, MERGE = 2, 2

_TEXT = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 1}
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2], "partial_rotary_factor": 1.0}
_DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "patch_size": PATCH}
_FIXED = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 6 * PATCH}
_QWEN = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 16}
_QWEN_IDS = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": START}
_QWEN_IDS |= {"vision_end_token_id": END}
_DEEPSTACK = _QWEN | {"deepstack_visual_indexes": [0, 1]}
_CONFIGS = {
    "qwen3_vl": ({"rope_parameters": _ROPE}, _DEEPSTACK, _QWEN_IDS),
    "qwen3_vl_moe": ({"rope_parameters": _ROPE, **_EXPERTS}, _DEEPSTACK, _QWEN_IDS),
    "qwen3_5": ({"rope_parameters": _ROPE, **_DELTA}, _QWEN, _QWEN_IDS),
    # Its tower has a pooling head, which no image reaches. An image is longer than the window.
    "gemma3": (
        {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
        _FIXED,
        {"mm_tokens_per_image": 9, "image_token_index": IMAGE, "boi_token_index": START, "eoi_token_index": END},
    ),
    "mistral3": (
        {"model_type": "mistral"},
        _FIXED | {"model_type": "pixtral", "head_dim": 8, "image_size": 64},
        {"image_token_index": IMAGE},
    ),
    "llava": ({"model_type": "llama"}, _FIXED | {"image_size": 3 * PATCH}, {"image_token_index": IMAGE}),
    "llava_next": ({"model_type": "llama"}, _FIXED, {"image_token_index": IMAGE}),
}


def image_config(kind, text=(), vision=(), **others):
    fields = _CONFIGS[kind]
    parts = {"text_config": _TEXT | fields[0] | dict(text), "vision_config": fields[1] | dict(vision)}
    return AutoConfig.for_model(kind, **parts, **fields[2] | others)


def image_model(kind, seed=0, **changes):
    torch.manual_seed(seed)
    options = {"experts_implementation": "eager"} if "moe" in kind else {}
    return randomized(AutoModelForImageTextToText.from_config(image_config(kind, **changes), **options)).train()


def image_row(kind, shapes, length, generator):
    """One document, with an image for each of `shapes`: its height and width in tokens, if the model takes any."""
    input_ids, images, start = torch.randint(3, IMAGE, (length,), generator=generator), [], 1
    for height, width in shapes if kind not in ("gemma3", "llava") else [(3, 3)] * len(shapes):
        input_ids[start : start + height * width], start = IMAGE, start + height * width + 2
        images.append(_image(kind, height, width, generator))
    assert start <= length
    return {"input_ids": input_ids, "images": images}


def _image(kind, height, width, generator):
    if "qwen" in kind:
        pixels = torch.randn(height * width * MERGE**2, 3 * 2 * PATCH**2, generator=generator)
        return {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, height * MERGE, width * MERGE]])}
    size = [side * PATCH * (1 if kind == "llava" else MERGE) for side in (height, width)]
    pixels = {"pixel_values": torch.randn(1, 3, *size, generator=generator)}
    return pixels | ({"image_sizes": torch.tensor([size])} if kind == "mistral3" else {})


def image_inputs(kind, input_ids, images):
    """What a processor adds to a batch's ids."""
    types = {"gemma3": ["token_type_ids"], "mistral3": [], "llava": []}.get(kind, ["mm_token_type_ids"])
    if kind == "mistral3" and images:
        height, width = torch.cat([image["image_sizes"] for image in images]).amax(0).tolist()
        sides = [(0, width - each["image_sizes"][0, 1], 0, height - each["image_sizes"][0, 0]) for each in images]
        images = [
            each | {"pixel_values": F.pad(each["pixel_values"], at)} for each, at in zip(images, sides, strict=True)
        ]
    joined = {name: torch.cat([image[name] for image in images]) for name in (images[0] if images else ())}
    return joined | dict.fromkeys(types, (input_ids == IMAGE).long())


def image_samples(kind, rows, length=40, seed=0):
    """Each row is a list of documents of equal length, and each document a list of its images' shapes."""
    generator = torch.Generator().manual_seed(seed)
    documents = [image_row(kind, shapes, length // len(row), generator) for row in rows for shapes in row]
    input_ids = torch.cat([each["input_ids"] for each in documents]).view(len(rows), length)
    position_ids = torch.cat([torch.arange(len(each["input_ids"])) for each in documents]).view_as(input_ids)
    images = [image for each in documents for image in each["images"]]
    tokens = {"input_ids": input_ids, "labels": input_ids.masked_fill(input_ids == IMAGE, -100)}
    return tokens | {"position_ids": position_ids} | image_inputs(kind, input_ids, images)
