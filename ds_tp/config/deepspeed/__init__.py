"""The `deepspeed` section of a config, which holds DeepSpeed's own keys."""
