"""Turning a chat into tokens, with labels on what the assistant writes.

A chat template is a program that may drop, escape or move its input, and few mark which part of their output is the
assistant's. So each chat is rendered a second time, with tracers around each piece of its text. They show whether each
piece was rendered unchanged (tracers.py), and where each turn lies (turns.py).
"""

from ds_tp.data.chat.encoder import ChatEncoder, end_of_turn_tokens

__all__ = ["ChatEncoder", "end_of_turn_tokens"]
