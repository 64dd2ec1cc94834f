"""Converts DeepSpeed's checkpoints, without DeepSpeed and without running their pickles.

The source is the folder with the file `latest`, a tag's folder, or a Trainer's checkpoint-N. The
state is read twice, to check it and to convert it, a few MiB at a time. Files written with
`checkpoint_serialization: false` have no CRC to check. `PYTHON -m farstep._zero SOURCE OUT` chooses
the interpreter.

The job's step leaves out those that DeepSpeed skipped. Tied tensors are carried once, under their
first name. The groups' options follow the tensors' names, so the new optimizer may group them in
any way, and a group whose tensors had different values keeps its own, with a warning. Elastic
checkpoints, and universal ones of a model in several shards, carry no options.

It needs no server or GPU, reads bf16 state too, and refuses by name any rule but Adam without
`amsgrad`. Tensors are matched by name: if DeepSpeed was given a wrapper, pass
`named_parameters(prefix="module")`. Merge tensor-parallel, pipeline or MoE shards with DeepSpeed's
`ds_to_universal` first. State that was swapped to NVMe cannot be imported.
"""
