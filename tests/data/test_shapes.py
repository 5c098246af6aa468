"""Data loads as people hold it, and the same rows give the same tokens in any shape and container."""

import bz2
import gzip
import json
import lzma
import random

import pytest

from ds_tp.config import DataConfig
from ds_tp.data import open_dataset
from ds_tp.data.sources.textfile import zstd
from ds_tp.errors import UserError
from tests.support.chat_templates import CHATML, TOOLS, assistant, call, user
from tests.support.data_samples import column

ANSWERED = "<|start|>user\nAdd\n2 2<|end|>\n<|start|>assistant\n[[4<|end|>]]\n"
WORDS = ["tide", "é✓", '"quoted"', "back\\slash", "two\nlines", "<b>", "{{ x }}", "😀", "a,b", "\\ud83d", "\u2028x"]


def random_chat(rng, tools):
    def text():
        return " ".join(rng.choices(WORDS, k=rng.randint(1, 4))) + "."

    chat = [{"role": "system", "content": text()}] * rng.randint(0, 1)
    for _ in range(rng.randint(1, 3)):
        chat.append(user(text()))
        if tools and rng.random() < 0.6:
            arguments = rng.choice([{"port": text()}, {"port": text(), "days": rng.randint(0, 9)}, {"scale": 0.5}])
            chat += [assistant(None, tool_calls=[call(arguments)]), {"role": "tool", "content": text()}]
        chat.append(assistant(text()))
    return chat


def as_openai(chat):
    def spelled(turn):
        if calls := turn.get("tool_calls"):
            return turn | {"tool_calls": [call(json.dumps(c["function"]["arguments"])) for c in calls]}
        return turn | {"content": [{"type": "text", "text": turn["content"]}]}

    return {"messages": list(map(spelled, chat))}


def as_sharegpt(chat):
    def spelled(turn):
        if calls := turn.get("tool_calls"):
            return {"from": "function_call", "value": json.dumps(calls[0]["function"])}
        role = {"user": "human", "assistant": "gpt", "tool": "observation"}[turn["role"]]
        return {"from": role, "value": turn["content"]}

    system = "".join(turn["content"] for turn in chat if turn["role"] == "system")
    return {"system": system, "conversations": [spelled(turn) for turn in chat if turn["role"] != "system"]}


def as_prompt_and_completion(chat):
    first = next(index for index, turn in enumerate(chat) if turn["role"] == "assistant")
    return {"prompt": chat[:first], "completion": chat[first:]}


def as_alpaca(chat):
    *history, question, answer = (turn["content"] for turn in chat if turn["role"] != "system")
    instruction, _, given = question.partition("\n")
    pairs = list(map(list, zip(history[::2], history[1::2], strict=True)))
    return {"instruction": instruction, "input": given, "output": answer, "history": pairs} | {
        "system": as_sharegpt(chat)["system"]
    }


def write_in_each_container(folder, rows):
    import datasets
    import pyarrow
    import pyarrow.parquet

    folder.mkdir()
    lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
    files = {
        "a.jsonl": lines,
        "a.json": json.dumps(rows, indent=2, ensure_ascii=False).encode(),
        "one-line.json": json.dumps(rows).encode("utf-16"),
        "a.json.zst": zstd.compress(json.dumps(rows).encode()),
        "frames.jsonl.zst": zstd.compress(lines[:50]) + zstd.compress(lines[50:]),
        "a.jsonl.gz": gzip.compress(lines),
        "a.jsonl.bz2": bz2.compress(lines),
        "a.jsonl.xz": lzma.compress(lines),
    }
    for name, data in files.items():
        (folder / name).write_bytes(data)
    pyarrow.parquet.write_table(table := pyarrow.Table.from_pylist(rows), folder / "a.parquet")
    datasets.Dataset(table).save_to_disk(folder / "saved")
    return [f"{folder.name}/{name}" for name in (*files, "a.parquet", "saved")]


