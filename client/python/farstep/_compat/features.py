"""The private names that each feature needs, and the check that the installed frameworks have them.

A name is written "module:attribute", as `pkgutil.resolve_name` reads it. It may be one that only
the class's instances have, and "a|b" accepts either spelling.
"""

import inspect
import sys
from functools import cache, partial
from pkgutil import resolve_name
from typing import Any, NoReturn

from .._errors import UsageError
from .overrides import OVERRIDES
from .versions import SUPPORTED


def _each(owner: str, names: str) -> list[str]:
    return [f"{owner}{name}" for name in names.split()]


def _overridden(owner: str) -> list[str]:
    return [f"{owner}.{name}" for name in OVERRIDES[owner]]


_MODULE_TENSORS = _each(
    "torch.nn:Module.", "_apply _buffers _non_persistent_buffers_set _parameters"
)
_COMPILED = [
    *_each("torch.nn:Module.", "_call_impl _compiled_call_impl"),
    "torch._dynamo:OptimizedModule._orig_mod",
]
_FSDP = "torch.distributed.fsdp._fully_shard"
_STRATEGY = "lightning.pytorch.strategies:DDPStrategy"

# Each key completes "Farstep needs it for".
FEATURES = {
    "the optimizer": [
        *_each("torch._C:", "DisableTorchFunctionSubclass _current_graph_task_id"),
        "torch._C:_set_grad_enabled",
    ],
    "GradScaler": ["torch.utils._pytree:tree_map_only"],
    "GPUs": ["torch._C:_cuda_getCurrentRawStream"],
    "several ranks": [
        "torch.distributed.distributed_c10d:_get_default_store",
        *_each("torch.distributed:ProcessGroup.", "_allgather_base _register_backend"),
        *_each("torch.distributed:", "ProcessGroup._set_default_backend _broadcast_coalesced"),
    ],
    "NCCL": ["torch.distributed:ProcessGroupNCCL.Options._timeout"],
    "DTensors": _each("torch.distributed.tensor:DTensor.", "_local_tensor _spec"),
    "FSDP2": [
        "torch.distributed.fsdp:FSDPModule._get_fsdp_state",
        f"{_FSDP}._fsdp_state:FSDPState._fsdp_param_groups|_fsdp_param_group",
        *_each(f"{_FSDP}._fsdp_param_group:FSDPParamGroup.", "_init_mp_dtypes fsdp_params unshard"),
        f"{_FSDP}._fsdp_param:FSDPParam.mp_policy",
        "torch.distributed._composable_state:_module_state_mapping",
    ],
    "overlap()": [
        *_COMPILED,
        *_each("torch._C:", "_current_autograd_node _will_engine_execute_node"),
        *_each("torch._C:", "_disabled_torch_function_impl _is_torch_function_enabled"),
        *_each("torch:ops.aten.", "_foreach_add_ _foreach_div_ _foreach_mul_ _foreach_zero_"),
        *_each("torch:", "ops.aten._to_copy Tensor._make_wrapper_subclass"),
        "torch._C._autograd:_get_sequence_nr",
        "torch._dynamo:callback_handler",
        "torch._dynamo.utils:guard_failures",
        "torch.autograd:Variable._execution_engine",
        "torch.nn.parallel:DistributedDataParallel._get_active_ddp_module",
        "torch.utils._pytree:tree_leaves",
    ],
    "init_from=": [*_MODULE_TENSORS, *_COMPILED, "torch.nn:RNNBase._flat_weight_refs"],
    "init_from= with a Hugging Face model": ["transformers:PreTrainedModel._init_weights"],
    "stream_weights()": [
        *_MODULE_TENSORS,
        *_COMPILED,
        *_each("torch._C:", "_InferenceMode _has_storage _storage_Use_Count"),
        *_each("torch:", "Tensor._version UntypedStorage._cdata"),
        "torch._C._autograd:_pop_saved_tensors_default_hooks",
        "torch._C._autograd:_push_saved_tensors_default_hooks",
        "torch._C._autograd:_top_saved_tensors_default_hooks",
        "torch.nn:Module._register_state_dict_hook",
    ],
    "a framework's training": [
        *_MODULE_TENSORS,
        *_each("torch.utils._pytree:", "tree_leaves tree_map_only"),
        "torch:Tensor._version",
        "torch.nn.modules.batchnorm:_NormBase",
    ],
    "its Accelerator": [
        *_each("accelerate:Accelerator.", "_custom_objects _dataloaders _models"),
        *_each("accelerate:Accelerator.", "_optimizers _schedulers"),
        "accelerate.optimizer:AcceleratedOptimizer._is_overflow",
        "accelerate.state:AcceleratorState._mixed_precision",
    ],
    "its Trainer": [
        *_overridden("transformers:Trainer"),
        *_each("transformers:Trainer.", "_created_lr_scheduler _globalstep_last_logged _tr_loss"),
        "transformers:PreTrainedModel._keep_in_fp32_modules",
        "transformers:PreTrainedModel._keep_in_fp32_modules_strict",
        "transformers:TrainingArguments._process_fsdp_args",
    ],
    "FarstepStrategy": [
        *_overridden(_STRATEGY),
        *_each(f"{_STRATEGY}.", "_checkpoint_io _ddp_kwargs _layer_sync _model _precision_plugin"),
        *_each(f"{_STRATEGY}.", "_get_process_group_backend _process_group_backend"),
        *_each(f"{_STRATEGY}.", "_accelerator _ddp_comm_hook _start_method _timeout"),
        "lightning.pytorch:Trainer._accelerator_connector",
        *_each("torch.amp:GradScaler.", "_growth_interval _init_scale"),
        "lightning.pytorch.callbacks:StochasticWeightAveraging._average_model",
        "lightning.pytorch.callbacks:WeightAveraging._average_model",
        "lightning.pytorch.loops:_FitLoop._combined_loader",
        *_each(
            "lightning.pytorch.loops:_TrainingEpochLoop.",
            "_batches_that_stepped on_run_start reset update_lr_schedulers",
        ),
        "lightning.pytorch.plugins:Precision._wrap_closure",
        "lightning.pytorch.strategies.launchers:_SubprocessScriptLauncher",
    ],
}
FEATURES["FarstepStrategy in pytorch_lightning"] = [
    name.replace("lightning.pytorch", "pytorch_lightning") for name in FEATURES["FarstepStrategy"]
]


