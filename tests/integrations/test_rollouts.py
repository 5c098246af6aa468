"""Real rollouts, the script's code around them, and what the trainers that generate refuse."""

import random
from copy import deepcopy
from dataclasses import fields, replace

import pytest
import torch
import torch.distributed as dist
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import ds_tp
from tests.support.mixin_runs import PARALLEL, RANKS, STOCK, TP_CP, TP_DP, Script, assert_exact, build, zero
from tests.support.tiny import tiny_model
from tests.support.trl_scripts import GREEDY, Hinted, by_tokens, script_for

LORA = {"r": 4, "init_lora_weights": False}
# These act in TRL's code, on what the model returns; or the mixin reads them.
LET_THROUGH = """
    beta chat_template_kwargs dataset_num_proc delta desirable_weight disable_dropout entropy_coef entropy_coef_delta
    entropy_coef_max entropy_coef_min entropy_target epsilon epsilon_high generation_batch_size generation_kwargs
    importance_sampling_level log_completions log_completions_hub_repo log_multimodal log_unique_prompts loss_type
    mask_truncated_completions max_completion_length max_length max_tool_calling_iterations min_p model_init_kwargs
    multi_objective_aggregation normalize_advantages num_completions_to_print num_generations num_generations_eval
    num_iterations off_policy_mask_threshold pad_to_multiple_of precompute_ref_batch_size precompute_ref_log_probs
    ref_model_mixup_alpha ref_model_sync_steps repetition_penalty reward_clip_range reward_weights router_aux_loss_coef
    sapo_temperature_neg sapo_temperature_pos scale_rewards shuffle_dataset steps_per_generation sync_ref_model
    teacher_model_init_kwargs teacher_model_name_or_path teacher_model_revision temperature top_entropy_quantile top_k
    top_p trust_remote_code undesirable_weight use_adaptive_entropy use_bias_correction_kl use_vllm vespo_k_neg
    vespo_k_pos vespo_lambda_neg vespo_lambda_pos vllm_group_port vllm_importance_sampling_cap
    vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min vllm_importance_sampling_correction
    vllm_importance_sampling_mode vllm_server_base_url vllm_server_host vllm_server_port vllm_server_timeout
    vllm_structured_outputs_regex
"""
# Each is refused at some value, or is read only by a mode that is refused.
REFUSED = """
    activation_offloading cache_implementation cast_lm_head_to_fp32 ds3_gather_for_generation
    transformers_continuous_batching_config use_transformers_continuous_batching use_transformers_paged
    vllm_enable_sleep_mode vllm_gpu_memory_utilization vllm_max_model_length vllm_mode vllm_model_impl
    vllm_tensor_parallel_size
"""


def test_trl_has_no_setting_that_we_have_not_reviewed():
    import trl
    from transformers import TrainingArguments

    configs = trl.KTOConfig, trl.GRPOConfig, trl.RLOOConfig, trl.DistillationConfig
    names = {each.name for config in configs for each in fields(config)}
    assert names - {each.name for each in fields(TrainingArguments)} == {*LET_THROUGH.split(), *REFUSED.split()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "layout", "arguments", "lora"),
    [("GRPO", TP_DP, zero(3), LORA), ("RLOO", TP_CP, {}, None), ("Distillation", TP_CP, zero(2), None)],
)
def test_greedy_rollouts_equal_the_stock_trainers(llama, tmp_path, kind, layout, arguments, lora):
    greedy = arguments | GREEDY | {"max_steps": 2}
    assert_exact(script_for(kind, llama, greedy, (llama / "reference",), methods=Hinted, lora=lora), tmp_path, layout)