@pytest.mark.parametrize(("seed", "tools"), [(0, False), (1, True)])
def test_random_chats_give_the_same_tokens_in_each_shape_and_container(load, tmp_path, chat_tokenizer, seed, tools):
    from ds_tp.data import load_tokenizer

    rng, folder = random.Random(seed), chat_tokenizer(TOOLS)
    chats, tokenizer = [random_chat(rng, tools) for _ in range(12)], load_tokenizer(folder)
    tokens, labels = [], []
    for chat in chats:  # spelled out by hand, a turn at a time
        tokens.append([]), labels.append([])
        for turn in chat:
            calls = (json.dumps(c["function"]["arguments"], ensure_ascii=False) for c in turn.get("tool_calls", ()))
            said = turn["content"] or f"tide({next(calls)})"
            for text, is_own in ((f"<|start|>{turn['role']}\n", False), (f"{said}<|end|>", True), ("\n", False)):
                tokens[-1] += (ids := tokenizer.encode(text))
                labels[-1] += ids if is_own and turn["role"] == "assistant" else [-100] * len(ids)
    shapes = [lambda chat: {"messages": chat}, as_openai, as_sharegpt, as_prompt_and_completion]
    for number, shape in enumerate(shapes if tools else [*shapes, as_alpaca]):
        for name in write_in_each_container(tmp_path / str(number), list(map(shape, chats))):
            dataset = load(name, seq_len=1000, pack=False, tokenizer=folder)
            spans = list(map(dataset.span, range(len(dataset))))
            assert [span.input_ids.tolist() for span in spans] == tokens, name
            assert [span.labels.tolist() for span in spans] == labels, name
            assert not dataset.notices


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Add", "input": "2 2", "output": "4"},
        {"instruction": "Add\n2 2", "input": float("nan"), "output": "4", "system": None},
        {"instruction": "Add", "context": "2 2", "response": "4"},
        {"instruction": None, "input": "Add\n2 2", "output": "4"},
        {"prompt": "Add\n2 2", "response": "4"},
        {"prompt": json.dumps([user("Add\n2 2")]), "completion": json.dumps([assistant("4")])},
        {"prompt": [user("Add\n2 2")], "completion": json.dumps(assistant("4"))},
        {"prompt": json.dumps([user("Add\n2 2")]), "completion": "4"},
        {"prompt": [user("Add\n2 2")], "completion": "4", "label": True},
        {"conversation": json.dumps([{"role": "Human", "content": "Add\n2 2"}, {"role": "model", "content": "4"}])},
    ],
)
def test_the_answer_is_trained_on(read, row):
    assert read(row) == (ANSWERED, [])


@pytest.mark.parametrize("output", [{"role": "admin", "content": "a"}, {"sum": 4}, [user("a"), assistant("b")], []])
def test_a_completion_that_is_json_stays_text(read, output):
    text = json.dumps(output)
    assert read({"prompt": "{}", "completion": text}) == (f"{{}}[[{text}</s>]]", [])
    assert read({"prompt": json.dumps([user("Add\n2 2")]), "completion": text}) == (ANSWERED.replace("4", text), [])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("documents", ["a.pdf"]),
        ("system", {"os": "x"}),
        ("functions", 3),
        ("chat_template_kwargs", "a"),
        ("label", "bad"),
    ],
)
def test_metadata_under_a_name_that_we_read_is_passed_over(read, name, value):
    row = {"messages": [user("Add\n2 2"), assistant("4")], name: value}
    assert read(row) == (ANSWERED, [f"Fields that change neither tokens nor labels: {name!r}."])


def test_an_answer_in_the_prompt_is_context(read):
    row = {"prompt": [user("Hi"), assistant("Yes?"), user("Add\n2 2")], "completion": [assistant("4")]}
    assert read(row)[0] == "<|start|>user\nHi<|end|>\n<|start|>assistant\nYes?<|end|>\n" + ANSWERED


def test_a_prompt_and_completion_of_text_need_no_template(read, load, jsonl, make_tokenizer):
    from ds_tp.data import load_tokenizer

    assert read({"prompt": "2+2=", "completion": "4"}, bos=True) == ("<s>2+2=[[4</s>]]", [])
    assert column(load(jsonl({"prompt": "ab", "completion": "cd"})), "labels") == [[-100, -100, 99, 100]]
    folder = make_tokenizer()  # in which " the" is one token
    (the,) = load_tokenizer(folder).encode(" the")
    labels = load(jsonl({"prompt": "of ", "completion": "the"}), seq_len=9, tokenizer=folder).span(0).labels
    assert labels[labels != -100].tolist() == [the, 2]


