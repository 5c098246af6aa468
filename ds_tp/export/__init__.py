"""From a checkpoint to a folder that transformers or peft loads."""
