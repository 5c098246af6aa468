"""Data that the first release read in another way than today's does."""

import json

import numpy as np

from tests.support.chat_templates import CHATML, TOOLS, assistant, call, save_byte_tokenizer, user

CHAT = [user("Hi"), assistant("Low.", weight=0), user("Tide?"), assistant("High.")]
ROWS = {
    "weight": (CHATML, {"messages": CHAT}),
    "lost call": (CHATML, {"messages": [user("Tide?"), assistant(None, tool_calls=[call({"port": "Brest"})])]}),
    "escaped arguments": (TOOLS, {"messages": [user("?"), assistant(None, tool_calls=[call('{"port": "Brest"}')])]}),
    "parts": (CHATML, {"messages": [user([{"type": "text", "text": "Hi"}]), assistant("Hello")]}),
    "system field": (CHATML, {"system": "Be brief.", "messages": CHAT[2:]}),
    "second BOS": (CHATML, {"text": "<s>Some text.</s>"}),
    "mask": (None, {"input_ids": [1, 2, 3, 4, 5], "completion_mask": [0, 0, 0, 1, 1]}),
}
CASES = [*ROWS, "held out", "wide tokens"]


def write_case(folder, case):
    """Returns the `data` settings and the tokenizer."""
    template, row = ROWS.get(case, (None, {"text": "Some text."}))
    (folder / "data").mkdir()
    data = {"path": str(folder / "data"), "seq_len": 64, "cache_dir": str(folder / "cache")}
    if case == "wide tokens":
        np.arange(100, 164, dtype="<i8").tofile(folder / "data" / "a.bin")
    else:
        (folder / "data" / "a.jsonl").write_text(json.dumps(row))
    if case == "held out":
        (folder / "data" / "b.jsonl").write_text(json.dumps({"text": "Other text."}))
        data["eval_path"] = str(folder / "data" / "b.jsonl")
    return data, save_byte_tokenizer(folder / "tokenizer", template, bos=True)
