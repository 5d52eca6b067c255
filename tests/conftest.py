import gc
import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from launcher.config.profile import steers_accelerate

gc.set_threshold(200_000)  # as `site/sitecustomize.py` does
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # a spinning thread would take a rank's core
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # hundreds of processes import our modules
sys.dont_write_bytecode = False
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--corpus", type=Path, help="a folder of real profiles with expected.json")
    parser.addoption("--full", action="store_true", help="add the cross-products and slow launches")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if "groups" in item.fixturenames:
            item.add_marker("ranks")
    if not config.getoption("--full"):
        left_out = [item for item in items if item.get_closest_marker("full")]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if not item.get_closest_marker("full")]


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory):
    import torch

    torch.set_num_threads(1)  # the models are tiny
    for name in filter(steers_accelerate, list(os.environ)):
        del os.environ[name]
    os.environ["HF_HOME"] = str(tmp_path_factory.mktemp("huggingface"))
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    # Ours comes last, since Python runs only the first `sitecustomize` that it finds.
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parent / "support/site")])
    )
    if hasattr(os, "SCHED_BATCH"):  # with more ranks than cores, gloo's threads starve the others
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.fixture(scope="session")
def corpus(request):
    folder = request.config.getoption("--corpus")
    if folder is None:
        pytest.skip("pass --corpus to test a folder of real profiles")
    return folder


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    import tiny

    return tiny.save(tmp_path_factory.mktemp("llama"), num_hidden_layers=2)


@pytest.fixture(scope="session")
def deep_model(tmp_path_factory):
    """Four blocks, for tests that count them."""
    import tiny

    return tiny.save(tmp_path_factory.mktemp("deep"))


@pytest.fixture(scope="session")
def dropout_model(tmp_path_factory):
    import tiny

    return tiny.save(tmp_path_factory.mktemp("dropout"), attention_dropout=0.3, num_hidden_layers=2)


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    import tiny

    return tiny.write_text(tmp_path_factory.mktemp("data") / "text.txt")


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    import tiny

    return tiny.write_pairs(tmp_path_factory.mktemp("data") / "pairs.jsonl")


@pytest.fixture(scope="session")
def unbroken(dropout_model, pairs, tmp_path_factory):
    """A command without its --output_dir, its losses on 2 ranks, and its folder."""
    from processes import launcher, metrics
    from training import assert_sharded

    words = ["train", pairs, "--model", dropout_model, "--use_fsdp", "--max_steps", 6]
    words += ["--device", "cpu"]
    launcher(*words, "--output_dir", out := tmp_path_factory.mktemp("unbroken")).ok()
    assert_sharded(out, 2)
    return words, metrics(out, "loss"), out


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def groups(request):
    """`groups(4)` is the session's group of 4 ranks, on gloo or on NCCL."""
    import torch
    from processes import Ranks

    started = {}

    def group(size):
        if request.param == "cuda" and torch.cuda.device_count() < size:
            pytest.skip(f"needs {size} GPUs")
        return started.setdefault(size, Ranks(size, request.param))

    yield group
    for ranks in started.values():
        ranks.close()


@pytest.fixture(scope="session")
def bucket():
    from benchmarks.s3_server import Bucket, be_impatient

    server = Bucket()
    be_impatient(server.variables)
    yield server
    server.close()


@pytest.fixture
def load(tmp_path):
    """Writes a file of data if given its content, and loads it."""
    from audits import loaded

    def write_and_load(name, content=None, max_length=200, **options):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return loaded(tmp_path / name, tmp_path / ".cache", max_length=max_length, **options)

    return write_and_load


@pytest.fixture
def profile(tmp_path):
    """Writes a profile: `profile("fsdp_version: 2", top="num_processes: 4")`."""

    def write(*fsdp_lines, top="num_processes: 4", kind="FSDP"):
        path = tmp_path / "profile.yaml"
        section = "".join(f"  {line}\n" for line in fsdp_lines)
        path.write_text(f"distributed_type: {kind}\n{top}\nfsdp_config:\n{section}")
        return path

    return write
