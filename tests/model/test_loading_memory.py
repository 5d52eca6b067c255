"""No process holds the whole model: not to load it, to draw it, or to save it."""

from unittest.mock import patch

import pytest
import tiny
import torch
from pytest import approx
from safetensors.torch import load_file, save_file
from selection import sampled
from torch.distributed._tools.mem_tracker import MemTracker
from training import attempt, load, prepared, train, trainer_of

from launcher.checkpoint.stateful import gathered
from launcher.distributed.watchdog import Watchdog
from launcher.model import load as loading
from launcher.model.build import build_model
from launcher.model.safetensors_io import TensorFiles, write_tensor_files
from launcher.parallel.accelerator import ShardingAccelerator
from launcher.train.saving import save_result
from launcher.train.trainer import Trainer


def _read_and_loaded(data, options):
    """The share of the files that this rank reads, and on rank 0 what all have loaded."""
    sizes, read = [], TensorFiles.read

    def counting(*arguments):
        sizes.append((rows := read(*arguments)).numel())
        return rows

    with patch.object(TensorFiles, "read", counting):
        run, trainer = trainer_of(data, options)
    state, names = (
        gathered(trainer.weights.state_dict(), lambda: None),
        trainer.build.saved_state.names,
    )
    return sum(sizes) / run.stats.parameters, {
        k: state[v].tolist() for k, v in names.items() if state
    }


@pytest.mark.parametrize(
    "family", sampled(["mixtral", "qwen3_moe", "gemma3", "qwen3_5"], "mixtral", "gemma3")
)
def test_a_rank_reads_its_share_of_fused_and_renamed_weights(groups, pairs, tmp_path, family):
    model = tiny.save(tmp_path, family, num_hidden_layers=2)
    options = {"model": model, "use_fsdp": True, "device": groups(4).device}
    found = groups(4).run(_read_and_loaded, pairs, options)
    assert [share for share, _ in found] == approx([0.25] * 4, abs=0.03)
    expected = load(model).state_dict()
    assert found[0][1] and all(
        value == expected[name].tolist() for name, value in found[0][1].items()
    )


@pytest.mark.parametrize("fault", ["an expert is missing", "the head is another"])
def test_files_that_do_not_make_up_the_model_are_refused(groups, pairs, tmp_path, fault):
    model = tiny.save(tmp_path / "m", "mixtral", num_hidden_layers=1, vocab_size=5000)
    weights = load_file(model / "model.safetensors")
    if "expert" in fault:
        weights = {key: each for key, each in weights.items() if "experts.1." not in key}
    else:
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
        weights["lm_head.weight"][-1] += 1
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    refusal = attempt(groups(2), pairs, tmp_path / "out", model=model, use_fsdp=True)
    assert [each.code for each in refusal.diagnostics] == ["bad-weights"]


def _peaks(text, options, task):
    """Of all tensors while it starts and while it saves, in blocks above this rank's share."""
    run = prepared(text, options, task)
    run.folder.log(0).parent.mkdir(parents=True, exist_ok=True)
    accelerator, starting, saving = ShardingAccelerator(run.placement), MemTracker(), MemTracker()
    with starting, patch.object(loading, "_SMALLEST_GROUP", 1):
        trainer = Trainer(build_model(run.spec, run.weights), accelerator)
    saving.track_external(*(each.detach() for each in trainer.model.parameters()))
    with saving, Watchdog(run.folder.log(accelerator.process_index), 60) as watch:
        save_result(run, trainer, watch)
    peaks = (
        each.get_tracker_snapshot("peak")[next(trainer.model.parameters()).device]["Total"]
        for each in (starting, saving)
    )
    return [(peak / 4 - run.stats.parameters / 4) / max(run.stats.blocks) for peak in peaks]


@pytest.mark.parametrize(
    ("family", "task"), sampled([("llama", "pretrain"), ("mixtral", "train")], ("mixtral", "train"))
)
def test_starting_and_saving_add_two_blocks_at_most(groups, text, tmp_path, family, task):
    model = tiny.save(tmp_path / "m", family, num_hidden_layers=8, intermediate_size=512)
    options = {"model": model, "use_fsdp": True, "output_dir": tmp_path / "out"}
    options["device"] = groups(4).device
    for peaks in groups(4).run(_peaks, text, options, task):
        assert 0 < max(peaks) < 2.2  # with the embedding


def _draw_in_small_groups(size):
    loading._SMALLEST_GROUP = size


@pytest.mark.parametrize("family", sampled(["gpt2", "mixtral"], "gpt2"))
def test_drawn_weights_depend_on_the_seed_alone(groups, text, tmp_path, family):
    model, found = tiny.save(tmp_path / "m", family), {}
    job = {"task": "pretrain", "model": model, "max_steps": 1, "learning_rate": 0, "max_length": 16}
    runs = {"one": (1, {}), "four": (4, {"use_fsdp": True}), "flat": (2, {"fsdp_version": 1})}
    for name, (size, options) in (runs | {"other": (1, {"seed": 1})}).items():
        groups(size).run(_draw_in_small_groups, 1)
        train(groups(size), text, tmp_path / name, **job, **options)
        groups(size).run(_draw_in_small_groups, loading._SMALLEST_GROUP)
        found[name] = load(tmp_path / name / "model").state_dict()
    torch.testing.assert_close(found["one"], found["four"], atol=0, rtol=0)
    torch.testing.assert_close(found["one"], found["flat"], atol=0, rtol=0)
    matrices = {name: each for name, each in found["one"].items() if each.ndim > 1}
    assert not any(each.equal(found["other"][name]) for name, each in matrices.items())
    assert (
        len({each.flatten()[0].item() for each in matrices.values()}) == len(matrices) - 1
    )  # tied
    for name, theirs in tiny.model(family).state_dict().items():
        assert found["one"][name].std().item() == approx(theirs.std().item(), rel=0.3), name


def test_files_written_a_tensor_at_a_time_are_safetensors_own(tmp_path):
    tensors = {
        "odd": torch.arange(3, dtype=torch.uint8),
        "turned": torch.randn(3, 5).bfloat16().T,
        "scalar": torch.tensor(2.5, dtype=torch.float64),
        "empty": torch.zeros(0, 4),
    }
    ours, theirs = tmp_path / "ours.safetensors", tmp_path / "theirs.safetensors"
    write_tensor_files({ours: tensors}, reversed(tensors.items()))
    save_file({key: each.contiguous() for key, each in tensors.items()}, theirs)
    torch.testing.assert_close(load_file(ours), load_file(theirs), atol=0, rtol=0)
    with pytest.raises(ValueError, match="never written"):
        write_tensor_files({ours: tensors}, [("odd", tensors["odd"])])
