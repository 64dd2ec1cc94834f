"""Training from a DeepSpeed config, without DeepSpeed. docs/deepspeed.md maps the keys."""
