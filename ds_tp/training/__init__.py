"""The `Trainer` and its parts: inputs, output folder, resuming, stopping, saving and metrics."""
