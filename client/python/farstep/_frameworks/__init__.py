"""What the integrations with training frameworks share. Nothing here imports one unasked.

docs/frameworks.md is the manual. These are the rare cases that the integrations have in common.

Training twice. Closing the optimizer takes Farstep's hooks off the model. If you train the same
tensors again, the earlier optimizer is closed for you, and the new one goes on from its masters and
your edits. If the earlier one is closed already, or the new one streams, only the 16-bit weights
are left, and you get a warning.

Optimizers. One of Farstep's own must be new, and brings only its `moments` and `average`: give
other options to the integration. Where a library's moments become int8, Farstep logs that. As in
the library, small or overridden tensors stay in fp32, and so do embeddings under bitsandbytes'
`optim=` names. `percentile_clipping`, timm's `caution`, and weight decay in the Lion of
bitsandbytes before 0.50 are refused. If you need several optimizers, give Farstep's to the
framework's own classes. That has no overlap, keeps the weights' dtype, and passes all state through
the trainer at each checkpoint.

Casts. Buffers, BatchNorm and modules in `model._keep_in_fp32_modules_strict` keep their dtype, and
with fp16 so do those in `model._keep_in_fp32_modules`. Except under `from_deepspeed_config`,
nothing is cast if the model has several dtypes (such as fp32 adapters on 16-bit weights), contains
an `AveragedModel`, or has a callback that keeps its own average. The trainable shards of one FSDP2
group are cast together or not at all.

Averages. Farstep warns if it sees a moving average in the model that you have not named as one to
keep in fp32. SWA, `AveragedModel` and TRL's `BEMACallback` keep a whole copy of the model, with a
log line that names `average`.

Accumulation. "auto" is "host" if every host has 1.5 times its sums and 1 GiB free. The places round
differently, so a resume keeps the choice, and stops if that no longer fits. With `overlap=False`
the sum is in `p.grad`, and "host" and "gpu" are refused. Farstep logs it if a loop that counts its
own micro-batches pushes each.

Checkpoints. A missing or mismatched half is found before anything is loaded. The framework's files
have 16-bit weights, and an export gives the masters. A resume takes the trained weights from the
masters, so with several ranks it loses edits made after the last step. A checkpoint may have other
`moments`, but not another rule. Of the stock framework's checkpoints, only torchao's needs its
library.

Live resumes. A part of the framework's state that is over 1 MiB, or that
`torch.load(weights_only=True)` cannot read, is left out of a step with a warning. These are never
stored with a step: frozen weights that training changes, metrics that are being averaged over an
epoch, the random state of persistent workers, and what Lightning's `on_save_checkpoint` keeps.
"""
