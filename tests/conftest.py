import gc
import json
import os
import tempfile
from pathlib import Path

import pytest

os.environ.update(WANDB_ERROR_REPORTING="false", OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"  # or the compiler first tries each instruction set in a new interpreter
if "STUB_DRIVER" not in os.environ:  # but for tests/stub, these tests run on the CPU wherever they are
    os.environ["DS_ACCELERATOR"] = "cpu"


def pytest_configure(config):
    """Give the run an empty cache, so that no probe is skipped. Other libraries keep what is slow to remake."""
    gc.set_threshold(50_000)  # the imports alone make millions of objects
    if hasattr(config, "workerinput"):  # a worker inherits the variable
        return
    users_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    cache = tempfile.TemporaryDirectory(prefix="ds_tp-tests-")
    config.add_cleanup(cache.cleanup)
    for name in ("huggingface", "matplotlib", "pip", "torch_extensions"):
        (users_cache / name).mkdir(parents=True, exist_ok=True)
        Path(cache.name, name).symlink_to(users_cache / name)
    os.environ["XDG_CACHE_HOME"] = cache.name


def pytest_collection_finish():
    gc.freeze()


def pytest_sessionfinish():
    from tests.support.ranks import SHARED

    SHARED.close()


@pytest.fixture(scope="session")
def workspace(tmp_path_factory):
    """A tiny model with tied embeddings, and its corpus. Tests must not change them."""
    from tests.support.tiny import make_workspace

    return make_workspace(tmp_path_factory.mktemp("workspace"), tie_word_embeddings=True, attention_bias=True)


@pytest.fixture(scope="module")
def config_file(tmp_path_factory):
    """A tiny model and corpus, and a config that trains on them. Tests add the layout and the output folder."""
    from tests.support.tiny import make_workspace, run_config

    folder = make_workspace(tmp_path_factory.mktemp("workspace"), num_key_value_heads=4)
    (folder / "run.json").write_text(json.dumps(run_config(folder, folder / "run").to_dict()))
    return folder / "run.json"
