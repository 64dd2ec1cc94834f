"""What loading a Hugging Face model takes: its files' keys, and its way to rebuild buffers."""

import copy
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.transformers import weight_initializer
from .._errors import UsageError
from .._tensors.boxes import Box, whole_box
from .peft import base_key, base_of
from .sources import Source, concatenate, narrow, transpose, unsqueeze

# The steps of a conversion whose results can be read box by box.
_STREAMED = {"MergeModulelist", "Concatenate", "Transpose", "Chunk", "Split"}


def _is_pretrained(module: nn.Module) -> bool:
    # Not imported means not used.
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def initializers(
    module: Any, owner: Any = None
) -> Iterator[tuple[nn.Module, Callable[[], object]]]:
    """Pairs each module that is part of a Hugging Face model with that model's set-up of it."""
    if _is_pretrained(module):
        owner = module
    if owner is not None:
        yield module, weight_initializer(owner, module)
    for child in module.children():
        yield from initializers(child, owner)


def as_in_memory(
    model: Any, sources: dict[str, Source], targets: Mapping[str, Tensor], whole: bool = False
) -> dict[str, Source]:
    """Renames, joins and splits the files' tensors as `from_pretrained` would, reading none.

    whole: A conversion that cannot be streamed is not refused, but reads its tensors whole.
    """
    if (base := base_of(model)) and not any(base_key(key) != key for key in sources):
        keys = {name: base_key(name) for name in targets}
        plain = _converted(base, sources, {keys[name]: targets[name] for name in targets}, whole)
        unused = {key: plain[key] for key in plain.keys() - keys.values()}
        return unused | {name: plain[key] for name, key in keys.items() if key in plain}
    return _converted(model, sources, targets, whole)


def _converted(
    model: Any, sources: dict[str, Source], targets: Mapping[str, Tensor], whole: bool
) -> dict[str, Source]:
    if not _is_pretrained(model):
        return sources
    try:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping
    except ImportError:
        raise UsageError("init_from= needs Transformers 5 for a Hugging Face model") from None

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    converter_of = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    result: dict[str, Source] = {}
    groups: dict[str, dict[str, list[Source]]] = defaultdict(lambda: defaultdict(list))
    known, prefix = dict(targets), model.base_model_prefix
    # In this order, expert 10 follows expert 9.
    for key in sorted(sources, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, known)
        if name not in targets and key in targets:
            name, pattern = key, None
        if pattern is None:
            result[name] = sources[key]
        elif name in targets:
            groups[name][pattern].append(sources[key])

    def run(name: str, read: Callable[[Source], Tensor]) -> dict[str, Tensor]:
        rule: Any = copy.deepcopy(converter_of[next(iter(groups[name]))])
        for pattern, parts in groups[name].items():
            for part in parts:
                rule.add_tensor(name, part.key, pattern, read(part))
        made = rule.convert(name, model=model, config=model.config)
        return {key: each[0] if isinstance(each, list) else each for key, each in made.items()}

    values_of = lru_cache(1)(partial(run, read=lambda part: part.read(whole_box(part.shape))))

    def read(name: str, key: str, box: Box) -> Tensor:
        return values_of(name)[key][box]

    for name, group in groups.items():
        first, (part, *_) = next(iter(group.items()))
        rule = converter_of[first]
        if whole and not {type(step).__name__ for step in rule.operations} <= _STREAMED:
            for key, empty in run(name, lambda p: torch.empty(p.shape, device="meta")).items():
                result[key] = replace(part, shape=tuple(empty.shape), read=partial(read, name, key))
        else:
            result |= _convert(name, rule, group, targets)
    return result


def _convert(
    name: str, rule: Any, group: dict[str, list[Source]], targets: Mapping[str, Tensor]
) -> dict[str, Source]:
    """`name` is the first of the rule's targets, and `group` has the tensors of each pattern."""
    names = [name.replace(rule.target_patterns[0], target) for target in rule.target_patterns]
    lists = [group[pattern] for pattern in rule.source_patterns if pattern in group]
    for step in rule.operations:
        kind, first = type(step).__name__, lists[0][0]
        if kind == "MergeModulelist":
            lists = [[concatenate([unsqueeze(p, step.dim) for p in ps], step.dim)] for ps in lists]
        elif kind == "Concatenate":
            lists = [[concatenate([part for parts in lists for part in parts], step.dim)]]
        elif kind == "Transpose" and len(lists) == 1:
            if not step.check_dims or first.shape != targets[name].shape:
                lists = [[transpose(first, step.dim0, step.dim1)]]
        elif kind in ("Chunk", "Split") and len(names) > 1 and targets.keys() >= set(names):
            sizes = [targets[each].shape[step.dim] for each in names]
            if sum(sizes) != first.shape[step.dim]:
                raise UsageError(
                    f"init_from: {first.key!r} has shape {list(first.shape)}, which does not split "
                    f"into {sizes} for {names}"
                )
            lists = [[narrow(first, step.dim, sum(sizes[:i]), n)] for i, n in enumerate(sizes)]
        else:
            raise UsageError(
                f"init_from: tensor {name!r} needs Transformers' conversion {kind}, which cannot "
                "be streamed; save the model once with save_pretrained(folder, "
                "save_original_format=False), and start from that"
            )
    return {each: parts[0] for each, parts in zip(names, lists, strict=False)}
