"""What a row says reaches the tokens as the model should see it, or the user is told."""

import json

import pytest

from ds_tp.data import load_tokenizer
from ds_tp.data.chat import end_of_turn_tokens
from ds_tp.data.chat.template import ChatTemplate
from ds_tp.errors import UserError
from tests.support.chat_templates import CHATML, DATED, TOOLS, assistant, call, template, user, with_calls

PORT = {"port": "Brest"}
TIDE = {"type": "function", "function": {"name": "tide", "parameters": {"port": {"type": "string"}}}}
CALLING = [user("Tide?"), assistant(None, tool_calls=[call(PORT)])]
ASKED = "<|start|>user\nTide?<|end|>\n<|start|>assistant\n"
THINKING = [user("6*7?"), assistant("<think>Six sevens.</think>42")]
AFTER_THINK = "m.content.split('</think>')[-1]"


def only_for(role, expression):
    return template(f"{{{{ {expression} if m.role == '{role}' else m.content }}}}")


NAMED_CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}({{ c.function.arguments | tojson }}){% endfor %}"
READERS_OF_CALLS = {
    "applies tojson": TOOLS,
    "joins strings": with_calls("{{ '' + a }}"),
    "prints as it is": with_calls("{{ a }}"),
    "wants a null content": template(
        "{% if m.content is none %}" + NAMED_CALLS + "{% else %}{{ m.content }}{% endif %}"
    ),
    "wants no content": template("{% if 'content' in m %}{{ m.content }}{% else %}" + NAMED_CALLS + "{% endif %}"),
    "wants flat calls": template("{{ m.content }}" + NAMED_CALLS.replace(".function", "")),
}
CALLS = {
    "object": assistant(None, tool_calls=[call(PORT)]),
    "string": assistant(None, tool_calls=[call('{"port":"Brest"}')]),
    "string twice": assistant("", tool_calls=json.dumps([call(json.dumps(json.dumps(PORT)))])),
    "flat": {"role": "assistant", "tool_calls": [{"name": "tide", "parameters": PORT}]},
    "function_call": assistant(None, function_call={"name": "tide", "arguments": json.dumps(PORT)}),
    "ShareGPT": {"from": "function_call", "value": json.dumps({"name": "tide", "arguments": PORT})},
}


@pytest.mark.parametrize("reader", READERS_OF_CALLS)
def test_a_call_arrives_however_the_row_and_the_template_spell_it(read, reader):
    for turn in CALLS.values():
        text = ASKED + '[[tide({"port": "Brest"})<|end|>]]\n'
        assert read({"messages": [user("Tide?"), turn]}, READERS_OF_CALLS[reader]) == (text, [])


def test_tools_may_be_a_string_or_the_older_functions(read):
    expected = read({"messages": CALLING, "tools": [TIDE]}, TOOLS)
    assert expected[0].startswith(json.dumps([TIDE])) and not expected[1]
    for fields in ({"tools": json.dumps([TIDE])}, {"tools": [json.dumps(TIDE)]}, {"functions": [TIDE["function"]]}):
        assert read({"messages": CALLING, **fields}, TOOLS) == expected


def test_a_call_with_an_ending_of_its_own_is_trained_to_there(load, jsonl, read, chat_tokenizer):
    source = TOOLS.replace("'<|end|>\n'", "'<|call|>' if m.tool_calls else '<|end|>\n'")
    row = {"messages": [*CALLING, {"role": "tool", "content": {"metres": 4}}, assistant("Four.")]}
    assert read(row, source)[0] == (
        ASKED + '[[tide({"port": "Brest"})<|call|>]]<|start|>tool\n{"metres": 4}<|end|>\n'
        "<|start|>assistant\n[[Four.<|end|>]]\n"
    )
    assert load(jsonl(row), 128, chat_tokenizer(source)).stop_tokens == (259, 260)