@cache
def require(feature: str) -> None:
    """Call it where a feature is set up, before anything is changed. It imports what it checks."""
    for name in FEATURES[feature]:
        if not _exists(name):
            _refuse(name, f" for {feature}")


def bind(name: str) -> Any:
    """The object itself, so that using it costs no call of a wrapper.

    If it is missing, the result raises when called, and other features can still be imported.
    """
    try:
        return resolve_name(name)
    except (ImportError, AttributeError):
        return lambda *_, **__: _refuse(name, "")


def _exists(name: str) -> bool:
    module, _, path = name.partition(":")
    parent, _, spellings = path.rpartition(".")
    try:
        owner = resolve_name(f"{module}:{parent}")
    except (ImportError, AttributeError):
        return False
    return any(map(partial(_has, owner), spellings.split("|")))


def _has(owner: object, attribute: str) -> bool:
    if hasattr(owner, attribute):
        return True
    # No instance is at hand, so its attributes are known by the methods that use them.
    bases = owner.__mro__ if isinstance(owner, type) else ()
    members = (member for base in bases for member in vars(base).values())
    methods = map(inspect.unwrap, filter(inspect.isfunction, members))
    return any(attribute in m.__code__.co_names for m in methods if inspect.isfunction(m))


def _refuse(name: str, purpose: str) -> NoReturn:
    dotted = name.replace(":", ".")
    package = dotted.partition(".")[0]
    title, tested, _ = SUPPORTED[package]
    installed = getattr(sys.modules.get(package), "__version__", "(not installed)")
    raise UsageError(
        f"{title} {installed} has no {dotted}, which Farstep needs{purpose}; install a version "
        f"that Farstep is tested with: {' or '.join(tested)}"
    )
