"""The C++ client. include/farstep/job.h has the contracts."""

import enum
from collections.abc import Callable, Generator, Sequence
from typing import TypeAlias

CHUNK: int
INT8_BLOCK: int
UNSAVED_PREFIX: str  # Checkpoints leave out the tensors whose names begin with it.
CUDA: bool  # Whether the CUDA path was built.

# Offset, run, stride and count.
_Region: TypeAlias = tuple[int, int, int, int]
# For each buffer: its tensor's id, its address, its region, and its GPU's index and stream.
_Buffers: TypeAlias = tuple[
    list[int], list[int], list[_Region | None], list[tuple[int, int] | None]
]

# The fields of TensorSpec and of GroupOptions. A short tuple leaves the rest at their defaults.
_Spec: TypeAlias = (
    tuple[str, Sequence[int], Dtype] | tuple[str, Sequence[int], Dtype, Rule, Moments, bool]
)
_Group: TypeAlias = (
    tuple[float, float, float, float, float, bool, bool]
    | tuple[float, float, float, float, float, bool, bool, float, float, bool, float, float]
)

def check_interrupt() -> None: ...
def available_memory() -> int: ...

class Context:
    def __init__(self, generator: Generator[None], /) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...

class Dtype(enum.Enum):
    BF16 = 1
    FP16 = 2
    FP32 = 3

class Rule(enum.Enum):
    ADAM = 0
    RAW_BYTES = 1
    AMSGRAD = 2
    SGD = 3
    MOMENTUM_SGD = 4
    LION = 5
    ADAGRAD = 6

class Moments(enum.Enum):
    FP32 = 0
    BF16 = 1
    INT8 = 2

class State(enum.Enum):
    MASTER = 0
    EXP_AVG = 1
    EXP_AVG_SQ = 2
    MAX_EXP_AVG_SQ = 3
    MOMENTUM_BUFFER = 4
    SUM = 5
    AVERAGE = 6

# What a server holds for each 16-bit parameter. The flag says whether it has an average.
def server_bytes(rule: Rule, moments: Moments, average: bool, /) -> float: ...

# In the order in which they are stored.
def state_arrays(rule: Rule, average: bool, /) -> list[State]: ...

# Those arrays of one range of a checkpoint, one after the other in fp32.
def decode_state(
    stored: bytes, size: int, rule: Rule, moments: Moments, average: bool, /
) -> bytes: ...

class Resume(enum.Enum):
    NO = 0
    YES = 1
    IF_PRESENT = 2

class Transport(enum.Enum):
    AUTO = 0
    GRPC = 1
    SHM = 2
    UCX = 3

class Deltas(enum.Enum):
    AUTO = 0
    OFF = 1
    ON = 2

class Gradients(enum.Enum):
    EXACT = 0
    INT8 = 1
    INT4 = 2

class LossScale:
    initial: float
    dynamic: bool
    window: int
    hysteresis: int
    minimum: float
    factor: float

class Credentials:
    token_file: str
    tls_ca: str
    tls_cert: str
    tls_key: str

class Checkpoints:
    def __init__(self, folder: bytes, every: int, keep: int, /) -> None: ...
    @property
    def folder(self) -> bytes: ...

class JobOptions:
    servers: list[str]
    name: str
    resume: Resume
    checkpoints: Checkpoints
    credentials: Credentials
    loss_scale: LossScale
    max_skips: int
    timeout: float
    rank: int
    ranks: int
    server_host: str
    pin_memory: bool
    early_weights: bool
    publish_every: int
    replicas: int
    spares: list[str]
    failover: float
    transport: Transport
    deltas: Deltas
    gradients: Gradients

class Progress:
    step: int
    tensor_steps: list[int]
    loss_scale: float
    clean_steps: int
    overflows: int
    skips_in_a_row: int
    loading: bool
    last_grad_norm: float
    last_loss_scale: float

# `read(tensor, begin, size)` gives a chunk's masters, first and second moments, in fp32. If it
# raises, the files that were written are removed.
def write_checkpoint(
    folder: bytes,
    tensors: list[tuple[str, Sequence[int], Dtype]],
    progress: Progress,
    state: bytes,
    read: Callable[[int, int, int], bytes],
    /,
) -> None: ...