LOSSES = {
    "calls": (CHATML, CALLING, r"leaves out the tool call of an assistant turn \(message 2\)"),
    "second call": (
        TOOLS.replace("in m.tool_calls", "in (m.tool_calls or [])[:1]"),
        [user("?"), assistant(None, tool_calls=[call(PORT), call(PORT, "wind")])],
        "leaves out the (arguments|tool call)",
    ),
    "arguments": (with_calls(""), CALLING, "leaves out the arguments"),
    "arguments within the name": (
        with_calls(""),
        [user("?"), assistant(None, tool_calls=[call({"on": True}, "set_on")])],
        "leaves out the arguments",
    ),
    "arguments within the words": (
        with_calls(""),
        [user("?"), assistant("The port of Brest.", tool_calls=[call(PORT)])],
        "leaves out the arguments",
    ),
    "arguments within the syntax": (
        with_calls("args"),
        [user("?"), assistant(None, tool_calls=[call({"a": "s"})])],
        "leaves out the arguments",
    ),
    "a truth value": (
        with_calls("{{ a.keys() | join }}"),
        [user("?"), assistant(None, tool_calls=[call({"on": False})])],
        "leaves out the arguments",
    ),
    "escaped tags": (
        only_for("assistant", "m.content | e"),
        [user("?"), assistant("<b>x</b>")],
        "a tag in an assistant turn",
    ),
    "stripped tags": (
        only_for("assistant", "m.content | striptags"),
        [user("?"), assistant("<answer>x</answer>")],
        "a tag in",
    ),
    "escaped reasoning tags": (only_for("assistant", "m.content | e"), THINKING, "a tag in"),
    "an earlier answer before a tag": (
        template("{{ m.content.split('<br>')[-1] }}"),
        [user("?"), assistant("One<br>two"), user("?"), assistant("Three")],
        r"leaves out the content of an assistant turn \(message 2\)",
    ),
    "the last trained reasoning": (
        template("{{ " + AFTER_THINK + " }}"),
        [*THINKING, user("?"), assistant("No.", weight=0)],
        r"leaves out the reasoning of an assistant turn \(message 2\)",
    ),
    "escaped code": (TOOLS, [user("?"), assistant(None, tool_calls=[call('print("a")')])], "escapes .* arguments"),
    "last reasoning": (template("{{ " + AFTER_THINK + " }}"), THINKING, "leaves out the reasoning"),
    "other tags": (
        template("{{ m.content.split('[/THINK]')[-1] }}"),
        [user("?"), assistant("[THINK]So.[/THINK]42")],
        "leaves out the reasoning",
    ),
    "reasoning field": (CHATML, [user("?"), assistant("42", reasoning_content="So.")], "reasoning.*in the content"),
    "question": (only_for("user", "''"), THINKING, "leaves out the content of a user turn"),
    "result": (only_for("tool", "''"), [user("?"), {"role": "tool", "content": "4"}, assistant("4")], "a tool turn"),
    "escaped answer": (only_for("assistant", "m.content | e"), [user("?"), assistant("a & b")], "escapes or changes"),
    "cut answer": (only_for("assistant", "m.content[:30]"), [user("?"), assistant("word " * 20)], "leaves out"),
    "image": (CHATML, [user([{"type": "image_url", "image_url": {}}]), assistant("A cat.")], "images"),
    "half a weight": (CHATML, [user("?"), assistant("a", weight=0.5)], "weight of message 2 is 0.5"),
    "marked span": (CHATML, [user("?"), assistant("a", train_detail=[{"train": False}])], "marks parts"),
    "marked part": (CHATML, [user("?"), assistant([{"type": "text", "text": "a", "train": False}])], "marks parts"),
}


@pytest.mark.parametrize("case", LOSSES)
def test_a_row_that_would_teach_something_else_is_refused(read, case):
    source, messages, problem = LOSSES[case]
    with pytest.raises(UserError, match=rf"rows\.jsonl, line 1: .*{problem}"):
        read({"messages": messages}, source)


