"""Generation on tp ranks gives transformers' tokens, and the command prints them."""

import json
import subprocess
import sys

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from ds_tp.cli import main
from ds_tp.comm.meter import Meter
from ds_tp.config import ParallelismConfig
from ds_tp.errors import RunError, UserError
from ds_tp.generation.decoding import Sampler, Token, generate
from ds_tp.generation.job import Prompt, Sampling
from ds_tp.generation.rank import Printer
from ds_tp.generation.source import open_source, shard_for_generation
from ds_tp.generation.text import Codec
from ds_tp.probe.generation import findings_for_generation
from tests.support.exports import END, EOS, TEMPLATE, write_tokenizer
from tests.support.families import FAMILIES
from tests.support.generating import greedy, job_for, printed
from tests.support.parity import swept
from tests.support.ranks import SHARED, run_ranks
from tests.support.tiny import (
    make_workspace,
    reuse_groups,
    run_config,
    shared_context,
    tiny_model,
    train,
    train_on_ranks,
)
from tests.support.zoo import zoo_model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# One token; either side of the windows; a long one.
PROMPTS = [[(7 * at + length) % 100 + 1 for at in range(length)] for length in (1, 4, 6, 301)]
MIXERS = ("qwen3_5_text", "granitemoehybrid")
SAMPLING = Sampling(temperature=1.3, top_k=40, top_p=0.95, seed=5)


def complete(model, prompts=PROMPTS, **options):
    answers = [[] for _ in prompts]
    defaults = {"max_new_tokens": 10, "batch_size": 3, "sampling": Sampling(), "eos_ids": ()}
    generate(model, prompts, lambda token: answers[token.prompt].append(token.id), **defaults | options)
    return answers


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = {family: tmp_path_factory.mktemp(family) for family in FAMILIES}
    for family, folder in folders.items():
        # With smaller weights the biases win, and a model repeats one token whatever its cache holds.
        fields = {"initializer_range": 0.4, "tie_word_embeddings": family == "qwen2", **FAMILIES[family]}
        tiny_model(model_type=family, **fields).save_pretrained(folder)
    return folders


@pytest.fixture(scope="module")
def expected(folders):
    return {name: greedy(AutoModelForCausalLM.from_pretrained(path), PROMPTS, 10) for name, path in folders.items()}


def _greedy_on_ranks(folder, tp):
    return complete(open_source(str(folder), []).load(shared_context({"tp": tp}), torch.float32))


def observe(folder, tp):
    context, seen = shared_context({"tp": tp}), {}
    model = open_source(str(folder), []).load(context, torch.float32)
    scattering, answers = open_source(str(folder), []).load(context, torch.float32, "reduce_scatter"), []
    for name, each in (("calls", model), ("calls with reduce_scatter", scattering)):
        with Meter(context.device) as meter:
            answers.append(complete(each, PROMPTS[:3], max_new_tokens=4))
        seen[name] = {key.operation: cost.calls for key, cost in meter.costs.items()}
    assert answers[0] == answers[1]
    seen["sampled"] = complete(model, [PROMPTS[1]] * 3, sampling=SAMPLING, batch_size=tp)
    seen["stopped"] = complete(model, eos_ids=complete(model, PROMPTS[:1], max_new_tokens=3)[0][2:])
    seen["bf16"] = complete(open_source(str(folder), []).load(context, torch.bfloat16), PROMPTS[:3])
    model.model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(RunError, match="not finite"):
        complete(model)
    return seen


@pytest.fixture(scope="module")
def seen(folders):
    """What rank 0 saw at each tp. Every other rank must have seen the same."""
    results = {tp: SHARED.run(tp, observe, folders["gemma3_text"], tp) for tp in (1, 2, 3)}
    assert all(result == ranks[0] for ranks in results.values() for result in ranks)
    return {tp: ranks[0] for tp, ranks in results.items()}


@pytest.mark.parametrize(
    ("family", "tp"),
    [
        (pytest.param if tp == 1 + number % 3 else swept)(family, tp)
        for number, family in enumerate(FAMILIES)
        for tp in (1, 2, 3)
    ],
)
def test_greedy_tokens_are_those_of_transformers(folders, expected, family, tp):
    assert SHARED.run(tp, _greedy_on_ranks, folders[family], tp) == [expected[family]] * tp
    assert len({token for answer in expected[family] for token in answer}) > 12


def _printed_on_shared_ranks(job):
    reuse_groups()
    return printed(job)


