from itertools import groupby
from pathlib import Path

import numpy as np

STORED = Path(__file__).parents[1] / "stored"
DOCUMENTS = [[[100, 101], [102]], [], [[103, 104, 105, 106, 107]]]  # each a list of sequences


def write_megatron(prefix, dtype, code, documents=DOCUMENTS):
    sequences = [np.array(sequence, dtype) for document in documents for sequence in document]
    edges = np.cumsum([0, *map(len, documents)])
    np.concatenate(sequences).tofile(prefix.with_suffix(".bin"))
    parts = [
        np.array([1], "<u8"),
        np.array([code], "u1"),
        np.array([len(sequences), len(edges)], "<u8"),
        np.array(list(map(len, sequences)), "<i4"),
        np.cumsum([0, *(sequence.nbytes for sequence in sequences[:-1])], dtype="<i8"),
        edges.astype("<i8"),
    ]
    prefix.with_suffix(".idx").write_bytes(b"MMIDIDX\0\0" + b"".join(part.tobytes() for part in parts))


def column(dataset, name="input_ids"):
    """One field of every sample, as lists."""
    return dataset.read(range(len(dataset)))[name].tolist()


def stream(dataset):
    """The tokens of a packed data set, without its padding."""
    return [token for sample in column(dataset) for token in sample][: dataset.tokens]


def bracketed(dataset, tokenizer, index=0):
    """The text of a sample, with each run of labelled tokens in double brackets."""
    span = dataset.span(index)
    runs = groupby(zip(span.input_ids.tolist(), span.labels.tolist(), strict=True), lambda pair: pair[1] != -100)
    texts = ((trained, tokenizer.decode([token for token, _ in run])) for trained, run in runs)
    return "".join(f"[[{text}]]" if trained else text for trained, text in texts)
