"""Finds a checkpoint's folder and its files, and refuses what their names already rule out."""

import re
from pathlib import Path

from .._errors import CheckpointError

MAKE_UNIVERSAL = (
    "merge it with `python -m deepspeed.checkpoint.ds_to_universal --input_folder TAG_FOLDER "
    "--output_folder UNIVERSAL`, and import that"
)
START_FROM_WEIGHTS = "only its weights can be kept: load them into the model, and start Adam afresh"

_RANK_FILE = re.compile(r"(?:bf16_|fp16_)?zero_pp_rank_(\d+)_mp_rank_0+_optim_states\.pt")
_MODEL_PARALLEL = re.compile(r"mp_rank_0*[1-9]\d*_")
_EXPERTS = re.compile(r"(layer_\d+_)?expert_\d+_|expp_rank_\d+_")


def is_universal(folder: Path) -> bool:
    return (folder / "zero").is_dir()


def _is_tag(folder: Path) -> bool:
    return is_universal(folder) or any(folder.glob("*_states.pt"))


def find_tag(source: Path) -> Path:
    """The folder of one save: `source`, the one that it names as the latest, or its only one."""
    if not source.is_dir():
        raise CheckpointError(
            f"'{source}' is not a folder; give the one that DeepSpeed saved to, or a tag in it"
        )
    if _is_tag(source):
        return source
    inside = sorted(path for path in source.iterdir() if path.is_dir())
    pointers = [path for name in ("latest", "latest_universal") if (path := source / name).exists()]
    named = [path.read_text("utf-8-sig", "replace").strip() for path in pointers]
    for tag in named:
        if (source / tag) in inside and _is_tag(source / tag):
            return source / tag
    tags = [path for path in inside if _is_tag(path)]
    if len(tags) == 1 and not named:
        return tags[0]
    others = [path.name for path in inside if path in tags or (path / "latest").exists()]
    if named:
        problem = f"'{pointers[0]}' names {named[0][:80]!r}, which is no checkpoint in that folder"
    else:
        problem = f"'{source}' has no file 'latest', and is not a DeepSpeed checkpoint itself"
    if others:
        raise CheckpointError(f"{problem}; give one of its folders: {', '.join(others)}")
    raise CheckpointError(f"{problem}; give the folder that holds the *_optim_states.pt files")


def model_files(folder: Path) -> list[Path]:
    """One for each part of the model. ZeRO-3's other ranks repeat the first one's names."""
    found = sorted(folder.glob("mp_rank_*_model_states.pt")) or sorted(
        folder.glob("zero_pp_rank_0_mp_rank_*_model_states.pt")
    )
    if not found:
        raise CheckpointError(
            f"'{folder}' lacks mp_rank_00_model_states.pt (with ZeRO-3, "
            "zero_pp_rank_0_mp_rank_00_model_states.pt), which names the tensors; copy it from "
            "rank 0's node"
        )
    return found


def rank_files(folder: Path) -> dict[int, Path]:
    """The optimizer's files by data-parallel rank. There is at least one."""
    files: dict[int, Path] = {}
    for path in sorted(folder.glob("*_states.pt")):
        if _EXPERTS.match(path.name):
            raise CheckpointError(f"'{path}' holds a share of MoE experts; {MAKE_UNIVERSAL}")
        if _MODEL_PARALLEL.search(path.name):
            raise CheckpointError(
                f"'{path}' is a tensor- or pipeline-parallel shard; {MAKE_UNIVERSAL}"
            )
        if match := _RANK_FILE.fullmatch(path.name):
            other = files.setdefault(int(match[1]), path)
            if other != path:
                raise CheckpointError(
                    f"'{path}' and '{other.name}' are of two saves; move the older one's files away"
                )
    if (folder / "offloaded_tensors").exists():
        raise CheckpointError(
            f"'{folder}' keeps its optimizer state as NVMe swap files, in offloaded_tensors; "
            f"{START_FROM_WEIGHTS}"
        )
    if not files:
        raise CheckpointError(
            f"'{folder}' has no zero_pp_rank_*_optim_states.pt; copy them from all nodes. If it "
            f"was saved without ZeRO or without its optimizer, {START_FROM_WEIGHTS}"
        )
    return files


def check_ranks(files: dict[int, Path], count: int) -> None:
    """`count` is how many ranks the files say that there were."""
    sample = files[min(files)]
    if max(files) >= count:
        raise CheckpointError(
            f"'{files[max(files)]}' is beyond the {count} ranks that shared the state, so it is "
            "a replica's, or left from an earlier save; move such files away"
        )
    if len(files) < count:
        first = next(rank for rank in range(count) if rank not in files)
        name = sample.name.replace(f"pp_rank_{min(files)}_", f"pp_rank_{first}_")
        raise CheckpointError(
            f"'{sample.with_name(name)}' is missing: the files of {len(files)} of {count} ranks "
            "are here; copy those of all nodes into this folder"
        )