def assert_answers_as(reference, location):
    texts = ["a", "four", "A prompt that is longer than any of the windows."]
    flags = *(f"--prompt={text}" for text in texts), "--tokenizer=bytes", "--max-new-tokens=8", "--json", "--tp=2"
    job = job_for(location, *flags)
    output, _ = SHARED.run(2, _printed_on_shared_ranks, job)
    wanted = greedy(reference.eval(), [list(text.encode()) for text in texts], 8, eos_token_id=job.eos_ids or None)
    assert [json.loads(line)["token_ids"] for line in output.splitlines()] == wanted
    assert len({token for answer in wanted for token in answer}) > 2


@pytest.mark.parametrize(
    "model_type",
    [
        *("gpt2", "lfm2", "qwen2_moe"),
        *map(swept, ["phi3", "gemma2", "bloom", "gemma3", "gpt_oss"]),
        *map(swept, [*MIXERS, "deepseek_v32", "llama4_text"]),
    ],
)
def test_greedy_tokens_of_any_model_from_its_folder_and_from_a_run(tmp_path, model_type):
    model = zoo_model(model_type, seed=3)
    model.save_pretrained(make_workspace(tmp_path, rows=8) / "other")
    assert_answers_as(model, tmp_path / "other")
    if model_type in MIXERS:  # The probe would hide a fault by replicating every block.
        assert findings_for_generation(model, ParallelismConfig(tp=2))[0].tiers
    changes = {"model.name_or_path": str(tmp_path / "other"), "train.save_every": 1}
    changes["deepspeed.optimizer.params.lr"] = 1e-3  # with more, a model repeats one token
    train_on_ranks(run_config(tmp_path, tmp_path / "run", {"tp": 2}, steps=1, **changes))
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "export")]) == 0
    assert_answers_as(type(model).from_pretrained(tmp_path / "export", attn_implementation="eager"), tmp_path / "run")


class CarelessConfig(LlamaConfig):
    model_type = "careless"


class CarelessModel(LlamaForCausalLM):
    """It ignores padding, and cannot use its cache."""

    config_class = CarelessConfig

    def forward(self, input_ids, attention_mask=None, use_cache=None, **options):
        if use_cache:
            raise NotImplementedError
        return super().forward(input_ids, use_cache=False, **options)


def _complete_alone(model, prompts):
    return complete(shard_for_generation(model, shared_context({}), "all_reduce", {}), prompts)


def test_a_model_does_without_the_padding_and_the_cache_that_it_gets_wrong(tmp_path, capsys):
    AutoConfig.register("careless", CarelessConfig, exist_ok=True)
    AutoModelForCausalLM.register(CarelessConfig, CarelessModel, exist_ok=True)
    llama = tiny_model(initializer_range=0.4)
    model = CarelessModel(CarelessConfig.from_dict(llama.config.to_diff_dict() | {"model_type": "careless"}))
    model.load_state_dict(llama.state_dict())
    model.save_pretrained(tmp_path)
    job_for(tmp_path, "--tokenizer=bytes", "--prompt=a", "--prompt=ab")
    notices = capsys.readouterr().err
    assert "cache does not work" in notices and "one at a time" in notices
    assert SHARED.run(1, _complete_alone, model, PROMPTS[:3]) == [greedy(llama.eval(), PROMPTS[:3], 10)]


def test_a_text_must_fit_a_table_of_positions(tmp_path):
    zoo_model("gpt2").save_pretrained(tmp_path)
    with pytest.raises(UserError, match="only 512 positions"):
        job_for(tmp_path, "--tokenizer=bytes", "--prompt=ab", "--max-new-tokens=512")


def test_only_the_flags_decide_the_sampling():
    model = tiny_model(initializer_range=0.4).eval()
    wanted = greedy(model, PROMPTS[:2], 10)
    model.generation_config.update(do_sample=True, suppress_tokens=wanted[0], eos_token_id=wanted[1][1])
    assert SHARED.run(1, _complete_alone, model, PROMPTS[:2]) == [wanted]


def test_each_step_of_a_batch_makes_one_pass(seen):
    steps, sums = 4, 5  # the embedding, and two in each layer
    assert seen[2]["calls"] == {"all_reduce": steps * sums, "all_gather": steps}
    # The prompt's pass gathers before each of the four blocks and after the last layer, and scatters after each block.
    assert seen[2]["calls with reduce_scatter"] == {
        "all_reduce": steps * sums - 4,
        "all_gather": steps + 5,
        "reduce_scatter": 4,
    }


def test_samples_differ_by_prompt_but_not_by_tp_or_batch_size(seen):
    assert seen[1]["sampled"] == seen[2]["sampled"] == seen[3]["sampled"]
    assert len({tuple(answer) for answer in seen[1]["sampled"]}) == 3