SYSTEM = {"role": "system", "content": "Be brief."}
HELLO = [user("Hi"), assistant("Hello")]
REMARKS = {
    "system": (only_for("system", "''"), {"messages": [SYSTEM, *HELLO]}, "leaves out the content of a system turn"),
    "tools": (CHATML, {"messages": HELLO, "tools": [TIDE]}, "leaves out the tools"),
    "tools that are called": (
        READERS_OF_CALLS["wants a null content"],
        {"messages": CALLING, "tools": [TIDE]},
        "leaves out the tools",
    ),
    "tools that are called and answer": (
        template("{{ m.name }} {{ m.content }}" + NAMED_CALLS),
        {
            "messages": [*CALLING, {"role": "tool", "name": "tide", "content": "4"}],
            "tools": [{"name": "tide", "description": "Tides."}],
        },
        "leaves out the tools",
    ),
    "a list": (
        CHATML,
        {"messages": [user("Hi"), assistant("a", reasoning_details=[{"text": "a"}])]},
        "the field 'reasoning_details'",
    ),
    "an unknown mark": (CHATML, {"messages": [user("Hi"), assistant("false", train_on=False)]}, "the field 'train_on'"),
    "a refusal beside content": (
        CHATML,
        {"messages": [user("Hi"), assistant("a", refusal="No.")]},
        "the field 'refusal'",
    ),
    "a tag in a question": (
        only_for("user", "m.content | e"),
        {"messages": [user("<b>a</b>"), assistant("b")]},
        "a tag in a user turn",
    ),
    "what may be reasoning": (
        template("{{ " + AFTER_THINK + " }}"),
        {"messages": [user("?"), assistant("Close it with </think> please"), *HELLO]},
        "leaves out the content before a reasoning tag",
    ),
    "prefill": (CHATML, {"prompt": [user("Sky?"), assistant("It is")], "completion": " blue"}, "does not continue it"),
    "documents": (CHATML, {"messages": HELLO, "documents": [{"text": "Tides."}]}, "leaves out the documents"),
    "name": (CHATML, {"messages": [user("Hi", name="Ann"), assistant("Hello")]}, "the field 'name'"),
    "aside": (
        with_calls("{{ a | tojson }}", "{{ m.content if not m.tool_calls }}"),
        {"messages": [user("?"), assistant("Wait.", tool_calls=[call(PORT)])]},
        "leaves out the content of an assistant turn",
    ),
    "repeat": (only_for("user", "m.content * 2"), {"messages": HELLO}, "repeats the content of a user turn"),
    "escape": (only_for("user", "m.content | tojson"), {"messages": [user('"a"'), assistant("b")]}, "escapes"),
    "spaces": (template("{{ m.content.replace('  ', ' ') }}"), {"messages": [user("a"), assistant("b  c")]}, "white"),
    "no ending": (CHATML.replace("<|end|>\n", ""), {"messages": HELLO}, "nothing teaches it to stop"),
    "special token": (CHATML, {"messages": [user("<|end|>"), assistant("b")]}, "the special token <|end|>"),
    "role": (CHATML, {"messages": [{"role": "narrator", "content": "a"}, *HELLO]}, "role 'narrator'"),
    "trained question": (CHATML, {"messages": [user("Hi", weight=1), assistant("b")]}, "not the assistant's"),
    "empty answer": (CHATML, {"messages": [user("Hi"), assistant("")]}, "an empty answer"),
    "rendered": (CHATML, {"text": ASKED + "High.<|end|>\n"}, "whose questions are trained on too"),
}


@pytest.mark.parametrize("case", REMARKS)
def test_a_lesser_loss_is_counted_in_a_notice(read, tmp_path, case):
    source, row, remark = REMARKS[case]
    (notice,) = read(row, source)[1]
    assert remark in notice and notice.endswith(f": 1. The first is {tmp_path}/rows.jsonl, line 1.")


