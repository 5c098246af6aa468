import re
from pathlib import Path

import pytest

from ds_tp.config import Config
from ds_tp.config.deepspeed.keys import KEYS
from ds_tp.config.deepspeed.optimizer import OPTIMIZERS, SCHEDULERS
from ds_tp.config.root import SECTIONS
from ds_tp.config.suggestions import advice

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "config.md").read_text()


def part(name):
    return PAGE.split(f"\n## `{name}`\n")[1].split("\n## ")[0]


def names(rules):
    return {*rules, *(name for rule in rules.values() if isinstance(rule, dict) for name in names(rule))}


@pytest.mark.parametrize("kind", SECTIONS)
def test_a_table_lists_exactly_the_keys_of_its_section(kind):
    first_cells = " ".join(re.findall(r"^\|([^|]*)", part(kind.section), re.MULTILINE))
    assert set(re.findall(r"`(\w+)`", first_cells)) == {*kind.model_fields, *kind.long_names}


def test_every_deepspeed_key_is_named():
    code = " ".join(re.findall(r"`([^`]+)`", part("deepspeed")))
    assert names(KEYS | OPTIMIZERS | SCHEDULERS) <= set(re.findall(r"\w+", code))


def test_the_examples_work(tmp_path):
    examples = dict(re.findall(r"```(\w+)\n(.*?)```", PAGE, re.DOTALL))
    (tmp_path / "run.yaml").write_text(examples["yaml"])
    assert Config.from_file(tmp_path / "run.yaml").resolved(6).accumulation_steps == 4
    exec(examples["python"], {})


def test_a_setting_of_another_trainer_gets_the_counterpart_that_the_manual_gives():
    table = (DOCS / "coming-from.md").read_text().split("\n## Nanotron")[0]
    rows = [re.findall(r"`([\w.]+)`", row) for row in re.findall(r"^\| `.*", table, re.M)]
    given = {name: advice(name, ()) for _, *theirs in rows for name in theirs}
    assert given and given == {name: f"its counterpart here is {ours}" for ours, *theirs in rows for name in theirs}


def test_nothing_tells_the_user_to_install_ds_tp_by_name():
    """It is on no index, so that name would find nothing, or a stranger's package."""
    files = [DOCS.parent / "README.md", *DOCS.glob("*.md"), *(DOCS.parent / "ds_tp").rglob("*.py")]
    assert [file for file in files if re.search(r"pip install ['\"]?ds[_-]tp", file.read_text())] == []