def test_each_prompt_stops_at_its_own_eos(seen, expected):
    answers = expected["gemma3_text"]
    eos = answers[0][2]
    assert seen[2]["stopped"] == [answer[: answer.index(eos) + 1] if eos in answer else answer for answer in answers]
    assert len(set(map(len, seen[2]["stopped"]))) > 1


def test_draws_follow_the_distribution_that_transformers_filters():
    logits, rows = torch.tensor([[0.5, 2.0, -1.0, 1.0, 1.5, 0.0]]), 4000
    wanted = TopPLogitsWarper(0.8)(None, TopKLogitsWarper(4)(None, logits / 2)).softmax(1)[0]

    def draw(*settings):
        return Sampler(Sampling(*settings), range(rows), logits.device).choose(logits.expand(rows, -1))

    shares = draw(2.0, 4, 0.8).bincount(minlength=6) / rows
    assert (shares > 0).equal(wanted > 0) and (shares - wanted).abs().max() < 0.03
    assert not draw(2.0, 4, 0.8, 1).equal(draw(2.0, 4, 0.8, 2))
    assert (draw(1e-300, 99) == 1).all() and (draw(1.0, None, 1e-9) == 1).all()


def tokens_of(index, ids, finish="length"):
    return [Token(index, token, finish if at == len(ids) else None) for at, token in enumerate(ids, 1)]


def render(tokens, prompts, codec, *, as_json):
    """What is printed as each token arrives."""
    printer = Printer(prompts, codec, (pieces := []).append, as_json=as_json)
    for token in tokens:
        printer.add(token)
        yield "".join(pieces)
        pieces.clear()


def test_text_flows_a_whole_character_at_a_time():
    tokens = tokens_of(0, [*"é😀a".encode(), 300, *"b€".encode()[:-1]])
    pieces = render(tokens, [Prompt("x", [120])], Codec("bytes"), as_json=False)
    assert list(pieces) == ["", "é", "", "", "", "😀", "a", "", "\ufffdb", "", "\ufffd\n"]


def test_answers_are_printed_in_the_order_of_their_prompts():
    first, second = tokens_of(0, b"abc"), tokens_of(1, b"d!", "eos")
    tokens = [first[0], second[0], first[1], second[1], first[2]]
    arguments = tokens, [Prompt("one\ntwo", [1]), Prompt("3" * 80, [2])], Codec("bytes")
    assert "".join(render(*arguments, as_json=False)) == f"==> one two <==\nabc\n\n==> {'3' * 67}... <==\nd\n"
    assert [json.loads(line) for line in "".join(render(*arguments, as_json=True)).splitlines()] == [
        {"prompt": "one\ntwo", "text": "abc", "token_ids": [97, 98, 99], "finish": "length"},
        {"prompt": "3" * 80, "text": "d", "token_ids": [100, 33], "finish": "eos"},
    ]


def test_a_word_tokenizer_keeps_its_spaces_and_applies_its_template(folders, tmp_path):
    words = Tokenizer(models.WordLevel({"</s>": 0, "▁ask": 1, "▁hi": 2, "▁say": 3}, "</s>"))
    words.pre_tokenizer, words.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    template = "ask {{ messages[0].content }}{{ ' say' if add_generation_prompt }}"
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>", chat_template=template).save_pretrained(tmp_path)
    job = job_for(folders["llama"], "--tokenizer", tmp_path, "--prompt=hi", "--chat")
    assert (job.prompts, job.eos_ids) == ([Prompt("hi", [1, 2, 3])], [0])
    assert "".join(render(tokens_of(0, [2, 0, 3]), job.prompts, Codec(job.tokenizer), as_json=False)) == " hi say\n"


def test_a_chat_with_any_model_stops_at_the_end_of_the_turn(folders, tmp_path):
    flags = folders["llama"], "--tokenizer", write_tokenizer(tmp_path, chat_template=TEMPLATE), "--prompt=why"
    assert (job_for(*flags).eos_ids, job_for(*flags, "--chat").eos_ids) == ([EOS], [EOS, END])