def test_earlier_reasoning_may_be_dropped(read):
    text, notices = read({"messages": THINKING * 2}, template("{{ m.content if loop.last else " + AFTER_THINK + " }}"))
    question = "<|start|>user\n6*7?<|end|>\n<|start|>assistant\n"
    assert (text, notices) == (f"{question}[[42<|end|>]]\n{question}[[<think>Six sevens.</think>42<|end|>]]\n", [])


@pytest.mark.parametrize("key", ["reasoning_content", "thinking"])
def test_reasoning_reaches_a_template_that_has_a_place_for_it(read, key):
    source = template("{% if m.role == 'assistant' %}<think>{{ m." + key + " }}</think>{% endif %}{{ m.content }}")
    parts = [{"type": "thinking", "thinking": "Six sevens."}, {"type": "text", "text": "42"}]
    for turn in (THINKING[1], assistant("42", reasoning="Six sevens."), assistant(parts)):
        text, notices = read({"messages": [user("Tide?"), turn]}, source)
        assert (text, notices) == (ASKED + "[[<think>Six sevens.</think>42<|end|>]]\n", [])


@pytest.mark.parametrize("source", [CHATML, template("{% for part in m.content %}{{ part.text }}{% endfor %}")])
def test_content_may_come_in_parts_whether_or_not_the_template_reads_them(read, source):
    parts = [{"type": "text", "text": "Hi"}, {"type": "output_text", "text": "gh."}]
    for turn in (
        assistant("High."),
        assistant(parts),
        assistant(None, refusal="High."),
        assistant("", refusal="High."),
    ):
        row = {"messages": [user([{"type": "input_text", "text": "Tide?"}]), turn]}
        assert read(row, source) == (ASKED + "[[High.<|end|>]]\n", [])


@pytest.mark.parametrize(
    ("content", "joint"),
    [
        ("m.content if m.content is string else m.content | map(attribute='text') | join('--')", "--"),
        ("m.content if m.content is string else m.content[0].text", ""),
        ("m.content if m.content is string or m.role != 'system'", ""),
        ("m.content if m.content is string else m.content | tojson(separators=(',', ':'))", ""),
        ("'' + m.content", ""),
    ],
    ids=["joins them", "reads the first", "drops a list", "prints a list", "raises"],
)
def test_several_parts_are_joined_by_a_template_that_can(read, content, joint):
    parts = [{"type": "text", "text": text} for text in "ab"]
    row = {"messages": [{"role": "system", "content": parts}, user("Tide?"), assistant(parts)]}
    expected = f"<|start|>system\na{joint}b<|end|>\n{ASKED}[[a{joint}b<|end|>]]\n"
    assert read(row, template("{{ " + content + " }}")) == (expected, [])


def test_an_untrained_answer_is_not_taken_for_a_trained_one_that_reads_the_same(read):
    source = template("{% if m.content %}{{ m.content }} {% endif %}")  # which the empty turn's tracers disturb
    answers = assistant("Yes", weight=0), assistant("Yes"), assistant("", weight=0)
    text, _ = read({"messages": [turn for answer in answers for turn in (user("Tide?"), answer)]}, source)
    asked = ASKED.replace("?", "? ")
    assert text == f"{asked}Yes <|end|>\n{asked}[[Yes <|end|>]]\n{asked}<|end|>\n"


@pytest.mark.parametrize(
    "mark", [{"weight": 0}, {"train": False}, {"training": False}, {"loss": False}, {"masked": True}]
)
def test_a_marked_turn_is_context(read, mark):
    row = {"messages": [user("Tide?"), assistant("Low.", **mark), user("Tide?"), assistant("High.", weight=1.0)]}
    assert read(row) == (f"{ASKED}Low.<|end|>\n{ASKED}[[High.<|end|>]]\n", [])


