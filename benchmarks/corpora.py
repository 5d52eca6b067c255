"""Large corpora: the start, a resume, and the speed and memory of a rank's data loader."""

import argparse
import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet
import torch
from transformers import AutoTokenizer

from benchmarks import materials
from launcher.config.layers import Layer
from launcher.config.recipe import RECIPE_BY_ANY_NAME
from launcher.config.recipe_rules import resolve_recipe
from launcher.data.dataset import RunData, load_data
from launcher.data.loader import CollateConfig, DataLoader
from launcher.data.sources import select_sources
from launcher.data.tokenize import TokenizeConfig
from launcher.diagnostics import Source
from launcher.runs.folder import RunFolder
from launcher.terminal import print_table

_LENGTH, _ROWS_A_STEP = 1024, 64
Figure = tuple[str, str]


def text_shards(folder: Path, size: int, shards: int) -> Path:
    """Writes so many bytes of text, as `.jsonl.zst` and Parquet in turn. The shards repeat."""
    folder.mkdir()
    words, rng = np.array(" ".join(topics.values()).split()), np.random.default_rng(0)
    documents, left = [], size // shards
    while left > 0:
        documents.append(" ".join(rng.choice(words, rng.integers(100, 1500)).tolist()))
        left -= len(documents[-1])
    with pa.output_stream(folder / "000.jsonl.zst") as file:
        file.write("".join(json.dumps({"text": each}) + "\n" for each in documents).encode())
    pyarrow.parquet.write_table(pa.table({"text": documents}), folder / "001.parquet", 1000)
    firsts = sorted(folder.iterdir())
    for number in range(2, shards):
        (folder / f"{number:03}{firsts[number % 2].name[3:]}").hardlink_to(firsts[number % 2])
    return folder


def first_step(words: list[Any], out: Path) -> tuple[float, float]:
    """Returns the seconds from the command to its first step, and a rank's peak MiB."""
    folder, before = RunFolder(out), RunFolder(out).latest_metrics()
    command = [sys.executable, "-m", "launcher", "train", *map(str, words), f"--output_dir={out}"]
    began, process = time.perf_counter(), subprocess.Popen(command, stderr=subprocess.DEVNULL)
    while process.poll() is None and folder.latest_metrics() in (before, {}):
        time.sleep(0.02)
    seconds = time.perf_counter() - began
    if process.wait():
        sys.exit(f"{' '.join(command)} failed")
    return seconds, folder.latest_metrics()["peak_memory_bytes"] / 2**20


def move_on(run: Path, data: RunData, step: int) -> None:
    """Makes the run's one checkpoint that of a later step, as if it had trained that far."""
    checkpoint = (storage := RunFolder(run).storage).list()[0]
    manifest = checkpoint.manifest()
    state = data.order({}).skipped({}, step) or {}
    tokens = step * data.global_batch * _LENGTH
    manifest["position"] |= {"step": step, "tokens": tokens, "turns": state["turns"]}
    manifest["sources"] = data.sources_at(state)
    later = storage.at(step)
    checkpoint.path.rename(later.staging)
    later.commit(**{key: manifest[key] for key in manifest.keys() - {"sha256", "format_version"}})


def data_of(path: Path, model: Path, batch: int, **options: Any) -> RunData:
    given = ((key, value, key) for key, value in {"data": str(path), **options}.items())
    recipe = resolve_recipe("train", [Layer.of(Source.COMMAND_LINE, RECIPE_BY_ANY_NAME, given)])
    config = TokenizeConfig(
        recipe, tokenizer := AutoTokenizer.from_pretrained(model), _LENGTH, len(tokenizer)
    )
    return load_data(select_sources(recipe, []), recipe, config, path.parent / "cache", batch, 42)


def _delivered(path: Path, model: Path, steps: int, options: dict[str, Any]) -> list[Any]:
    """Returns tokens/s, and the MiB of memory and of disk after a tenth of the steps and all."""
    data = data_of(path, model, _ROWS_A_STEP, **options)
    loader = DataLoader(data, CollateConfig(True, _LENGTH), 8, 0, 1, torch.device("cpu"))
    process, began, peak, peaks = psutil.Process(), time.perf_counter(), 0, []
    disk = psutil.disk_usage(str(path)).used
    for _ in loader.steps_until(steps):
        if loader.step % max(steps // 100, 1) == 0:
            processes = [process, *process.children(recursive=True)]
            peak = max(peak, sum(each.memory_full_info().pss for each in processes))
        if loader.step in (steps // 10, steps):
            peaks += [peak / 2**20, (psutil.disk_usage(str(path)).used - disk) / 2**20]
    return [loader.state_dict()["tokens"] / (time.perf_counter() - began), *peaks]


def loader_figures(name: str, *arguments: Any) -> Iterator[Figure]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        speed, early, early_disk, late, late_disk = fresh.submit(_delivered, *arguments).result()
    yield f"{name}: one rank's loader", f"{speed:,.0f} tokens/s"
    yield f"{name}: memory after a tenth of the steps, and all", f"{early:,.0f} and {late:,.0f} MiB"
    yield f"{name}: growth of the disk's use", f"{early_disk:,.0f} and {late_disk:,.0f} MiB"


def figures(scratch: Path, tokenizer: str) -> Iterator[Figure]:
    model = materials.random_llama("tiny", scratch / "model", vocab_size=49152)
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(model)
    job = ["--model", model, "--profile=full_shard", "--device=cpu", "--mixed_precision=no"]
    job += [f"--max_length={_LENGTH}", "--batch_size=1", "--lr_scheduler_type=constant"]
    corpora = {
        "a million tokens": materials.sparse_token_files(scratch / "small", 10**6, 1),
        "a trillion tokens": materials.sparse_token_files(scratch / "large", 10**12, 2000),
        "streaming 20 MB": text_shards(scratch / "20MB", 20 * 10**6, 2),
        "streaming 2 GB": text_shards(scratch / "2GB", 2 * 10**9, 40),
    }
    for name, path in corpora.items():
        words = [path, *job, "--max_steps=10", f"--streaming={'streaming' in name}"]
        seconds, memory = first_step(words, scratch / name)
        yield f"{name}: to the first step", f"{seconds:.1f} s, with {memory:,.0f} MiB a rank"
    run = scratch / "a trillion tokens"
    yield (
        "A resume at step 10",
        f"{first_step(['--resume', '--max_steps=11', '--save_total_limit=1'], run)[0]:.1f} s",
    )
    move_on(run, data_of(scratch / "large", model, 2), 10**6)
    yield (
        "A resume at step 1,000,000",
        f"{first_step(['--resume', '--max_steps=1000001'], run)[0]:.1f} s",
    )
    yield from loader_figures("Token files", scratch / "large", model, 5000, {})
    yield from loader_figures("Streaming", scratch / "2GB", model, 700, {"streaming": True})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    with tempfile.TemporaryDirectory() as scratch:
        rows = []
        for row in figures(Path(scratch), parser.parse_args().tokenizer):
            rows.append(row)
            print(*row, sep=": ", file=sys.stderr)
    print_table(("work", "result"), rows)


if __name__ == "__main__":
    main()
