"""Scripts for TRL's trainers that generate: fixed completions, rewards and teachers."""

import asyncio
import random
from dataclasses import dataclass, replace

import torch

from tests.support.mixin_runs import Script
from tests.support.mixin_scripts import EOS
from tests.support.tiny import SHAPE

ROLLOUTS = {"max_completion_length": 8, "temperature": 0.7, "pad_to_multiple_of": None}
GREEDY = {"generation_kwargs": {"do_sample": False}, "max_completion_length": 3}
GROUPS = ROLLOUTS | {"num_generations": 4, "beta": 0.3}


def completion_for(prompt, number):
    """Every fifth completion is truncated."""
    length = 2 + (number + prompt[0]) % 5
    words = [3 + (sum(prompt) + 5 * number + place**2) % (SHAPE["vocab_size"] - 3) for place in range(length)]
    return words if number % 5 == 3 else [*words, EOS]


class FixedCompletions:
    def _generate_single_turn(self, prompt_ids, *_, **__):
        completions = [completion_for(prompt, number) for number, prompt in enumerate(prompt_ids)]
        return (completions, None, None) if self._name == "GRPO" else completions


class Hinted:
    """Real rollouts that can be compared. A token after each prompt makes a group's greedy completions differ."""

    def _generate_single_turn(self, prompt_ids, *args, **kwargs):
        return super()._generate_single_turn([[*ids, 3 + row] for row, ids in enumerate(prompt_ids)], *args, **kwargs)


def by_tokens(completion_ids, **_):
    return [sum(ids) % 7 / 3 for ids in completion_ids]


def at_random(prompts, log_metric, **_):
    """It draws from the generator with which TRL shuffles its rollouts."""
    log_metric("drawn", random.random())
    return torch.rand(len(prompts)).tolist()


class Stateful:
    calls = 0

    async def __call__(self, prompts, **_):
        await asyncio.sleep(0)
        self.calls += 1
        return [None if row == 1 else row * self.calls % 3 for row in range(len(prompts))]


def rewards(_model):
    return {"reward_funcs": [by_tokens, at_random, Stateful()]}


def stateless_rewards(_model):
    return {"reward_funcs": [by_tokens, at_random]}


@dataclass(frozen=True)
class Teachers:
    """One folder, or two that share out the prompts."""

    folders: tuple

    def __call__(self, _model):
        names = list(map(str, self.folders))
        return {"teacher_model": names[0] if len(names) == 1 else dict(zip("ab", names, strict=True))}


def script_for(kind, model, arguments=None, teachers=(), **options):
    script = Script(model, f"{kind}Trainer", arguments or {}, by_name=True)
    if kind == "KTO":
        return replace(script, **options)
    defaults, extras = (ROLLOUTS, Teachers(teachers)) if kind == "Distillation" else (GROUPS, rewards)
    fields = {"arguments": defaults | script.arguments, "methods": FixedCompletions, "extras": extras}
    return replace(script, **fields | options)
