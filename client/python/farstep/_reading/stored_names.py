"""A snapshot's tensors as a Hugging Face model's files have them, which is what engines load."""

import json
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

from torch import Tensor

from .._errors import UsageError
from .._export.hugging_face import Network, layer_of, prefix_within
from .._loading.peft import base_key
from .snapshot import Snapshot


class StoredLayers:
    """Yields one layer at a time, since Transformers splits and joins tensors within a layer.

    Making one checks the names, and reads nothing.
    """

    def __init__(self, snapshot: Snapshot, config: Any) -> None:
        shapes = snapshot.shapes
        for name in shapes:
            if " " in name:
                raise UsageError(
                    f"tensor {name!r} has no name of the model's; give the optimizer "
                    "model.named_parameters(), with names that are unique across pipeline stages"
                )
            if ".lora_" in name or base_key(name) != name:
                raise UsageError(
                    f"tensor {name!r} is a PEFT model's, for which an engine has no place; "
                    "update() a copy of that model, and give the engine its merged weights"
                )
        self._snapshot = snapshot
        network = self._network = _network_of(config.to_json_string(), tuple(shapes))
        self._prefix = prefix_within(shapes, network.tensors) if network else ""
        self._layers: dict[str, list[str]] = defaultdict(list)
        for name, shape in shapes.items():
            own = name.removeprefix(self._prefix)
            if network and (own not in network.tensors or network.tensors[own].shape != shape):
                raise UsageError(
                    f"the engine's model has no tensor {own!r} of shape {list(shape)}; start the "
                    "engine from the model that is trained, or choose a part of the job with "
                    "prefix="
                )
            self._layers[layer_of(own)].append(name)

    def __len__(self) -> int:
        return len(self._layers)

    def __iter__(self) -> Iterator[list[tuple[str, Tensor]]]:
        pairs = self._snapshot.read(name for names in self._layers.values() for name in names)
        for names in self._layers.values():
            layer = {name.removeprefix(self._prefix): t for name, t in islice(pairs, len(names))}
            yield list((self._network.stored(layer) if self._network else layer).items())


@lru_cache(maxsize=1)
def _network_of(config: str, names: tuple[str, ...]) -> Network | None:
    return Network.of(json.loads(config), names)