class StepResult:
    skipped: bool
    culprit: int
    grad_norm: float
    loss_scale: float
    updated: list[int]

class Traffic:
    pushed: int
    pulled: int

class Transfer:
    def wait(self) -> None: ...
    def done(self) -> bool: ...
    def observe(self) -> None: ...

class Embedded:
    def __init__(self, listen: bool, spill_dir: bytes, memory: int, /) -> None: ...
    def in_use(self) -> bool: ...

class Job:
    def __init__(
        self, options: JobOptions, embedded: Embedded | None, broadcast: Callable[[bytes], bytes]
    ) -> None: ...
    def add(self, tensors: Sequence[_Spec], rule: Rule = ...) -> list[int]: ...
    # client/coordinated_job.h has this one's contract.
    def exchange(
        self, purpose: str, among: list[int], note: bytes, decide: Callable[[list[bytes]], bytes], /
    ) -> bytes: ...
    def reserve_gpu(self, index: int, /) -> None: ...
    def adopt_edits(self, buffers: _Buffers, /) -> Transfer: ...
    def push(self, summed: bool, buffers: _Buffers, /) -> Transfer: ...
    def pull(self, guard: bool, buffers: _Buffers, /) -> Transfer: ...
    def pull_average(self, guard: bool, buffers: _Buffers, /) -> Transfer: ...
    def offer_weights(self, buffers: _Buffers, /) -> None: ...
    def read(self, state: State, buffers: _Buffers, /) -> Transfer: ...
    def write(self, state: State, buffers: _Buffers, /) -> Transfer: ...
    def set_contributor(self, tensors: list[int], contributor: int, /) -> None: ...
    def drop_gradients(self, tensors: list[int], /) -> None: ...
    def expect_commit(
        self,
        updates: list[tuple[int, int, float]],
        groups: Sequence[_Group],
        max_grad_norm: float,
        /,
    ) -> None: ...
    def commit(
        self,
        updates: list[tuple[int, int, float]],
        groups: Sequence[_Group],
        max_grad_norm: float,
        state: bytes,
        /,
    ) -> StepResult: ...
    def restore(self, progress: Progress, state: bytes, /) -> None: ...
    def abort(self, reason: str, /) -> None: ...
    def settle(self) -> None: ...
    def close(self, remove: bool, /) -> None: ...
    def progress(self) -> Progress: ...
    def traffic(self) -> Traffic: ...
    def names(self) -> list[str]: ...
    def resumed_states(self) -> list[bytes]: ...
    def version(self) -> int: ...
    def settled(self) -> bool: ...
    def save(self, folder: bytes, state: bytes, /) -> Transfer: ...
    def inspect(self, folder: bytes, /) -> tuple[list[str], list[bytes], bytes]: ...
    def load(self, folder: bytes, optional: list[str], /) -> tuple[list[bytes], bytes]: ...
    def move(self, servers: list[str], /) -> int: ...
    def publish(self) -> None: ...
    def servers(self) -> list[str]: ...
    def restored_from(self) -> bytes: ...

class ReaderOptions:
    servers: list[str]
    job: str
    label: str
    credentials: Credentials
    transport: Transport
    timeout: float
    pin_memory: bool

# include/farstep/reader.h has the contracts. One thread at a time may call it.
class Reader:
    def __init__(self, options: ReaderOptions, /) -> None: ...
    def wait(self, after: int, seconds: float, /) -> int: ...
    # The snapshot's number, step and id, and each tensor's name, shape, dtype and whether it has an
    # average.
    def lease(self) -> tuple[int, int, int, list[tuple[str, list[int], Dtype, bool]]]: ...
    # With `deltas` it is Snapshot::Update.
    def read(self, snapshot: int, average: bool, deltas: bool, buffers: _Buffers, /) -> None: ...
    def release(self, snapshot: int, /) -> None: ...
    def reserve_gpu(self, index: int, /) -> None: ...
    def pulled(self) -> int: ...
    def close(self) -> None: ...
