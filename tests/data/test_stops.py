"""Each answer is trained up to the token that ends it, and that token is recorded for an export to stop at."""

import re

import pytest

from ds_tp.data import load_tokenizer
from tests.support.chat_templates import CHATML, assistant, call, user, with_calls

CHAT = [user("Q"), assistant("A"), user("Q"), assistant("B")]
CALLING = [user("Q"), assistant(None, tool_calls=[call({})])]
ONE_LINE = "{% for m in messages %}<|start|>{{ m.role }} {{ m.content }}<|end|>{% endfor %}"
LAST_IS_EOS = CHATML.replace("'<|end|>\n'", "'</s>' if loop.last and m.role == 'assistant' else '<|end|>\n'")
REASONING = "{% if m.thinking %}{{ m.thinking }}<|end|><|start|>assistant {% endif %}{{ m.content }}"
ENDS_EACH_CALL = with_calls("{{ a | tojson }}").replace("){% endfor %}", ")<|call|>{% endfor %}")

# The template, the chat, what is trained on, the stop tokens, and whether an answer lacks one.
CASES = {
    "the last answer ends in EOS": (LAST_IS_EOS, CHAT, ["A<|end|>", "B</s>"], "</s><|end|>", False),
    "the others end as reasoning does": (
        LAST_IS_EOS.replace("{{ m.content }}", REASONING),
        CHAT,
        ["A", "B</s>"],
        "</s>",
        True,
    ),
    "EOS follows the last ending": (ONE_LINE + "</s>", CHAT, ["A<|end|>", "B<|end|></s>"], "</s><|end|>", False),
    "a header always follows": (
        ONE_LINE + "<|start|>assistant<|call|>",
        CHAT,
        ["A<|end|>", "B<|end|>"],
        "<|end|>",
        False,
    ),
    "only the next header ends an answer": (
        ONE_LINE.replace("<|end|>", "") + "</s>",
        CHAT,
        ["A", "B</s>"],
        "</s>",
        True,
    ),
    "only several calls end the turn": (
        ENDS_EACH_CALL.replace("'<|end|>\n'", "'<|end|>\n' if m.tool_calls | length != 1"),
        CALLING,
        ["tide({})<|call|>"],
        "",
        True,
    ),
    "any call ends the turn": (
        ENDS_EACH_CALL.replace("'<|end|>\n'", "'<|end|>\n' if not m.tool_calls"),
        CALLING,
        ["tide({})<|call|>"],
        "<|call|>",
        False,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_an_answer_is_trained_to_its_stop_token(read, load, jsonl, chat_tokenizer, case):
    source, messages, trained, stops, lacks_one = CASES[case]
    text, notices = read({"messages": messages}, source)
    assert [turn.strip() for turn in re.findall(r"\[\[(.*?)]]", text, re.DOTALL)] == trained
    assert ["no stop token" in notice for notice in notices] == [True] * lacks_one
    folder = chat_tokenizer(source)
    assert load_tokenizer(folder).decode(load(jsonl({"messages": messages}), 2000, folder).stop_tokens) == stops
