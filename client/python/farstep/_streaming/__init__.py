"""Holds only the layers in use on the trainer. docs/large-models.md is the manual."""
