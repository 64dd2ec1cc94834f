"""Training from a DeepSpeed config, without DeepSpeed. docs/frameworks.md maps the keys."""
