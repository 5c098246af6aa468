"""What this environment's transformers makes of model folders. It needs no ds_tp: `read_export.py OUT FOLDER...`."""

import sys

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer


def read(folder):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    seen = {"tokens": tokenizer.encode("why no, it's 1984"), "eos": tokenizer.eos_token_id}
    with torch.no_grad():
        seen["logits"] = model(torch.arange(40).unsqueeze(0)).logits[0, :, :100].clone()
    if tokenizer.chat_template:
        text = tokenizer.apply_chat_template(
            [{"role": "user", "content": "why"}], tokenize=False, add_generation_prompt=True
        )
        prompt = torch.tensor([tokenizer.encode(text, add_special_tokens=False)])
        seen["answer"] = model.generate(prompt, max_new_tokens=9)[0, prompt.numel() :].tolist()
    return seen


if __name__ == "__main__":
    torch.save((transformers.__version__, {folder: read(folder) for folder in sys.argv[2:]}), sys.argv[1])