def test_an_instruction_needs_no_template(read):
    text, (notice,) = read({"instruction": "Add", "input": "2 2", "output": "4"}, None)
    assert text == "Add\n2 2\n\n[[4</s>]]" and "for lack of a chat template" in notice


def test_fields_that_are_passed_over_are_named(read):
    assert read({"text": "a", "url": "b", "instruction": "c"})[1] == [
        "Fields that change neither tokens nor labels: 'instruction'."
    ]
    assert "'files'" in read({"messages": [user("a"), assistant("b")], "files": ["a.pdf"]})[1][0]
    assert "'train_on'" in read({"input_ids": [1, 2], "train_on": [0, 1]})[1][0]


@pytest.mark.parametrize(
    ("name", "no", "yes"), [("label", False, True), ("kto_tag", "false", "true"), ("kto_tag", 0, 1)]
)
def test_an_answer_labelled_false_is_left_out(load, jsonl, name, no, yes):
    dataset = load(
        jsonl({"prompt": "a", "completion": "bad", name: no}, {"prompt": "a", "completion": "good", name: yes}), 8
    )
    assert dataset.tokens == 5 and "labelled false" in dataset.notices[0]


@pytest.mark.parametrize(
    ("row", "name", "value"),
    [
        ({"prompt": "a", "completion": "b"}, "label", 0),
        ({"prompt": "a", "completion": "b"}, "label", "False"),
        ({"input_ids": [97, 98]}, "label", False),
        ({"input_ids": [97, 98]}, "weight", 0.0),
        ({"text": "ab"}, "masked", True),
    ],
)
def test_a_mark_that_may_mean_something_else_is_named(load, jsonl, row, name, value):
    dataset = load(jsonl(row | {name: value}, row | {name: 0.5}), seq_len=2)
    assert [labels[1] for labels in column(dataset, "labels")] == [98, 98]
    assert dataset.notices[0].startswith(f"Rows whose {name!r} is {json.dumps(value)}, which are still trained on: 1.")


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"question": "a", "answer": "b"}, "'instruction' and 'output'"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "preference pairs"),
        ({"instruction": "a", "output": 4}, "output is 4"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, "history is"),
        ({"conversations": [{"from": "function_call", "value": "tide"}]}, "a tool call of message 1 is 'tide'"),
        ({"messages": [user("a")], "tools": "tide"}, "tools is 'tide'"),
        ({"input_ids": [1, 2], "completion_mask": [1]}, "completion_mask has 1 values"),
        ({"input_ids": [1, 2], "seq_lengths": [1]}, "add up to 2"),
    ],
)
def test_a_row_of_no_known_shape_is_refused(read, row, problem):
    with pytest.raises(UserError, match=f"line 1: .*{problem}"):
        read(row)


@pytest.mark.parametrize("name", ["completion_mask", "assistant_masks", "loss_mask"])
def test_a_mask_beside_tokens_is_honoured(load, jsonl, name):
    rows = [{"input_ids": [1, 2, 3, 4, 5], name: mask} for mask in ([0, 0, 0, 1, 1], [False] * 3 + [True] * 2)]
    dataset = load(jsonl(*rows, rows[0] | {"labels": [1, 2, 3, 4, -100]}), seq_len=5)
    assert column(dataset, "labels") == [[-100, -100, -100, 4, 5]] * 2 + [[-100, -100, -100, 4, -100]]


