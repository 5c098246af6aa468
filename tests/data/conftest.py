import json

import pytest

from ds_tp.config import DataConfig
from ds_tp.data import BYTES, demo_text, load_tokenizer, open_dataset
from tests.support.chat_templates import CHATML, save_byte_tokenizer
from tests.support.data_samples import bracketed


@pytest.fixture
def load(tmp_path):
    """Opens a path under `tmp_path`, with a cache of the test's own."""

    def load(name, seq_len=4, tokenizer=BYTES, vocab_size=1000, **settings):
        path = name if name.startswith("hf:") else str(tmp_path / name)
        config = DataConfig(path=path, seq_len=seq_len, **{"cache_dir": str(tmp_path / "cache"), **settings})
        return open_dataset(config, tokenizer=tokenizer, vocab_size=vocab_size, progress=False)

    return load


@pytest.fixture
def jsonl(tmp_path):
    """Writes rows under `tmp_path`, and returns the file's name."""

    def jsonl(*rows, name="rows.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return name

    return jsonl


@pytest.fixture
def make_tokenizer(tmp_path):
    """Trains a small tokenizer in the manner of GPT-2 or of Llama 2, and returns its folder."""
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    def make_tokenizer(style="gpt2", template=None):
        tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
        if style == "gpt2":
            tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
            tokenizer.decoder = decoders.ByteLevel()
        else:  # It adds BOS and a space, and nothing stops a token from spanning words.
            tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
            tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
        trainer = trainers.BpeTrainer(
            vocab_size=600,
            special_tokens=["<unk>", "<s>", "</s>", "<|start|>", "<|end|>"],
            initial_alphabet=[*pre_tokenizers.ByteLevel.alphabet(), "\n"],
            show_progress=False,
        )
        tokenizer.train_from_iterator(demo_text()[:20_000].splitlines(keepends=True), trainer)
        wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>", chat_template=template)
        wrapped.save_pretrained(tmp_path / style)
        return str(tmp_path / style)

    return make_tokenizer


@pytest.fixture
def chat_tokenizer(tmp_path):
    """Saves a tokenizer of bytes that has this chat template, and returns its folder."""
    return lambda template, **options: save_byte_tokenizer(tmp_path / "tokenizer", template, **options)


@pytest.fixture
def read(load, jsonl, chat_tokenizer):
    """One row under a template: its text with the trained tokens in double brackets, and the notices."""

    def read(row, template=CHATML, **options):
        folder = chat_tokenizer(template, **options)
        dataset = load(jsonl(row), seq_len=2**16, tokenizer=folder)
        return bracketed(dataset, load_tokenizer(folder)), list(dataset.notices)

    return read
