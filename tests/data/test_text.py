import pytest

from ds_tp.data import demo_text, load_tokenizer
from ds_tp.data.encode import text
from ds_tp.data.sources import textfile
from ds_tp.errors import UserError
from tests.support.data_samples import stream


@pytest.mark.parametrize("style", ["gpt2", "llama"])
def test_a_document_tokenised_in_pieces_equals_it_tokenised_whole(
    load, jsonl, tmp_path, make_tokenizer, monkeypatch, style
):
    monkeypatch.setattr(textfile, "BLOCK", 700)  # over a hundred cuts
    document = demo_text()[:100_000] + " " * 2000 + "1" * 2000 + "文字。" * 1000 + "end</s>" * 1000
    (tmp_path / "a.txt").write_text(document, encoding="utf-8")
    folder = make_tokenizer(style)
    tokenizer = load_tokenizer(folder)
    whole = [*tokenizer(document)["input_ids"], tokenizer.eos_token_id]
    dataset = load("a.txt", seq_len=len(whole), tokenizer=folder)
    assert stream(dataset) == whole
    assert dataset.read([0])["position_ids"].tolist() == [list(range(len(whole)))]
    assert load(jsonl({"text": document}), tokenizer=folder).fingerprint == dataset.fingerprint


def test_each_row_gets_the_usual_special_tokens_and_eos(load, jsonl, make_tokenizer):
    folder = make_tokenizer("llama")
    first, second = load_tokenizer(folder)(["one row", "another"], add_special_tokens=False)["input_ids"]
    dataset = load(jsonl({"text": "one row"}, {"text": "another"}), seq_len=64, tokenizer=folder)
    assert stream(dataset) == [1, *first, 2, 1, *second, 2]


def test_text_with_no_place_to_cut_is_refused(load, tmp_path, make_tokenizer, monkeypatch):
    monkeypatch.setattr(text, "MAX_LINE", 100_000)
    (tmp_path / "a.txt").write_text("a" * 200_000)
    with pytest.raises(UserError, match=r"a\.txt.*without the end of a word"):
        load("a.txt", tokenizer=make_tokenizer())


def test_only_text_needs_a_tokenizer(load, jsonl, tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    assert len(load(jsonl({"input_ids": [1, 2]}), tokenizer=str(folder))) == 1
    name = jsonl({"text": "ab"})
    with pytest.raises(UserError, match="line 1: 'text' needs a tokenizer"):
        load(name, tokenizer=None)
    with pytest.raises(UserError, match="Cannot load a tokenizer"):
        load(name, tokenizer=str(folder))
    (folder / "config.json").write_text('{"model_type": "qwen2"}')
    with pytest.raises(UserError, match="holds no tokenizer"):
        load(name, tokenizer=str(folder))
