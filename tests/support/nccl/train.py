"""`ds_tp.train` for CPU ranks, through the GPU path and under the checker. It takes the same arguments."""

import tests.support.preload  # noqa: F401 (transformers reads torch.cuda as it loads, so it comes before the stand-ins)
from ds_tp import train
from ds_tp.launch.rank import run_rank
from ds_tp.sharding import splits
from tests.support.nccl import as_on_gpus


def main():
    splits.MIN_NATIVE_PIECE_ROWS = 64  # so that batches that a CPU can take are cut as a GPU's are
    with as_on_gpus() as checker:
        train.main()
    print(f"The checker passed {len(checker.launched)} operations.")


if __name__ == "__main__":
    run_rank(main)