def _rollouts_with_a_tool(prompts, trainer):
    """Two turns, with a random observation between them that is no target. It also asks the reference."""
    prompt_ids = trainer.processing_class(prompts)["input_ids"]
    last = torch.tensor([ids[-2:] for ids in prompt_ids], device=trainer.accelerator.device)
    with trainer.model.disable_adapter():
        first = trainer.model.generate(last, do_sample=False, min_new_tokens=2, max_new_tokens=2)[:, 2:].tolist()
    completions = [[*ids, random.randrange(3, 20), 5 + row, 1] for row, ids in enumerate(first)]
    masks = [[1, 1, 0, 1, 1]] * len(prompts)
    return {"prompt_ids": prompt_ids, "completion_ids": completions, "logprobs": None, "env_mask": masks}


def _with_rollout_func(_model):
    return {"reward_funcs": by_tokens, "rollout_func": _rollouts_with_a_tool}


@pytest.mark.slow
def test_a_scripts_own_rollouts_run_once_and_may_call_the_model(llama, tmp_path):
    assert_exact(script_for("GRPO", llama, zero(3), extras=_with_rollout_func, lora=LORA), tmp_path, TP_DP)


class Dice:
    """An environment whose prompt, tool and reward are all random."""

    def reset(self, **_):
        self.total = random.randrange(10)
        return f" Start at {self.total}."

    def roll(self) -> int:
        """Roll a die."""
        self.total += random.randint(1, 6)
        return self.total

    def get_reward(self):
        return self.total


class _CallingTools:
    def _generate_single_turn(self, prompt_ids, *_, **__):
        call = '<tool_call>\n{"name": "roll", "arguments": {}}\n</tool_call>'
        has_rolled = ["<tool_response>" in self._tokenizer.decode(ids) for ids in prompt_ids]
        texts = [f"It is {row}." if row % 3 == 0 or done else call for row, done in enumerate(has_rolled)]
        return self._tokenizer([text + "<|im_end|>" for text in texts])["input_ids"], None, None


def _with_dice(_model):
    from datasets import Dataset

    chats = Dataset.from_list([{"prompt": [{"role": "user", "content": f"Game {number}."}]} for number in range(8)])
    return {"train_dataset": chats, "eval_dataset": chats.take(1), "environment_factory": Dice}


@pytest.mark.slow
def test_an_environment_and_its_tools_run_once(tmp_path):
    from trl.chat_template_utils import qwen3_chat_template

    folder, names = tmp_path / "model", ["<pad>", "<|im_end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tiny_model(vocab_size=len(names), max_position_embeddings=2048).save_pretrained(folder)
    tokens = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, []))
    tokens.pre_tokenizer, tokens.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = {"pad_token": names[0], "eos_token": names[1], "chat_template": qwen3_chat_template}
    PreTrainedTokenizerFast(tokenizer_object=tokens, **special).save_pretrained(folder)
    arguments = {"max_steps": 2, "max_completion_length": 256}
    ran = assert_exact(script_for("GRPO", folder, arguments, methods=_CallingTools, extras=_with_dice), tmp_path, TP_DP)
    assert min(ran.column("tools/call_frequency")) > 0.5 and not any(ran.column("tools/failure_frequency"))


def _sampled(model, output):
    seen = []

    def recording(completion_ids, **_):
        seen.append(completion_ids)
        return by_tokens(completion_ids)

    script = script_for("GRPO", model, {"max_steps": 2}, methods=None, extras=lambda _: {"reward_funcs": recording})
    trainer, prompt = build(script, output, TP_DP), torch.tensor([[5, 6, 7]])
    options = {"do_sample": False, "max_new_tokens": 4}
    original = AutoModelForCausalLM.from_pretrained(model).generate(prompt, **options)
    assert torch.equal(deepcopy(trainer.model).generate(prompt, **options), original)
    assert torch.equal(trainer.model.generate(prompt, **options), original)
    assert trainer.model.lm_head.weight.shape[0] < trainer.model.config.vocab_size
    trainer.train()
    trainer.save_model()
    trained = AutoModelForCausalLM.from_pretrained(output).generate(prompt, **options)
    assert torch.equal(trainer.model.generate(prompt, **options), trained)
    assert torch.equal(trainer.ref_model.generate(prompt, **options), original)
    return seen, [row["reward"] for row in trainer.state.log_history if "reward" in row]


