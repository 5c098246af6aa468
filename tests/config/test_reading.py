import json

import pytest

from ds_tp.config import Config
from tests.support.configs import MINIMAL, MINIMAL_YAML, make, refusal


@pytest.fixture
def load(tmp_path):
    def write_and_load(content, name="run.yaml"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return Config.from_file(tmp_path / name)

    return write_and_load


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"), [("", "utf-8"), ("\ufeff", "utf-8"), ("", "utf-16"), ("\ufeff", "utf-16-be")]
)
def test_encodings_and_line_ends(load, mark, encoding, newline):
    for name, text in (("run.yaml", MINIMAL_YAML), ("run.JSON", json.dumps(MINIMAL, indent="\t"))):
        assert load((mark + text.replace("\n", newline)).encode(encoding), name) == make()


def test_numbers_and_text(load):
    config = load(
        MINIMAL_YAML + "  seed: 010\n  save_every: 1_000\n"
        "deepspeed: {optimizer: {params: {lr: 3e-4}}}\nwandb:\n  name: 2024-01-02\n  group: 1:30\n  entity: '1e3'\n"
    )
    assert (config.train.seed, config.train.save_every) == (10, 1000)
    assert config.deepspeed["optimizer"]["params"]["lr"] == 3e-4
    assert (config.wandb.name, config.wandb.group, config.wandb.entity) == ("2024-01-02", "1:30", "1e3")


def test_anchors_and_merge_keys(load):
    config = load(MINIMAL_YAML + "x-base: &base {tp: 2, cp: 2}\nparallelism:\n  <<: *base\n  cp: 4\n")
    assert (config.parallelism.tp, config.parallelism.cp) == (2, 4)


def test_json_with_comments_and_trailing_commas(load):
    text = json.dumps(MINIMAL)[:-1] + ', // "train": 1\n /* a\nb */ "wandb": {"name": "a//b #c,}",}, # end\n}'
    assert load(text, "run.json") == make(wandb={"name": "a//b #c,}"})


def test_json_keeps_its_floats_and_characters(load):
    overrides = {"model_type": "llama", "rope_theta": 1e4, "é": "😀\u2028", "è": 'a" : b'}
    for escaped in (True, False):
        settings = MINIMAL | {"model": {"overrides": overrides}}
        text = json.dumps(settings, ensure_ascii=escaped, separators=(",", "\n:\t"))
        assert repr(load(text, "run.json").model.overrides) == repr(overrides)


@pytest.mark.parametrize(
    ("name", "text", "where"),
    [
        ("run.yaml", MINIMAL_YAML + "  steps: 6\n  sede: 1\n", "line 5: the key steps is repeated from line 4"),
        ("run.json", '{"train": {\n"steps": 5, "sede": 1,\n"st\\u0065ps": 6}}', "line 3: the key steps is repeated"),
    ],
)
def test_a_repeated_key_is_listed_with_the_other_mistakes(load, name, text, where):
    error = refusal(load, text, name)
    assert where in error and "did you mean seed?" in error


LAUGHS = "a0: &a0 {k: 1}\n" + "".join(f"a{i + 1}: &a{i + 1} {{<<: [{f'*a{i}, ' * 9}]}}\n" for i in range(12))
BAD_FILES = {
    "resume.yaml": (MINIMAL_YAML + "  resume: no\n", "never (start afresh)"),
    "mode.yaml": (MINIMAL_YAML + "wandb: {mode: off}", "YAML reads a bare"),
    "nan.yaml": (MINIMAL_YAML + "  peak_tflops: .nan", "finite"),
    "nan.json": ('{"deepspeed": {"gradient_clipping": NaN}}', "finite"),
    "empty.yaml": ("", "it is empty"),
    "fence.yaml": ("```yaml\na: 1\n```", "line 1 is a Markdown fence"),
    "pasted.yaml": ("train:\n  steps:\xa05", "line 2 has a no-break space"),
    "list.json": ("[1]", "should hold a block"),
    "tabs.yaml": ("train:\n\tsteps: 1", "indent with spaces"),
    "syntax.yaml": ("a: 1\nb: [1\n", "line 3"),
    "syntax.json": ('{\n"a" 1}', "line 2, column 5"),
    "python.yaml": ("a: !!python/name:os.getcwd", "could not determine a constructor"),
    "tag.yaml": ("a: !!bool maybe", "!!tag"),
    "latin.yaml": (b"a: 1\nb: caf\xe9", "line 2: byte 0xe9 is not valid UTF-8"),
    "large.yaml": ("#" * (2**20 + 1), "larger than 1 MB"),
    "deep.yaml": ("a: " + "[" * 32 + "]" * 32, "more than 32 levels"),
    "deep.json": ("[" * 33 + "]" * 33, "more than 32 levels"),
    "deeper.yaml": ("[" * 10**6, "more than 32 levels"),
    "deeper.json": ("[" * 10**6, "more than 32 levels"),
    "cycle.yaml": ("a: &a [*a]", "more than 32 levels"),
    "laughs.yaml": (LAUGHS, "more than 10000 keys and values"),
    "wide.yaml": ("a: [" + "1," * 500_000 + "]", "more than 10000 keys and values"),
    "wide.json": ("[" + "1," * 500_000 + "1]", "more than 10000 keys and values"),
    "quotes.json": ('"' + '\\"' * 500_000, "Unterminated string"),
}


@pytest.mark.parametrize("name", BAD_FILES)
@pytest.mark.timeout(30)  # without its limit, a hostile file would take minutes
def test_a_bad_file_is_refused(load, name):
    content, message = BAD_FILES[name]
    assert message in refusal(load, content, name)


def test_a_missing_file(tmp_path):
    assert "nothing.yaml: No such file" in refusal(Config.from_file, tmp_path / "nothing.yaml")
    assert "deepspeed = 'nothing.json': Cannot read" in refusal(make, deepspeed="nothing.json")


def test_a_deepspeed_path_starts_from_the_working_directory_then_the_file(load, tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    for folder, stage in ((tmp_path, 1), (tmp_path / "work", 2)):
        (folder / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": stage}}))
        assert load(MINIMAL_YAML + "deepspeed: ds.json").zero_stage == stage
