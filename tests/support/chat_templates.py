"""Small chat templates, each with one habit of the published ones, and a tokenizer to go with them."""


def template(content, after=""):
    return (
        "{% for m in messages %}{{ '<|start|>' + m.role + '\n' }}" + content + "{{ '<|end|>\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|start|>assistant\n' }}{% else %}" + after + "{% endif %}"
    )


def with_calls(arguments, content="{{ m.content }}"):
    """Prints the tools, and each call with this expression for its arguments `a`."""
    calls = "{% for c in m.tool_calls %}{% set a = c.function.arguments %}{{ c.function.name }}(" + arguments + ")"
    return "{{ tools | tojson if tools }}" + template(content + calls + "{% endfor %}")


CHATML = template("{{ m.content }}")
TOOLS = with_calls("{{ a | tojson }}")
DATED = "{{ strftime_now('%d %b %Y') }}" + CHATML


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(arguments, name="tide"):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def save_byte_tokenizer(folder, chat_template, bos=False):
    """Tokens 0 to 255 are bytes. It is the same on any machine, unlike one that is trained."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<|start|>", "<|end|>", "<|call|>"])
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 256)])
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=chat_template, **special).save_pretrained(folder)
    return str(folder)
