"""What a model computes untouched, with no packing, padding or sharding: the definition of exact."""

from collections.abc import Callable
from itertools import groupby, pairwise
from operator import itemgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ds_tp.context_parallel.collator import Samples, real_tokens
from ds_tp.conventions import IGNORE_INDEX
from ds_tp.errors import UserError
from ds_tp.hf.classifier import pooled_positions, score_layer
from ds_tp.hf.moe import balancing_of
from ds_tp.models.images.inputs import TOKEN_TYPES, Images, has_images, part_of


def logits_of(model: Callable[..., Any], input_ids: Tensor, position_ids: Tensor, **images: Tensor) -> Tensor:
    """The logits of one document, whose ids are `[1, length]`. A classifier gives its score for every token."""
    return _outputs_of(model, input_ids, position_ids, **images).logits


def per_document_loss(reference: nn.Module, samples: Samples) -> Tensor:
    """Run each document through the model by itself, forward and backward. Returns the loss over all of them.

    A balancing loss adds its gradient: the mean over the rows of what transformers computes for one row.
    """
    input_ids, labels, position_ids = fields_of(samples, next(reference.parameters()).device)
    documents, balancing = documents_of(position_ids), balancing_of(reference)
    counted = sum(int((labels[document][1:] != IGNORE_INDEX).sum()) for document in documents)
    total, is_real = input_ids.new_zeros((), dtype=torch.float32), real_tokens(input_ids, labels)
    for row, in_row in groupby(documents, itemgetter(0)):
        router_logits = []
        for document in in_row:
            images = images_of(reference, samples, document)
            outputs = _outputs_of(reference, input_ids[document][None], position_ids[document][None], **images)
            # Over a large vocabulary, torch's fp32 softmax alone would put the gradients beyond the tolerance.
            loss = F.cross_entropy(outputs.logits[0, :-1].double(), labels[document][1:], reduction="sum")
            (loss / max(counted, 1)).backward(retain_graph=bool(balancing))
            total += loss.detach() / max(counted, 1)
            router_logits += [outputs.router_logits] if balancing else []
        if balancing and is_real[row].any():
            layers = tuple(map(torch.cat, zip(*router_logits, strict=True)))
            loss = balancing.own_loss(layers, layers[0].shape[-1], balancing.top_k, is_real[row][None])
            (balancing.coefficient * loss / len(input_ids)).backward()
    return total


def fields_of(samples: Samples, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The ids, the labels and the positions."""
    input_ids = torch.as_tensor(samples["input_ids"], device=device)
    in_order = torch.arange(input_ids.shape[1]).expand_as(input_ids)
    labels, position_ids = samples.get("labels", input_ids), samples.get("position_ids", in_order)
    return input_ids, torch.as_tensor(labels, device=device), torch.as_tensor(position_ids, device=device)


def images_of(reference: Any, samples: Samples, document: tuple[int, slice]) -> dict[str, Tensor]:
    """The model's inputs for one document's images, if it has any."""
    if not has_images(samples):
        return {}
    fields = {name: torch.as_tensor(samples[name]) for name in ("input_ids", *TOKEN_TYPES) if name in samples}
    part = part_of(fields, (None, *document), Images.of(samples, reference.config.image_token_id))
    del part["input_ids"]
    return {name: values.to(reference.device) for name, values in part.items() if has_images(part)}


def documents_of(position_ids: Tensor) -> list[tuple[int, slice]]:
    return [
        (row, slice(start, stop))
        for row, positions in enumerate(position_ids.tolist())
        for start, stop in pairwise([0, *(at for at in range(1, len(positions)) if positions[at] == 0), len(positions)])
    ]


def _outputs_of(model: Callable[..., Any], input_ids: Tensor, position_ids: Tensor, **images: Tensor) -> Any:
    # Some models count their positions from another number than 0, so the usual ones are left to them.
    is_usual = torch.equal(position_ids[0].cpu(), torch.arange(position_ids.shape[1]))
    positions = {} if is_usual else {"position_ids": position_ids.to(input_ids.device)}
    # With a mask given, transformers does not take a jump in the positions for a new document.
    inputs = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids), "use_cache": False, **positions}
    inputs |= images
    return _unpooled_outputs(model, layer, inputs) if (layer := score_layer(model)) else model(**inputs)


def _unpooled_outputs(classifier: Any, layer: nn.Module, inputs: dict[str, Any]) -> Any:
    """A classifier's outputs, with the scores of all tokens as its logits."""
    found: list[Tensor] = []
    with layer.register_forward_hook(lambda _, __, scores: found.append(scores)):
        outputs = classifier(**inputs)
    position = pooled_positions(classifier, inputs["input_ids"])
    if len(found) != 1 or found[0].ndim != 3 or not torch.equal(found[0][0, position], outputs.logits):
        raise UserError("its logits are not the scores of a row's last token")
    outputs.logits = found[0]
    return outputs
