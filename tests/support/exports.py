"""Sources, tokenizers and runs for the tests of export."""

import json

import torch
from tokenizers import Tokenizer, models, pre_tokenizers

from ds_tp.cli import main
from tests.support.tiny import SHAPE, run_config, tiny_model, train_on_ranks

WORDS = ["<eos>", "<bos>", "yes", "<turn>", "<end>", "<pad>", "<unk>", "user", "assistant", "why", "no"]
EOS, BOS, YES, TURN, END, PAD = range(6)
TEMPLATE = (
    "{% for message in messages %}<turn> {{ message.role }} {{ message.content }} <end>\n{% endfor %}"
    "{{ '<turn> assistant ' if add_generation_prompt }}"
)
QUESTION = [{"role": "user", "content": "why"}]
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3_ROPE |= {"original_max_position_embeddings": 16}
# The shape of `tiny_model`, with no token ids.
SIZES = {name: value for name, value in SHAPE.items() if not name.endswith("_token_id")}


def read_json(path):
    return json.loads(path.read_text())


def write_tokenizer(folder, **settings):
    """A tokenizer of words, in the files that transformers 4 wrote."""
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.add_special_tokens([word for word in WORDS if word.startswith("<")])
    folder.mkdir(exist_ok=True)
    words.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<eos>", **settings}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": settings["eos_token"]}))
    return folder


def write_source(folder, generation=None, **fields):
    """A model as transformers 4 wrote it, with a base model's tokenizer."""
    fields = SIZES | {"bos_token_id": EOS, "eos_token_id": EOS, "rope_theta": 500, "rope_scaling": None} | fields
    model = tiny_model(**fields)
    model.save_pretrained(folder)
    fields |= {"architectures": [type(model).__name__], "torch_dtype": "float32", "transformers_version": "4.40.1"}
    (folder / "config.json").write_text(json.dumps(fields))
    (folder / "generation_config.json").unlink()
    if generation:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return write_tokenizer(folder)


def tune(folder, model, steps=1, row=None, **changes):
    """A run on one rank, by default on a chat whose answer is "yes"."""
    row = row or {"messages": [*QUESTION, {"role": "assistant", "content": "yes"}]}
    (folder / "data.jsonl").write_text(8 * (json.dumps(row) + "\n"))
    changes |= {f"model.{key}": value for key, value in {"name_or_path": None, **model}.items()}
    train_on_ranks(run_config(folder, folder / "run", steps=steps, **{"data.pack": False, **changes}))
    return folder / "run"


def exported(run, out, *flags):
    assert main(["export", str(run), str(out), *map(str, flags)]) == 0
    return out


def save_as_bin(model, folder, shards=1, **options):
    """As transformers 4 did with `safe_serialization=False`."""
    model.config.save_pretrained(folder)
    state = model.state_dict()
    files = [f"pytorch_model-{number + 1:05d}-of-{shards:05d}.bin" for number in range(shards)]
    weight_map = {name: files[at % shards] if shards > 1 else "pytorch_model.bin" for at, name in enumerate(state)}
    for file in set(weight_map.values()):
        torch.save({name: state[name] for name in state if weight_map[name] == file}, folder / file, **options)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return folder