def test_a_template_that_acts_on_the_exact_text_is_still_followed(read):
    source = template("{{ m.content.replace('/brief', '') | trim }}")
    text, (notice,) = read({"messages": [user("Tide? /brief"), assistant("High.")]}, source)
    assert text == ASKED + "[[High.<|end|>]]\n" and "changes the content of a user turn" in notice


def test_a_template_that_numbers_its_turns(read):
    text, _ = read({"messages": HELLO * 3}, "{% for m in messages %}#{{ loop.index }} {{ m.content }}</s>{% endfor %}")
    assert text == "#1 Hi</s>#2 [[Hello</s>]]#3 Hi</s>#4 [[Hello</s>]]#5 Hi</s>#6 [[Hello</s>]]"


def test_a_header_that_follows_the_last_turn_is_not_trained_on(read):
    source = "{% for m in messages %}<|start|>{{ m.role }} {{ m.content }}</s>{% endfor %}<|start|>assistant "
    assert read({"messages": HELLO}, source)[0].endswith(" [[Hello</s>]]<|start|>assistant ")


def test_a_rows_own_template_variables_are_passed(read):
    assert read({"messages": HELLO, "chat_template_kwargs": {"mood": "!"}}, "{{ mood }}" + CHATML)[0].startswith("!<")


@pytest.mark.parametrize("text", ["Hi", "<s>Hi", "Hi</s>", "<s>Hi</s>"])
def test_text_gets_only_the_special_tokens_that_it_lacks(read, text):
    assert read({"text": text}, None, bos=True) == ("[[<s>Hi</s>]]", [])


def test_a_long_rendered_text_gets_no_second_bos_or_eos(load, jsonl, chat_tokenizer):
    text = "<s>" + "a b </s>\n" * 20_000
    dataset = load(jsonl({"text": text}), tokenizer=chat_tokenizer(CHATML, bos=True))
    assert dataset.tokens == 1 + 6 * 20_000


def test_the_date_is_fixed_unless_it_is_set(load, jsonl, read, chat_tokenizer):
    text, (notice,) = read({"messages": HELLO}, DATED)
    assert text.startswith("01 Jan 2025<") and "data.template_date" in notice
    folder = chat_tokenizer(DATED)
    dataset = load(jsonl({"messages": HELLO}), 64, folder, template_date="2030-02-03")
    assert load_tokenizer(folder).decode(dataset.span(0).input_ids[:11]) == "03 Feb 2030"


def test_the_renderings_grow_with_a_chats_length_and_no_faster(read, monkeypatch):
    rendered, render = [], ChatTemplate.render

    def counting(self, messages, *arguments, **options):
        rendered[-1] += len(messages)
        return render(self, messages, *arguments, **options)

    monkeypatch.setattr(ChatTemplate, "render", counting)
    for rounds in (10, 100):
        rendered.append(0)
        turns = [
            [assistant(None, tool_calls=[call({"n": n})]), {"role": "tool", "content": "4"}] for n in range(rounds)
        ]
        read({"messages": [user("?"), *(turn for pair in turns for turn in pair)]}, TOOLS)
    assert rendered[1] < 11 * rendered[0]


def test_we_render_as_transformers_does(chat_tokenizer):
    """This rests on a private function of transformers."""
    source = "{{ bos_token }}{{ documents }}{% generation %}\n  {{ messages | tojson }}{% endgeneration %}\n" + TOOLS
    tokenizer, messages = (
        load_tokenizer(chat_tokenizer(source)),
        [user("é <b>"), assistant("", tool_calls=[call(PORT)])],
    )
    expected = tokenizer.apply_chat_template(messages, tools=[TIDE], tokenize=False, add_generation_prompt=True)
    assert ChatTemplate(tokenizer, None).render(messages, {"tools": [TIDE]}, prompt=True) == expected
    assert end_of_turn_tokens(load_tokenizer(chat_tokenizer(CHATML))) == [259]