def test_the_lengths_of_packed_documents_are_honoured(load, jsonl):
    assert column(load(jsonl({"input_ids": [1, 2, 3, 4], "seq_lengths": [1, 3]})), "position_ids") == [[0, 0, 1, 2]]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('[\n{"text": "a"},\n{"text": b}\n]', "line 3, in row 2: the array is not valid JSON"),
        ('[{"text": "a"},\n{"text": "b"', "line 2, in row 2"),
        ('[{"text": "a"}]\n[{"text": "b"}]', "line 2.*trailing"),
        ('[{"text": "a"}, {"text": "\\ud83d b"}]', "row 2: .*ud83d.*half a character"),
        ('[{"text": "a"}, "b"]', "row 2: 'b' is not an object"),
        ('{\n "data": []\n}', "line 1.*one array"),
        ("[]", "is empty"),
    ],
)
def test_a_bad_array_is_refused_with_the_place(load, tmp_path, text, problem):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(UserError, match=rf"a\.json.* ?{problem}"):
        load("a.json")


def test_an_array_is_read_as_far_as_it_is_needed(tmp_path):
    from ds_tp.data.sources.textfile import json_rows

    rows = [{"text": "😀\\" * 999, "hash": 2**70, "score": 0.5}] * 300
    (tmp_path / "a.json").write_text(json.dumps(rows))
    shares = []
    found = json_rows(tmp_path / "a.json", shares.append)
    assert next(found).fields == rows[0] and shares[-1] < 0.1
    assert [row.fields for row in found] == rows[1:]


@pytest.mark.parametrize("data", [zstd.compress(b'{"text": "a"}\n' * 99)[:-3], b"text"])
def test_a_cut_zstd_file_is_refused(load, tmp_path, data):
    (tmp_path / "a.jsonl.zst").write_bytes(data)
    with pytest.raises(UserError, match=r"Cannot read .*a\.jsonl\.zst"):
        load("a.jsonl.zst")


def test_a_folder_of_json_arrays(load, jsonl, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "a.json").write_text('[{"text": "abcd"}]')
    assert column(load("in")) == [list(b"abcd")]
    jsonl({"text": "efgh"}, name="in/b.jsonl")
    (tmp_path / "in" / "c.json").write_text('[{"file": "a.json", "rows": 1}]')
    assert column(load("in")) == [list(b"abcd"), list(b"efgh")]
    assert "c.json was taken for metadata" in load("in").notices[1]
    config = DataConfig(path=tmp_path / "in", seq_len=4, cache_dir=tmp_path / "cache")
    assert column(open_dataset(config, tokenizer="bytes", vocab_size=256, cache_format=2)) == [list(b"efgh")]


@pytest.mark.parametrize(
    "text",
    [
        '{"id": 0}\n{"text": "ab"}',
        '{"text": "a\n{"text": "ab"}',
        '[null, {"text": "ab"}]',
        '[{"text": "ab",}]',
        '{\n "text": "ab"\n}\n{\n "text": "cd"\n}',
    ],
)
def test_a_bad_first_row_does_not_make_a_file_metadata(load, jsonl, tmp_path, text):
    jsonl({"text": "efgh"}, name="in/b.jsonl")
    info = {"mine": {"columns": {"messages": "turns", "text": "body"}}}
    for number, metadata in enumerate([json.dumps(info), json.dumps(info, indent=2), '["text"]', "[NaN]", ""]):
        (tmp_path / "in" / f"info{number}.json").write_text(metadata)
    assert column(load("in")) == [list(b"efgh")]
    (tmp_path / "in" / "a.json").write_text(text)
    with pytest.raises(UserError, match=r"a\.json, (line|row) 1"):
        load("in")


def test_held_out_files_are_left_out_of_the_training_data(load, jsonl, tmp_path):
    jsonl({"text": "abcd"}, name="data/train.jsonl")
    jsonl({"text": "efgh"}, name="data/valid.jsonl")
    (tmp_path / "link.jsonl").symlink_to(tmp_path / "data" / "valid.jsonl")
    for path, eval_path in (("data", "data/valid.jsonl"), ("data/*.jsonl", "link.jsonl"), ("data", "data/../data/v*")):
        dataset = load(path, eval_path=str(tmp_path / eval_path))
        assert column(dataset) == [list(b"abcd")]
        assert dataset.notices == (
            f"Files of data.eval_path, left out of the training data: 1, such as {tmp_path}/data/valid.jsonl.",
        )
    assert "not held out" in load("data", eval_path=str(tmp_path / "data")).notices[0]


