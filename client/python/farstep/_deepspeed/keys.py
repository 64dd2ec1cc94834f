"""What becomes of the keys that Farstep does not apply. They are shell patterns."""

from typing import Any


def _each(prefix: str, names: str, verdict: Any) -> dict[str, Any]:
    return {f"{prefix}{name}": verdict for name in names.split()}


ZERO = "zero_optimization."
_OFFLOAD = f"{ZERO}offload_optimizer."
_REFLOW = f"{ZERO}reflow."

# Older names, and the present ones.
RENAMED = {
    "bfloat16.": "bf16.",
    f"{ZERO}cpu_offload_use_pin_memory": f"{_OFFLOAD}pin_memory",
    f"{ZERO}max_live_parameters": f"{ZERO}stage3_max_live_parameters",
    f"{ZERO}prefetch_bucket_size": f"{ZERO}stage3_prefetch_bucket_size",
    f"{ZERO}cpu_offload_params": f"{ZERO}cpu_offload_param",
    "optimizer.params.adamw_mode": "optimizer.params.adam_w_mode",
}

# Blocks that switch something on even if they are empty.
SWITCHES = (f"{ZERO}reflow",)

# What may be given for "auto", whether or not a config has it.
USUAL_AUTOS = (
    *("lr", "betas", "eps", "weight_decay", "fp16.enabled", "bf16.enabled"),
    *("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"),
)

NOT_NEEDED: dict[str, str] = {
    **_each(
        ZERO,
        """contiguous_gradients reduce_scatter reduce_bucket_size allgather_partitions
        allgather_bucket_size use_multi_rank_bucket_allreduce round_robin_gradients
        sub_group_size parameter_alignment retain_gpu_grad_partition_until_step legacy_stage1
        reflow.h2d_chunk_size_mib""",
        "Farstep cuts and batches its own transfers",
    ),
    **_each(
        "",
        """disable_allgather prescale_gradients gradient_predivide_factor communication_data_type
        seq_parallel_communication_data_type data_types.grad_accum_dtype bf16.immediate_grad_update
        fp32_allreduce""",
        "gradients travel in their weights' dtype, and ranks and servers add them in fp32",
    ),
    f"{ZERO}reflow": "the update always overlaps with compute, and clipping stays exact",
    **_each(
        _REFLOW,
        """num_threads worker_core_type bucketwise_worker_affinity bucketwise_cores_per_worker
        state_update_cores state_update_backward_cores""",
        "a server has its own workers, as many as `farstep serve --threads` says",
    ),
    **_each(
        _REFLOW,
        "enable_cpu_affinity main_thread_cores main_thread_core_type pin_main_thread",
        "Farstep does not pin the trainer's threads; use taskset or numactl",
    ),
    f"{ZERO}save_muon_momentum_buffer_in_memory": "it is for Muon",
    "optimizer.params.fp32_optimizer_states": "bf16_optimizer_states alone decides that",
    "use_data_before_expert_parallelism": "it only orders the ranks of DeepSpeed's experts",
    f"{ZERO}overlap_comm": "transfers always overlap with compute",
    f"{ZERO}ignore_unused_parameters": "a tensor without a gradient sits the step out",
    **_each(
        ZERO,
        """*prefetch_bucket_size *param_persistence_threshold *model_persistence_threshold
        *max_live_parameters *max_reuse_distance *module_granularity_threshold
        *use_all_reduce_for_fetch_params *allgather_sequential zero_hpz_partition_size
        memory_efficient_linear override_module_apply leaf_module.* log_trace_cache_warnings""",
        "FSDP2 or the streaming gathers the weights, block by block",
    ),
    f"{ZERO}*gather_*_weights_on_model_save": "`farstep checkpoint export` writes whole weights",
    **_each(
        "",
        f"""{ZERO}load_from_fp32_weights {ZERO}elastic_checkpoint {ZERO}pipeline_loading_checkpoint
        checkpoint.load_universal checkpoint.tag_validation checkpoint.parallel_write.*""",
        "checkpoints have the fp32 masters, and load on any number of ranks",
    ),
    **_each(
        "",
        f"""{_OFFLOAD}buffer_count {_OFFLOAD}pipeline* {_OFFLOAD}fast_init {_OFFLOAD}ratio
        {_OFFLOAD}cpuadam_cores_perc {_OFFLOAD}super_offload aio.*
        {ZERO}offload_param.buffer_* {ZERO}offload_param.max_in_cpu {ZERO}offload_param.pin_memory
        zero_allow_untested_optimizer zero_force_ds_cpu_optimizer
        optimizer.legacy_fusion optimizer.params.foreach optimizer.params.fused
        optimizer.params.set_grad_none""",
        "the servers hold all of the state, and have one kernel",
    ),
    **_each(
        "",
        f"bf16.check_grad_overflow bf16.check_overflow {ZERO}compute_grad_norm",
        "the norm is always found, and a step with one that is not finite is skipped",
    ),
    **_each(
        "",
        f"""steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level timers.*
        flops_profiler.* comms_logger.* tensorboard.* wandb.* csv_monitor.* comet.*
        {ZERO}enable_sanity_checks disable_python_gc""",
        "log `last_step`, or use the timeline and the servers' metrics",
    ),
    "activation_checkpointing.*": "it only configures deepspeed.checkpointing; use PyTorch's",
    "dataloader_drop_last": "the data loader is yours",
    **_each("", "_* // #* $schema *._comment*", "it is a comment"),
}

# The one value that changes nothing, and why any other is refused.
ONLY: dict[str, tuple[Any, str]] = {
    "optimizer.params.bias_correction": (True, "Adam always corrects its bias"),
    "optimizer.params.max_grad_norm": (0, "use gradient_clipping"),
    **_each(
        "",
        "fp16.fp16_master_weights_and_grads bf16.bf16_master_*",
        (False, 'the masters are fp32; for smaller state, pass moments="bf16"'),
    ),
    "fp16.consecutive_hysteresis": (False, "the hysteresis is refilled only when the scale grows"),
    "scheduler.params.last_batch_iteration": (-1, "a checkpoint sets the schedule's position"),
    "gradient_allreduce_op": ("mean", "the ranks' gradients are averaged"),
    "managed_gradient_accumulation": (True, "call engine.step() after every backward pass"),
    "sparse_gradients": (False, "the servers take dense gradients"),
    "checkpoint.use_node_local_storage": (False, "the first rank's folder gets the checkpoint"),
    "data_types.keep_in_fp32_modules": ("auto", "only the model's own list is followed"),
    f"{ZERO}zero_quantized_*": (False, 'only pushes can be quantized; pass gradients="int8"'),
    f"{ZERO}mics_*": (-1, "shard with FSDP2 on a mesh of your own, and use farstep.AdamW"),
}

# Blocks that are refused unless they say "enabled": false.
REFUSED: dict[str, str] = {
    **_each("", "amp. torch_autocast.", "use the bf16 or fp16 block"),
    **_each(
        "",
        "pipeline. tensor_parallel. expert_parallel. sequence_parallel_size",
        "use PyTorch's own parallelism with farstep.AdamW",
    ),
    f"{ZERO}zenflow.": "every gradient is applied in its own step; see delay_after=",
    **_each(
        "",
        """autotuning. compile. compression_training. curriculum_learning. data_efficiency.
        data_types. datastates_ckpt. eigenvalue. elasticity. hybrid_engine. nebula.
        progressive_layer_drop. quantize_training. sparse_attention. weight_quantization.""",
        "Farstep has no such feature",
    ),
}
