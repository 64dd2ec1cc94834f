"""Holds only the layers in use on the trainer. docs/streaming.md is the manual."""
