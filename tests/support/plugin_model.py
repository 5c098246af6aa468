"""A model type that transformers does not have, for `model.plugins`. Importing this registers it."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel


class TemperedConfig(GPT2Config):
    model_type = "tempered"
    logit_divisor: float = 2.0


class TemperedForCausalLM(GPT2LMHeadModel):
    config: TemperedConfig

    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("logit_shift", torch.linspace(0, 1, config.vocab_size))

    def forward(self, *args, labels=None, **kwargs):
        output = super().forward(*args, **kwargs)
        output.logits = output.logits / self.config.logit_divisor + self.logit_shift
        if labels is not None:
            output.loss = self.loss_function(output.logits, labels, self.config.vocab_size)
        return output


AutoConfig.register("tempered", TemperedConfig)
AutoModelForCausalLM.register(TemperedConfig, TemperedForCausalLM)
