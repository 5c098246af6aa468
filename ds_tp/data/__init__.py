"""Turning files of text, chats or tokens into samples of a fixed length. Nothing here imports torch."""

from ds_tp.data.dataset import Dataset
from ds_tp.data.demo import demo_text
from ds_tp.data.encode.tokenizer import BYTES, load_tokenizer
from ds_tp.data.loading import open_dataset
from ds_tp.data.sampling.order import sample_indices

__all__ = ["BYTES", "Dataset", "demo_text", "load_tokenizer", "open_dataset", "sample_indices"]
