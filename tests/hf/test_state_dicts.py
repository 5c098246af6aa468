"""Models whose weights are in pytorch_model.bin."""

import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import ds_tp
from ds_tp.models.weights import weights_fingerprint
from ds_tp.sharding import source
from ds_tp.sharding.placement import Box
from tests.support.exports import save_as_bin
from tests.support.tiny import column, run_config, tiny_model, train_on_ranks, train_untouched


def test_a_folder_with_pytorch_model_bin_alone_trains_as_in_transformers(workspace, tmp_path):
    folder = save_as_bin(AutoModelForCausalLM.from_pretrained(workspace / "model"), tmp_path / "bin")
    changes = {"model.name_or_path": folder, "data.shuffle": False}
    rows = train_on_ranks(run_config(workspace, tmp_path / "run", {"tp": 2}, steps=1, **changes))
    losses, norms, _ = train_untouched(workspace, 1, torch.optim.AdamW)
    assert column(rows, "loss") + column(rows, "grad_norm") == pytest.approx(losses + norms, rel=1e-5)


def test_ranks_can_tell_two_models_apart(tmp_path):
    models = [ds_tp.ModelConfig(name_or_path=save_as_bin(tiny_model(seed), tmp_path / str(seed))) for seed in (0, 1)]
    assert len({weights_fingerprint(model) for model in models}) == 2


@pytest.mark.parametrize(
    "options", [{}, {"shards": 3}, {"_use_new_zipfile_serialization": False}], ids=["one", "sharded", "torch 1.5"]
)
def test_each_slice_is_the_models(tmp_path, options):
    model = tiny_model().bfloat16()
    model.lm_head.weight.data = model.lm_head.weight.data.T.contiguous().T  # a pickle keeps strides
    weights = ds_tp.open_model(str(save_as_bin(model, tmp_path, **options)))[1]
    for name, parameter in model.named_parameters():
        matrix = parameter.detach().reshape(len(parameter), -1)
        box = Box(range(3, 9), range(matrix.shape[1])[-5:])
        assert torch.equal(weights.read(name, tuple(parameter.shape), box), matrix[3:9, -5:])


def test_the_file_is_mapped_and_its_pages_are_let_go(tmp_path, monkeypatch):
    def resident_kilobytes():
        entry = Path("/proc/self/smaps").read_text().split(str(tmp_path / "big.bin"))[1]
        return int(entry.split("Rss:")[1].split()[0])

    monkeypatch.setattr(source, "_MAPPED_BYTES", 2**20)
    shape = 1024, 1024
    torch.save({str(number): torch.ones(shape) for number in range(8)}, tmp_path / "big.bin")
    weights = source.StateDictSource([tmp_path / "big.bin"], "big")
    assert all(weights.read(name, shape, Box.full(shape)).all() for name in weights.shapes)
    assert 4096 <= resident_kilobytes() < 3 * 4096


def test_safetensors_are_preferred(workspace, tmp_path):
    folder = shutil.copytree(workspace / "model", tmp_path / "both")
    (folder / "pytorch_model.bin").write_bytes(b"never read")
    assert isinstance(ds_tp.open_model(str(folder))[1].files, source.SafetensorsSource)


class _Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda file: torch.save({"weight": _Touch(file.with_name("touched"))}, file),
        lambda file: torch.save([torch.ones(1)], file),
        lambda file: file.write_bytes(file.read_bytes()[:5000]),
        lambda file: file.write_text("version https://git-lfs.github.com/spec/v1"),
    ],
    ids=["code", "list", "truncated", "text"],
)
def test_what_is_no_plain_state_dict_is_refused_and_not_run(tmp_path, spoil):
    spoil(save_as_bin(tiny_model(), tmp_path) / "pytorch_model.bin")
    with pytest.raises(ds_tp.UserError, match=r"pytorch_model\.bin cannot be read"):
        ds_tp.open_model(str(tmp_path))
    assert not (tmp_path / "touched").exists()
