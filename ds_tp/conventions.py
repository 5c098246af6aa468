"""Values on which the packages must agree."""

import signal

AXES = ("tp", "cp", "dp", "pp")
IGNORE_INDEX = -100  # a label that is not counted, as in torch and transformers
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
