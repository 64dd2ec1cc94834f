"""A Hugging Face model's names, in memory and on disk, as Transformers itself converts them."""

import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Collection, Container
from functools import lru_cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._compat.versions import check_versions
from .._errors import CheckpointError
from .._loading.sources import Source
from .._loading.transformers import as_in_memory
from .reading import lazy, on_meta, whole

Config = dict[str, Any]
_FLOATS = ("float32", "float16", "bfloat16")


def read_config(path: Path) -> Config | None:
    if not path.is_file():
        return None
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise CheckpointError(f"{path} is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise CheckpointError(f"{path} is not a JSON object")
    return config


def with_dtype(config: Config, dtype: torch.dtype) -> Config:
    """`from_pretrained` casts the weights to what the config, and each config within it, names."""
    name = str(dtype).removeprefix("torch.")

    def update(entries: Config) -> Config:
        inner = {key: update(v) for key, v in entries.items() if isinstance(v, dict)}
        named = (key for key in ("dtype", "torch_dtype") if entries.get(key) in _FLOATS)
        return entries | inner | dict.fromkeys(named, name)

    return update(config) | {"dtype": name}


def prefix_within(names: Collection[str], known: Container[str]) -> str:
    """What wrappers have put before all `names`: without it, the most of them are `known`."""
    first = next(iter(names), "")
    ends = (dot.end() for dot in re.finditer(r"\.", first))
    shared = [first[:end] for end in ends if all(name.startswith(first[:end]) for name in names)]
    return max(["", *shared], key=lambda p: sum(name.removeprefix(p) in known for name in names))


def layer_of(name: str) -> str:
    """Transformers joins only tensors for which this is the same."""
    numbered = re.match(r".*?\.\d+\.", name)
    return numbered[0] if numbered else name.rsplit(".", 2)[0]


class Network:
    """The model that a config describes, on the meta device."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.tensors: dict[str, Tensor] = model.state_dict(keep_vars=True)
        first: dict[int, str] = {}
        named = ((name, first.setdefault(id(t), name)) for name, t in self.tensors.items())
        self.ties = {name: other for name, other in named if name != other}

    @classmethod
    def of(cls, config: Config, trained: Collection[str]) -> "Network | None":
        """None if its code is not Transformers' own, which is the only code that is run."""
        if not find_spec("transformers"):
            return None
        check_versions("transformers")
        import transformers

        name = str((config.get("architectures") or [""])[0]).removeprefix("FSDP")
        kind: Any = getattr(transformers, name, None)
        if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
            return None
        try:
            network = cls(_build(kind, config))
        except Exception as error:  # A model's constructor may raise anything.
            raise CheckpointError(
                f"Transformers {transformers.__version__} cannot build a {name} from its config "
                f"({error!r}); export where the model was trained, or pass --trained-only"
            ) from None
        # Code from the Hub may have a class of the same name.
        prefix = prefix_within(trained, network.tensors)
        is_same = all(each.removeprefix(prefix) in network.tensors for each in trained)
        return network if is_same or "auto_map" not in config else None

    def in_memory(self, on_disk: dict[str, Source]) -> dict[str, Source]:
        return as_in_memory(self._model, on_disk, self.tensors, whole=True)

    def stored(self, layer: dict[str, Tensor]) -> dict[str, Tensor]:
        """As `save_pretrained` names, splits and joins the tensors of a layer."""
        from transformers.core_model_loading import revert_weight_conversion

        return dict(revert_weight_conversion(self._model, dict(layer)))

    def on_disk(self, in_memory: dict[str, Source]) -> dict[str, Source]:
        """The same for all tensors, which are read one layer at a time."""
        layers: dict[str, dict[str, Source]] = defaultdict(dict)
        for name, source in in_memory.items():
            layers[layer_of(name)][name] = source

        @lru_cache(maxsize=1)
        def converted(layer: str) -> dict[str, Tensor]:
            return self.stored({name: whole(source) for name, source in layers[layer].items()})

        def load(layer: str, key: str) -> Tensor:
            return converted(layer)[key]

        result = {}
        for layer, sources in layers.items():
            shapes = {name: on_meta(source) for name, source in sources.items()}
            unchanged = {id(shapes[name]): source for name, source in sources.items()}
            for key, tensor in self.stored(shapes).items():
                changed = lazy(key, tensor.dtype, tensor.shape, partial(load, layer, key))
                result[key] = unchanged.get(id(tensor), changed)
        return result


def _build(kind: Any, config: Config) -> Any:
    # Only the reader of files decodes Transformers' spelling of infinity.
    with tempfile.NamedTemporaryFile("w") as file, torch.device("meta"):
        json.dump(json.loads(json.dumps(config), object_hook=_without_implementations), file)
        file.flush()
        return kind(kind.config_class.from_json_file(file.name))


def _without_implementations(entries: Config) -> Config:
    """Those of attention or experts may name kernels, which Transformers would fetch and run."""
    return {k: v for k, v in entries.items() if not re.search("(attn|experts)_implementation", k)}
