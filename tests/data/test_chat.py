from itertools import groupby

import pytest

from ds_tp.data import load_tokenizer
from ds_tp.errors import UserError
from tests.support.chat_templates import CHATML, template
from tests.support.data_samples import column, stream

CHAT = [
    {"role": "user", "content": "Say assistant"},
    {"role": "assistant", "content": "assistant"},
    {"role": "user", "content": "And ✓?"},
    {"role": "assistant", "content": "the ✓ "},
]


CASES = {
    "plain": (CHATML, ["assistant<|end|>", "the ✓ <|end|>"]),
    "trims": (template("{{ m.content | trim }}"), ["assistant<|end|>", "the ✓<|end|>"]),
    "ends in EOS": (template("{{ m.content }}", "</s>"), ["assistant<|end|>", "the ✓ <|end|>"]),
    "has marks": (
        template("{% generation %}{{ m.content }}{% endgeneration %}"),
        ["assistant<|end|>", "the ✓ <|end|>"],
    ),
    "thinks in the last turn": (
        template("{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}{{ m.content }}"),
        ["assistant<|end|>", "<think></think>the ✓ <|end|>"],
    ),
    "has no generation prompt": (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ ' </s>' if m.role == 'assistant' }}{% endfor %}",
        [" assistant </s>", " the ✓  </s>"],
    ),
}


def trained(dataset, tokenizer):
    runs = groupby(column(dataset, "labels")[0], lambda label: label != -100)
    return [tokenizer.decode(list(run)) for counted, run in runs if counted]


@pytest.mark.parametrize("case", CASES)
def test_only_the_assistants_turns_are_trained_on(load, jsonl, make_tokenizer, case):
    source, expected = CASES[case]
    folder = make_tokenizer(template=source)
    tokenizer = load_tokenizer(folder)
    dataset = load(jsonl({"messages": CHAT}), seq_len=128, tokenizer=folder)
    assert stream(dataset) == tokenizer.apply_chat_template(CHAT)["input_ids"]
    assert trained(dataset, tokenizer) == expected


def test_tool_calls_are_trained_on_and_their_results_are_not(load, jsonl, make_tokenizer):
    calls = "{% if m.tool_calls is defined %}call {{ m.tool_calls[0].name }}{% endif %}"
    folder = make_tokenizer(template="{{ tools[0].name }}" + template("{{ m.content }}" + calls))
    messages = [
        {"role": "user", "content": "Time?", "tool_calls": None},
        {"role": "assistant", "content": None, "tool_calls": [{"name": "clock"}]},
        {"role": "tool", "content": "noon"},
    ]
    dataset = load(jsonl({"messages": messages, "tools": [{"name": "clock"}]}), seq_len=128, tokenizer=folder)
    assert trained(dataset, load_tokenizer(folder)) == ["call clock<|end|>"]


@pytest.mark.parametrize(
    ("source", "messages", "message"),
    [
        (None, CHAT, "needs a tokenizer with a chat template"),
        (template("{{ m.content }}{{ m.content }}"), CHAT, "cannot tell where the chat template puts message 2"),
        (template("{{ m.content }} {{ m.content | length }}"), CHAT, "cannot tell where"),
        ("{{ raise_exception('roles must alternate') }}", CHAT, "line 1: .*roles must alternate"),
        (CHATML, [{"who": "gpt", "says": "a"}], "message 1 is .*'gpt'"),
        (CHATML, "hello", "messages is 'hello'"),
        (CHATML, CHAT[:1], "no token to train on"),
    ],
    ids=range(7),
)
def test_a_chat_that_cannot_be_labelled_is_refused(load, jsonl, make_tokenizer, source, messages, message):
    with pytest.raises(UserError, match=message):
        load(jsonl({"messages": messages}), 128, make_tokenizer(template=source))


def test_the_cache_notices_another_template(load, jsonl, make_tokenizer):
    name = jsonl({"messages": CHAT})
    first, second = (load(name, 128, make_tokenizer(template=source)) for source in (CHATML, "<s>" + CHATML))
    assert second.tokens == first.tokens + 1