def test_the_generation_config_names_the_eos_tokens(tmp_path):
    tiny_model(eos_token_id=7).save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [3, 4]}')
    assert open_source(str(tmp_path), []).eos_ids == [3, 4]
    (tmp_path / "generation_config.json").unlink()
    assert open_source(str(tmp_path), []).eos_ids == [7]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("MODEL", "There is no prompt"),
        ("MODEL --prompt=", "has no tokens"),
        ("MODEL --prompt=\udcff", "not valid UTF-8"),
        ("MODEL --prompt=z", "outside the model's vocabulary of 101"),
        ("MODEL --prompts-file=missing.txt", "Cannot read missing.txt"),
        ("MODEL --prompts-file=rows.jsonl", "rows.jsonl, line 2"),
        ("MODEL --prompt=a --chat", "needs a chat template"),
        ("MODEL --prompt=a --tp=500", "tokens in its vocabulary"),
        ("MODEL --prompt=a --tp-mode=ring", "choose from all_reduce, reduce_scatter"),
        ("MODEL --prompt=a --max-new-tokens=0", "--max-new-tokens is 0"),
        ("MODEL --prompt=a --temperature=nan", "--temperature is nan"),
        ("MODEL --prompt=a --top-k=0", "--top-k is 0"),
        ("MODEL --prompt=a --top-p=1.5", "--top-p is 1.5"),
        ("MODEL --prompt=a --temperature=0 --top-k=2", "greedy"),
        ("MODEL --prompt=a --plugin=no_such_plugin", "cannot be imported"),
        ("MODEL --prompt=a --model=MODEL", "--model is for a run"),
        (". --prompt=a", "neither a checkpoint nor a run"),
    ],
    ids=ascii,
)
def test_mistakes_exit_2_before_any_rank_starts(folders, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr("ds_tp.launch.launcher.launch")
    (tmp_path / "MODEL").symlink_to(folders["llama"])
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a"}\n{"text": "a"}\n')
    assert main(["generate", "--tokenizer=bytes", *arguments.split()]) == 2
    out, err = capsys.readouterr()
    assert not out and message in err and err.count("\n") == 1


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run at tp 2 with the bytes tokenizer and two checkpoints, and its export."""
    folder = make_workspace(tmp_path_factory.mktemp("trained"), rows=8, vocab_size=256)
    changes = {"model.tokenizer": "bytes", "train.save_every": 1}
    run_ranks(2, train, run_config(folder, folder / "run", {"tp": 2}, steps=2, **changes))
    assert main(["export", str(folder / "run"), str(folder / "export")]) == 0
    return folder / "run", AutoModelForCausalLM.from_pretrained(folder / "export")


def test_a_run_generates_from_its_newest_checkpoint_at_another_tp(run, tmp_path):
    folder, exported = run
    (tmp_path / "prompts.txt").write_text("é\n\nsecond line\n", encoding="utf-8")
    flags = "--prompt=a", "--prompts-file", tmp_path / "prompts.txt", "--max-new-tokens=6", "--json", "--tp=3"
    job, (older, newest) = job_for(folder, *flags), sorted((folder / "checkpoints").glob("step-*"))
    assert (job.model, job_for(older, *flags).model) == (str(newest), str(older))
    output, *others = run_ranks(3, printed, job)
    wanted = greedy(exported, [list(text.encode()) for text in ("a", "é", "second line")], 6)
    assert [json.loads(line)["token_ids"] for line in output.splitlines()] == wanted and others == ["", ""]


@pytest.mark.slow
def test_the_command_prints_nothing_but_its_answers(run):
    folder, exported = run
    prompt = "$(echo é) 'a\"\n--tp 9"
    flags = [f"--prompt={prompt}", "--tp=2", "--tp-mode=reduce-scatter", "--max-new-tokens=6", "--json"]
    done = subprocess.run([sys.executable, "-m", "ds_tp", "generate", folder, *flags], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    [ids] = greedy(exported, [list(prompt.encode())], 6)
    text = bytes(ids).decode(errors="replace")
    assert json.loads(done.stdout) == {"prompt": prompt, "text": text, "token_ids": ids, "finish": "length"}


@pytest.mark.slow
@pytest.mark.separate
def test_smollm2_answers_as_it_does_in_transformers():
    questions = ["What is the capital of France?", "Hi", "Write 'good morning' in Chinese, then add an emoji."]
    tokenizer, model = AutoTokenizer.from_pretrained(SMOL), AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
    turns = [[{"role": "user", "content": question}] for question in questions]
    wanted = greedy(model, tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"], 24)
    flags = [*(f"--prompt={question}" for question in questions), "--chat", "--max-new-tokens=24", "--json"]
    for tp in (2, 3):
        output = run_ranks(tp, printed, job_for(SMOL, *flags, f"--tp={tp}"))[0]
        answers = [json.loads(line) for line in output.splitlines()]
        assert [answer["token_ids"] for answer in answers] == wanted, tp
        assert [answer["text"] for answer in answers] == tokenizer.batch_decode(wanted, skip_special_tokens=True)
