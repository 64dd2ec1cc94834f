"""The part of `farstep checkpoint export` that needs PyTorch, or Transformers' own code.

A framework's checkpoint has two halves: the framework's files, with 16-bit weights, and the job's
state. An export puts the masters in the place of those weights. No code from a file is run. It
holds one tensor at a time, or one layer where Transformers converts a model's names.

A model's tensors get the names that `save_pretrained` uses. `--trained-only` writes just the
trained tensors, under the names that they had in training. From Accelerate and Lightning, LoRA is
the only adapter that it knows. A `--base` whose files name tensors differently than the module
does, such as Mixtral, needs Transformers.

With `--optimizer`, a framework's checkpoint can be resumed without Farstep or DeepSpeed. Frozen
weights stay as they were cast. If you skip the export, the stock framework stops and names this
command, except under FSDP2 or with SGD or Lion. For a checkpoint of your own loop, `--optimizer`
adds an `optimizer.pt` with fp32 moments and no average. That suits PyTorch's optimizers and a Lion
that keeps `exp_avg`, but not bitsandbytes'.
"""
