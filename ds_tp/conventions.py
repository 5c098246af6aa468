"""Constants that several packages share."""

import signal

GRID_AXES = ("tp", "cp", "dp", "pp")  # their sizes multiply to the number of ranks
AXES = (*GRID_AXES, "ep")
IGNORE_INDEX = -100  # a label that is not counted, as in torch and transformers
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
WORK_KINDS = ("weights", "attention", "experts")  # what a rank's FLOPs are spent on