@pytest.mark.parametrize("text", ['[{"text": "abcd"}]', '{"text": "ab"}\n{"text": "cd"}'])
def test_a_held_out_file_does_not_make_the_training_file_metadata(load, jsonl, tmp_path, text):
    held_out = str(tmp_path / jsonl({"text": "efgh"}, name="data/valid.jsonl"))
    (tmp_path / "data" / "info.json").write_text('{"version": 1}')
    assert "not held out" in load("data", eval_path=held_out).notices[-1]
    (tmp_path / "data" / "train.json").write_text(text)
    assert column(load("data", eval_path=held_out)) == [list(b"abcd")]


def test_a_system_turn_with_null_content_is_no_turn(read):
    chat = [user("a"), assistant("b")]
    assert read({"messages": [{"role": "system", "content": None}, *chat]}) == read({"messages": chat})
    with pytest.raises(UserError, match="a role and a content"):
        read({"messages": [{"role": "system", "text": "Be brief."}, *chat]})


def test_token_type_ids_of_plain_text_change_nothing(read):
    assert read({"input_ids": [70, 71, 72], "token_type_ids": [0, 0, 0]})[0] == read({"input_ids": [70, 71, 72]})[0]


@pytest.mark.parametrize(
    ("question", "fields", "message"),
    [
        ("<image>What is it?", {"images": ["a.png"]}, "<image> stands for the row's 'images'"),
        ("<video>", {"videos": ["a.mp4"]}, "only text can be trained on"),
        ("What is it?", {"images": ["a.png"]}, "'messages' comes with 'images'"),
        ("Who speaks?", {"audio_path": "a.wav"}, "only text can be trained on"),
        ("a", {"chosen": "b", "rejected": "c"}, "preference pair"),
        ("a", {"rejected_response": "c"}, "preference pair"),
    ],
)
def test_a_chat_with_media_or_a_rejected_answer_is_refused(read, question, fields, message):
    row = {"messages": [user(question), assistant("b")]}
    with pytest.raises(UserError, match=message):
        read(row | fields)
    assert read(row | dict.fromkeys(fields))[0] == read(row)[0]


def test_an_image_beside_a_document_is_metadata_and_an_empty_one_is_none(read):
    assert read({"text": "News.", "image": "a.png"})[0] == read({"text": "News."})[0]
    row = {"messages": [user("a"), assistant("b")]}
    assert read(row | {"images": "[]", "image": {"bytes": None, "path": None}, "video": False})[0] == read(row)[0]


@pytest.mark.parametrize("name", ["rows.parquet", "saved"])
def test_of_a_table_with_images_only_the_rows_that_have_one_are_refused(load, tmp_path, name):
    import datasets

    def save(images):
        table = datasets.Dataset.from_dict({"prompt": ["a"] * 70, "completion": ["b"] * 70, "images": images})
        table = table.cast_column("images", datasets.List(datasets.Image()))
        (table.save_to_disk if name == "saved" else table.to_parquet)(tmp_path / name)

    save([[]] * 69 + [[{"bytes": b"never decoded", "path": None}]])
    with pytest.raises(UserError, match="row 70: 'completion' comes with 'images'"):
        load(name)
    save([[]] * 69 + [None])
    assert load(name).tokens == 140


def test_the_cure_for_an_sft_split_with_preference_fields_works(load, jsonl, chat_tokenizer, tmp_path, monkeypatch):
    import datasets

    good, bad = ([user("Tide?"), assistant(answer)] for answer in ("High.", "No."))
    row, folder = {"prompt": "Tide?", "chosen": good, "rejected": bad, "messages": good}, chat_tokenizer(CHATML)
    with pytest.raises(UserError) as refusal:
        load(jsonl(row, name="sft.jsonl"), 64, folder)
    monkeypatch.chdir(tmp_path)
    assert ".remove_columns(['chosen', 'rejected']).to_json('rows.jsonl')" in str(refusal.value)
    datasets.Dataset.from_list([row]).remove_columns(["chosen", "rejected"]).to_json("rows.jsonl")
    plain = load(jsonl({"messages": good}, name="plain.jsonl"), 64, folder)
    assert load("rows.jsonl", 64, folder).fingerprint == plain.fingerprint
