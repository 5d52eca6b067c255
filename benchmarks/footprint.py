"""What loading, drawing and saving a model of 0.4B add to a rank's resident memory. Linux only."""

import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.distributed.elastic.utils.distributed import get_free_port
from torch.multiprocessing import start_processes

from benchmarks import materials
from launcher.cli.train import parse, read_job
from launcher.distributed.device import place_request
from launcher.distributed.utils import all_gather_numbers, destroy_distributed
from launcher.distributed.watchdog import Watchdog
from launcher.model.build import build_model
from launcher.parallel.accelerator import ShardingAccelerator
from launcher.train.saving import save_result
from launcher.train.setup import prepare_run
from launcher.train.trainer import Trainer

RANKS = 4
MODELS = {
    "llama": {"num_hidden_layers": 24},
    "mixtral": {"num_hidden_layers": 10, "num_local_experts": 4},
}


def _status(key: str) -> int:
    return 1024 * int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _peak_during(action: Callable[[], Any]) -> tuple[Any, int]:
    """Its result, and the largest rank's peak above what it held before."""
    Path("/proc/self/clear_refs").write_text("5")
    before, result = _status("VmRSS"), action()
    return result, int(max(all_gather_numbers(_status("VmHWM") - before)[0]))


def _measure(task: Any, model: Path, scratch: Path) -> str:
    words = [scratch / "text.txt", "--model", model, "--output_dir", scratch / task / model.name]
    words += ["--use_fsdp", "--device=cpu", "--max_length=32", "--cache_dir", scratch / "cache"]
    request, recipe = read_job(parse(list(map(str, words)), task), task)
    run = prepare_run(task, place_request(request), recipe)
    run.folder.log(0).parent.mkdir(parents=True, exist_ok=True)
    accelerator = ShardingAccelerator(run.placement)
    trainer, loading = _peak_during(
        lambda: Trainer(build_model(run.spec, run.weights), accelerator)
    )
    with Watchdog(run.folder.log(accelerator.process_index), 600) as watch:
        _, saving = _peak_during(lambda: save_result(run, trainer, watch))
    stats, config = run.stats, run.spec.stored.config
    bound = 4 * (2 * max(stats.blocks) + stats.vocabulary * config.hidden_size)
    figures = {
        "start": loading - 4 * stats.parameters // RANKS,
        "save": saving,
        "the bound": bound,
    }
    said = ", ".join(f"{name} {count / 2**20:.0f} MiB" for name, count in figures.items())
    return f"{model.name} of {stats.parameters / 1e9:.2f}B, {task}: {said}"


def _rank(rank: int, scratch: Path) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    _measure("train", scratch / "tiny", scratch)  # which pays for the imports
    for family in MODELS:
        for task in ("train", "pretrain"):
            said = _measure(task, scratch / family, scratch)
            print(said, flush=True) if rank == 0 else None
    destroy_distributed()


def main() -> None:
    os.environ.update(WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS), OMP_NUM_THREADS="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(get_free_port()))
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "1048576"  # or glibc's free lists hide what is in use
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        materials.python_topics(scratch / "text.txt")
        materials.random_llama("tiny", scratch / "tiny")
        for family, changes in MODELS.items():
            materials.random_llama("400m", scratch / family, family, **changes)
        start_processes(_rank, (scratch,), RANKS)


if __name__ == "__main__":
    main()