def test_sampled_groups_are_scored_once_and_the_model_generates_before_and_after(llama, tmp_path):
    (seen, rewards), *others = PARALLEL.run(RANKS, _sampled, llama, tmp_path)
    assert [len({tuple(ids) for ids in batch}) for batch in seen] == [8, 8]
    assert rewards == pytest.approx([sum(by_tokens(batch)) / 8 for batch in seen])
    assert others == [([], rewards)] * (RANKS - 1)


def _train_with_a_judge(script, output, layout, use):
    """Return what `use(model, ids)` gave inside a reward function."""
    seen = []

    def judge(completion_ids, **_):
        seen.append(use(trainer.model, torch.arange(5, 21).view(4, 4)))
        return by_tokens(completion_ids)

    trainer = build(replace(script, extras=lambda _: {"reward_funcs": judge}), output, layout)
    trainer.train()
    return seen


@torch.no_grad()
def _logits_of_the_base(model, ids):
    with model.disable_adapter():
        return model(input_ids=ids).logits


@pytest.mark.slow
def test_all_ranks_disable_the_adapter_when_a_reward_function_does(llama, tmp_path):
    lora = {"r": 4, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False}
    script = script_for("GRPO", llama, {"max_steps": 1}, lora=lora, wraps_model=True)
    (expected,) = STOCK.run(1, _train_with_a_judge, script, tmp_path, None, _logits_of_the_base)
    actual = PARALLEL.run(RANKS, _train_with_a_judge, script, tmp_path, TP_DP, _logits_of_the_base)[0]
    torch.testing.assert_close(actual, expected)


def _failures(model, output):
    import trl

    def broken(**_):
        raise KeyError("answer")

    script = script_for("GRPO", model)
    with pytest.raises(KeyError if dist.get_rank() == 0 else ds_tp.RunError, match="answer"):
        build(replace(script, extras=lambda _: {"reward_funcs": broken}), output, TP_DP).train()
    for use, message in (
        (lambda model, ids: model.forward(ids), "not model.forward"),
        (lambda model, ids: model.model(ids), "or a part of the model"),
        (lambda model, ids: model.generate(ids, prefix_allowed_tokens_fn=lambda *_: [3]), "must be picklable"),
    ):
        with pytest.raises(ds_tp.UserError, match=message):
            _train_with_a_judge(script, output, TP_DP, use)
    for changed, message in (
        (script.changed(cast_lm_head_to_fp32=True), "cast_lm_head_to_fp32"),
        (script.changed(use_transformers_continuous_batching=True), "use_transformers_continuous_batching"),
        (script.changed(use_vllm=True), "vllm_mode=colocate"),
        (script.changed(ds3_gather_for_generation=False, **zero(3)), "ds3_gather_for_generation"),
        (script.changed(num_generations=16), r"\(8\) must be divisible by num_generations.*2 dp ranks"),
    ):
        with pytest.raises(ds_tp.UserError, match=message):
            build(changed, output, TP_DP)
    # A config from before the first parallel trainer's class does not say which of its two sizes was given.
    made = build(replace(script, by_name=False), output, TP_DP)
    args = trl.GRPOConfig(output, per_device_train_batch_size=8, steps_per_generation=3, use_cpu=True, bf16=False)
    del args.ds_tp_derived
    with pytest.raises(ds_tp.UserError, match="Define the trainer's class before"):
        type(made)(str(model), by_tokens, args, made.train_dataset, parallelism=made.parallelism)
    build(Script(model), output, TP_DP)  # the ranks are still in step


def test_failures_reach_every_rank_and_name_their_cause(llama, tmp_path):
    PARALLEL.run(RANKS, _failures, llama, tmp_path)
