"""Gives a job's published weights to vLLM and SGLang, neither of which is imported here."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from ._errors import Error, LeaseLostError, UsageError
from ._reading.reader import Reader
from ._reading.snapshot import Snapshot
from ._reading.stored_names import StoredLayers
from ._settings import parse_servers

__all__ = ["VllmWorker", "update_sglang", "update_vllm"]

_TRIES = 8
_OVERTAKEN = (
    f"the job published a new version during each of {_TRIES} tries, so the engine may hold parts "
    "of several steps; update it again, and have the job publish less often"
)


def update_vllm(
    llm: Any,
    servers: str | Sequence[str] | None = None,
    *,
    job: str,
    average: bool = False,
    prefix: str = "",
    transport: str = "auto",
    timeout: float = 300,
) -> int:
    """Has all workers of an idle `vllm.LLM` read the same, newest version, and returns its step.
    The LLM needs `worker_extension_cls="farstep.engines.VllmWorker"`.

    Notes:

    The arguments are those of a Reader and its snapshot. The workers take their credentials from
    $FARSTEP_TOKEN_FILE and the like.
    """
    reading = {"job": job, "transport": transport, "timeout": timeout}
    arguments = {"servers": parse_servers(servers) or None, **reading}, average, prefix
    for _ in range(_TRIES):
        try:
            versions = {tuple(each) for each in llm.collective_rpc("farstep_lease", args=arguments)}
            if len(versions) == 1 and all(llm.collective_rpc("farstep_load")):
                break
        finally:
            llm.collective_rpc("farstep_release")
    else:
        raise LeaseLostError(_OVERTAKEN)
    if llm.reset_prefix_cache() is False:
        raise Error("vLLM has kept a cache of the old weights; update it while it has no requests")
    step: int = versions.pop()[0]
    return step


class VllmWorker:
    """What `update_vllm` calls in each worker. vLLM makes it a base class, and constructs none."""

    _farstep_reader: tuple[dict[str, Any], Reader] | None = None
    _farstep_version: tuple[Snapshot, StoredLayers] | None = None

    def farstep_lease(self, options: dict[str, Any], average: bool, prefix: str) -> tuple[int, str]:
        worker: Any = self
        if worker.model_config.quantization:
            raise UsageError(
                "a quantized model cannot take the trainers' weights; start vLLM without "
                "quantization"
            )
        if not self._farstep_reader or self._farstep_reader[0] != options:
            self._farstep_reader = options, Reader(**options)
        snapshot = self._farstep_reader[1].snapshot(average, prefix=prefix, device=worker.device)
        self._farstep_version = snapshot, StoredLayers(snapshot, worker.model_config.hf_config)
        return snapshot.step, str(snapshot.id)

    def farstep_load(self) -> bool:
        """Returns whether the lease has lasted. An exception would lose its class on the way."""
        worker: Any = self
        assert self._farstep_version
        with suppress(LeaseLostError):
            worker.get_model().load_weights(chain.from_iterable(self._farstep_version[1]))
            return True
        return False

    def farstep_release(self) -> None:
        version, self._farstep_version = self._farstep_version, None
        if version:
            version[0].close()


def update_sglang(engine: Any, reader: Reader, average: bool = False, *, prefix: str = "") -> int:
    """Sends the newest version to an idle `sglang.Engine`, layer by layer, and returns its step."""
    config = engine.tokenizer_manager.model_config.hf_config
    for _ in range(_TRIES):
        with suppress(LeaseLostError), reader.snapshot(average, prefix=prefix) as snapshot:
            _send_to_sglang(engine, StoredLayers(snapshot, config))
            return snapshot.step
    raise LeaseLostError(_OVERTAKEN)


def _send_to_sglang(engine: Any, layers: StoredLayers) -> None:
    # Newer versions take weights only between these two calls, and older ones have neither.
    if bracketed := hasattr(engine, "begin_weight_update"):
        _check(*engine.begin_weight_update())
    try:
        for number, layer in enumerate(layers, 1):
            _check(*engine.update_weights_from_tensor(layer, flush_cache=number == len(layers)))
    finally:
        ending = engine.end_weight_update() if bracketed else (True, "")
    _check(*ending)


def _check(success: bool, message: str) -> None:
    if not success:
        raise Error(f"SGLang refused the weights, and may hold parts of two steps: {message}")
