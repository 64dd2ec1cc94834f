"""Converts DeepSpeed's checkpoints, without DeepSpeed and without running their pickles."""
