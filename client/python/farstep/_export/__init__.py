"""The part of `farstep checkpoint export` that needs PyTorch, or Transformers' own code.

A framework's checkpoint has two halves: the framework's files, with 16-bit weights, and the job's
state. An export puts the masters in the place of those weights. No code from a file is run. It
holds one tensor at a time, or one layer where Transformers converts a model's names.
"""
