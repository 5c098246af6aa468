import shlex

import pytest

from ds_tp.config import Config
from ds_tp.report import Run, read_run
from ds_tp.report.analysis.advice import advice_lines, advise
from ds_tp.report.files import Start
from tests.support.report_samples import FACTS, make_config, make_row, write_run

MICRO_BATCH, ACCUMULATION = "deepspeed.train_micro_batch_size_per_gpu", "deepspeed.gradient_accumulation_steps"
LATE = {"rank/slowest": 2, "rank/spread": 1.6, "rank/compute_seconds": 0.24}
BATCH = {"deepspeed.train_batch_size": 16}


def run_with(measured, changes=None, facts=None, steps=8, **parallelism):
    config = make_config("run", **parallelism).updated(BATCH | (changes or {})).resolved().to_dict()
    start = Start(first_step=1, config=config, facts=FACTS.model_copy(update=facts))
    return Run("run", config, [make_row(step) | measured for step in range(1, steps + 1)], [start])


CASES = {
    "device": (run_with(LATE), "'--sbatch-option=exclude=node b'"),
    "heads": (
        run_with(LATE | {"rank/extra_work/weights": 0.2, "rank/extra_work/attention": 0.3}, facts={"heads": 3}),
        "parallelism.tp=1 parallelism.cp=4",
    ),
    "stage": (
        run_with(LATE | {"rank/extra_work/weights": 0.5}, facts={"layers": 3}, cp=1, pp=2),
        f"parallelism.pp=1 parallelism.dp=2 {MICRO_BATCH}=2 {ACCUMULATION}=4",
    ),
    "documents": (
        run_with(LATE | {"rank/extra_work/attention": 0.5}, cp=1, dp=2),
        f"parallelism.dp=1 parallelism.cp=2 parallelism.cp_mode=ulysses {MICRO_BATCH}=2 {ACCUMULATION}=8",
    ),
    "experts": (run_with(LATE | {"rank/extra_work/experts": 0.5}, ep=4), "parallelism.ep=2"),
    "data": (run_with({"rank/data_seconds": 0.1}), "data.cache_dir=/tmp/ds_tp"),
    "data in place": (
        run_with({"rank/data_seconds": 0.1}, {"data.path": "/nfs/a;b.npy"}, {"reads_token_files": True}),
        "'data.path=/tmp/a;b.npy'",
    ),
    "padding": (
        run_with({"real_tokens": 14}, {"data.pack": False, "data.overlong": "truncate"}),
        "data.pack=true",
    ),
    "bubble": (run_with({"time/bubble": 0.1}, {MICRO_BATCH: 8}, cp=1, pp=2), f"{MICRO_BATCH}=2 {ACCUMULATION}=8"),
    "link of cp": (
        run_with({"time/cp": 0.1}),
        f"parallelism.pp=2 parallelism.cp=1 {MICRO_BATCH}=1 {ACCUMULATION}=16",
    ),
    "link of ZeRO": (
        run_with({"time/dp": 0.1}, {"deepspeed.zero_optimization.stage": 2}, {"can_pipeline": False}),
        "deepspeed.zero_optimization.stage=1",
    ),
    "link of tp": (
        run_with({"time/tp": 0.1}, facts={"can_pipeline": False}, tp_mode="reduce_scatter"),
        "parallelism.tp_recompute_allgather=false",
    ),
    "link with no way out": (run_with({"time/cp": 0.1}, facts={"layers": 1}), ""),
}


@pytest.mark.parametrize("name", CASES)
def test_each_cause_gets_its_own_advice_and_overrides_that_a_command_takes(name, tmp_path):
    run, overrides = CASES[name]
    (advice,) = advise(run)
    assert (advice.kind, sorted(advice.overrides)) == (
        name.split()[0],
        sorted(map(shlex.quote, shlex.split(overrides))),
    )
    assert 0 < advice.seconds < run.mean("step_seconds")
    (file := tmp_path / "run.json").write_text((before := Config(**run.config)).model_dump_json())
    after = Config.from_file(file, [word for word in shlex.split(overrides) if word[0] != "-"]).resolved()
    assert (after.batch_size, after.parallelism.world_size) == (before.batch_size, before.parallelism.world_size)


def test_at_most_three_are_given_and_the_largest_gain_first():
    measured = LATE | {"rank/data_seconds": 0.03, "real_tokens": 14, "time/cp": 0.06}
    assert [each.kind for each in advise(run_with(measured, {"data.pack": False}))] == ["padding", "device", "link"]


@pytest.mark.parametrize(
    ("run", "words"),
    [
        (run_with({}), "nothing to gain"),
        (
            run_with({"rank/spread": 1.6, "time/late_peers": 0.05}),
            "wait for each other for 25%",
        ),  # a new rank each step
        (run_with(LATE, steps=3), "too few steps"),
        (run_with(LATE | {"skipped": 1}), "too few steps"),
        (run_with({"time/cp": 0.1}, {"train.profile_steps": [2, 3, 4]}, steps=4), "too few steps"),
    ],
)
def test_no_cause_is_made_up(run, words):
    ((text, overrides),) = advice_lines(run)
    assert (words in text, overrides) == (True, "")


def test_a_lasting_straggler_gets_one_notice_with_its_host_and_its_place(tmp_path):
    rows = [make_row(step) | (LATE if step in (3, 4) or step > 15 else {}) for step in range(1, 60)]
    assert "WARNING" not in write_run(make_config(tmp_path), rows[:20])
    (notice,) = (line for line in write_run(make_config(tmp_path), rows).splitlines() if "WARNING" in line)
    assert "Rank 2 on node b (tp rank 0, cp rank 1) computes 1.6 times as long" in notice
    assert "its device is slow" in notice


def test_a_slow_link_is_named_although_its_remedy_would_win_little():
    run = run_with({"time/cp": 0.051}, {"deepspeed.train_batch_size": 3, MICRO_BATCH: 1})
    assert [(each.kind, each.overrides) for each in advise(run)] == [("link", [])]


def test_an_idle_pipeline_is_not_called_healthy():
    ((text, _),) = advice_lines(run_with({"time/bubble": 0.1}, {MICRO_BATCH: 1}, cp=1, pp=2))
    assert "idle for 50%" in text
    assert "link between the stages" in text


@pytest.mark.parametrize("is_dealt", [True, False])
def test_uneven_documents_are_blamed_on_too_few_samples_only_if_they_were_dealt(is_dealt):
    run = run_with(LATE | {"rank/extra_work/attention": 0.5}, facts={"deals_samples": is_dealt}, cp=1, dp=2)
    assert ("8 samples per dp rank" in advise(run)[0].text) == is_dealt


def test_ulysses_is_not_advised_on_one_cp_rank():
    run = run_with(LATE | {"rank/extra_work/attention": 0.5}, facts={"heads": 6}, cp=1, dp=2)
    assert [(each.kind, each.overrides) for each in advise(run)] == [("documents", [])]


def test_under_the_mixin_more_tokens_on_one_rank_are_not_taken_for_more_heads():
    run = run_with(LATE | {"rank/extra_work/weights": 0.5}, facts={"is_mixin": True}, cp=1, dp=2)
    assert [each.kind for each in advise(run)] == ["documents"]


def test_steps_that_an_earlier_start_profiled_stay_out_of_the_costs(tmp_path):
    config = make_config(tmp_path)
    write_run(config.updated({"train.profile_steps": [2]}), [make_row(1), make_row(2, seconds=9)])
    write_run(config, [make_row(3), make_row(4)], first_step=3)
    assert [each.mean("step_seconds") for each in read_run(tmp_path).segments] == [0.2]
