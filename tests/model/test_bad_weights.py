"""Files that do not make up their model are refused: by train, generate and export alike."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from training import load, prepared, train
from transformers import AutoConfig
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from launcher.cli import main
from launcher.diagnostics import LauncherError
from launcher.model.generate import load_base
from launcher.model.safetensors_io import TensorFiles, TensorInfo
from launcher.model.source import find_model, weight_files
from launcher.model.state_dict_adapter import Layout, tied_names
from launcher.model.stored import StoredModel

FP8 = torch.float8_e4m3fn


def edit(folder, change, file="model.safetensors"):
    change(weights := load_file(folder / file))
    save_file(weights, folder / file, {"format": "pt"})


def without(part):
    def change(weights):
        keys = [key for key in weights if part in key]
        assert keys
        for key in keys:
            del weights[key]

    return change


def quantized(part, dtype, stored_as=None, scale="weight_scale"):
    def change(weights):
        key = next(key for key in weights if part in key and key.endswith(".weight"))
        step = weights[key].abs().max() / (127 if dtype is torch.int8 else 448)
        weights[key] = (weights[key] / step).to(dtype).to(stored_as or dtype)
        if scale:
            weights[key.removesuffix("weight") + scale] = step

    return change


def packed(weights):
    key = "model.layers.0.mlp.up_proj"
    weights[f"{key}.qweight"] = weights.pop(f"{key}.weight")[:, :4].to(torch.int32)


def with_scales_of_8_bits(weights):
    weights["model.layers.0.mlp.up_proj.weight_scale"] = torch.ones(2).to(torch.float8_e8m0fnu)


def with_a_layer_more(weights):
    for key in [key for key in weights if "layers.1." in key]:
        weights[key.replace("layers.1.", "layers.2.")] = weights[key].clone()


def source_of(tmp_path, family="llama", **changes):
    return tiny.save(tmp_path / "source", family, **{"num_hidden_layers": 2} | changes)


def adapter_on(source, folder, **options):
    config = LoraConfig(r=2, target_modules=["q_proj"], **options)
    get_peft_model(load(source), config).save_pretrained(folder)
    return folder


def layout_of(source):
    return Layout.of(stored := find_model(str(source)), weight_files(stored))


FAULTS = {
    "a-layer": ("llama", without("layers.1."), "lacks 9 tensors"),
    "an-untied-head": ("llama", without("lm_head"), "such as lm_head.weight"),
    "an-expert": ("mixtral", without("experts.3."), "do not make up"),
    "all-experts": ("mixtral", without("experts"), "lacks 4 tensors"),
    "a-routers-bias": ("glm4_moe", without("correction_bias"), "e_score_correction_bias"),
    "in-a-text-part": ("gemma3", without("layers.1.mlp.up_proj"), "up_proj.weight"),
    "float8": ("llama", quantized("up_proj", FP8), "is float8_e4m3fn"),
    "unscaled": ("llama", quantized("up_proj", torch.float8_e5m2, scale=None), "float8_e5m2"),
    "float8-experts": ("mixtral", quantized("experts.2.", FP8), "is float8_e4m3fn"),
    "float8-text-part": ("gemma3", quantized("up_proj", FP8), "is float8_e4m3fn"),
    "widened": ("llama", quantized("up_proj", FP8, torch.bfloat16), "holds codes"),
    "int8": ("llama", quantized("up_proj", torch.int8, scale="SCB"), "is int8"),
    "packed": ("llama", packed, "qweight is int32"),
    "microscaled": ("llama", with_scales_of_8_bits, "is quantized"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_train_generate_and_merge_refuse_it(pairs, tmp_path, capsys, fault):
    family, change, words = FAULTS[fault]
    source, out = source_of(tmp_path, family, tie_word_embeddings=False), tmp_path / "out"
    adapter = adapter_on(source, tmp_path / "adapter")
    edit(source, change)
    for efficient in (True, False):
        options = {"model": source, "device": "cpu", "fsdp_cpu_ram_efficient_loading": efficient}
        with pytest.raises(LauncherError, match=words):
            prepared(pairs, options | {"use_fsdp": True})
    commands = [["generate", each, "--prompt=a"] for each in (source, adapter)]
    for command in (*commands, ["export", adapter, out, "--merge"]):
        assert main(list(map(str, command))) == 2
        assert words in " ".join(capsys.readouterr().err.split())
    assert not out.exists()


def test_a_quantizer_declared_for_the_text_part_is_refused(tmp_path):
    config = json.loads((path := source_of(tmp_path, "gemma3") / "config.json").read_text())
    config["text_config"]["quantization_config"] = {"quant_method": "fp8"}
    path.write_text(json.dumps(config))
    with pytest.raises(LauncherError, match="is quantized"):
        find_model(str(path.parent))


def test_what_looks_alike_and_is_harmless_is_taken(tmp_path):
    def change(weights):
        weights["model.layers.0.mlp.up_proj.weight_scale"] = torch.ones(1)  # applied already
        weights["model.layers.0.self_attn.mask"] = torch.ones(4, 4, dtype=torch.uint8)
        weights["mtp.weight"] = torch.ones(4, 4).to(FP8)
        weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")  # they are tied

    edit(source := source_of(tmp_path), change)
    layout = layout_of(source)
    assert not layout.missing and layout.dtype_of("mtp.weight", torch.bfloat16) is FP8
    assert main(["generate", str(source), "--prompt=a", "--max_new_tokens=1"]) == 0


def test_a_tower_that_text_never_reaches_may_be_missing(tmp_path):
    whole = load(source := source_of(tmp_path, "gemma3"))
    edit(source, without("vision_tower"))
    assert [each.code for each in layout_of(source).remarks()] == ["weights-missing"]
    ids = torch.tensor([[5, 6, 7]])
    assert load_base(find_model(str(source)), torch.float32)(ids).logits.equal(whole(ids).logits)


def test_what_transformers_makes_up_is_refused_without_a_layout(tmp_path):
    edit(source := source_of(tmp_path), without("layers.1.mlp.up_proj"))
    with pytest.raises(LauncherError, match="would start at random"):
        load_base(find_model(str(source)), torch.float32)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (without("layers.1.self_attn.q_proj.lora_B"), "lora_B"),
        (without("model.norm"), "norm"),
        (quantized("lora_A", FP8), "is quantized"),
        (with_a_layer_more, "layers.2"),
    ],
)
def test_an_adapter_is_held_to_the_same(pairs, tmp_path, capsys, change, words):
    adapter = adapter_on(source_of(tmp_path), tmp_path / "adapter", modules_to_save=["model.norm"])
    edit(adapter, change, "adapter_model.safetensors")
    with pytest.raises(LauncherError, match=words):
        prepared(pairs, {"model": adapter, "device": "cpu"})
    for command in (
        ["generate", adapter, "--prompt=a"],
        ["export", adapter, tmp_path / "out", "--merge"],
    ):
        assert main(list(map(str, command))) == 2 and words in capsys.readouterr().err


def test_an_export_without_a_sound_source_is_whole_or_refused(groups, pairs, tmp_path, capsys):
    source, run, out = source_of(tmp_path, "gemma3"), tmp_path / "run", tmp_path / "out"
    train(groups(1), pairs, run, model=source, max_steps=1, save_at_end=True)
    edit(source, quantized("up_proj", FP8))
    assert main(["export", str(run), str(out)]) == 2 and "is quantized" in capsys.readouterr().err
    shutil.rmtree(source)
    assert main(["export", str(run), str(out)]) == 2 and not out.exists()
    assert "error[no-source]" in capsys.readouterr().err


def test_an_export_without_its_source_keeps_a_routers_bias_exact(groups, pairs, tmp_path):
    source = source_of(tmp_path, "glm4_moe", dtype=torch.bfloat16)
    key, bias = "model.layers.1.mlp.gate.e_score_correction_bias", 0.1 + torch.arange(4) / 1e4
    edit(source, lambda weights: weights.update({key: bias}))
    train(groups(1), pairs, tmp_path / "run", model=source, max_steps=1, save_at_end=True)
    shutil.rmtree(source)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    assert load_file(tmp_path / "out/model.safetensors")[key].equal(bias)


def _as_transformers_saves_it(family):
    """The model's outline, and the entries of its files. None if it has no small default form."""
    try:
        config = AutoConfig.for_model(family)
        text = config.get_text_config()
        text.num_hidden_layers = min(text.num_hidden_layers, 2)
        model = (stored := StoredModel(family, config, None)).outline()
    except Exception:
        return None
    state = {name: each.to("meta") for name, each in model.state_dict().items()}
    for alias in tied_names(model):
        del state[alias]
    saved = revert_weight_conversion(model, state).items()
    return stored, {key: TensorInfo(Path(), tuple(each.shape), each.dtype) for key, each in saved}


@pytest.mark.full
def test_transformers_registry_is_taken_whole_and_refused_short():
    """It has the entries alone, so the models may have their real widths."""
    with torch.device("meta"):
        found = list(
            filter(None, map(_as_transformers_saves_it, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
        )
        assert len(found) > 120
        for stored, entries in found:
            assert not Layout.of(stored, TensorFiles(entries)).missing, stored.name
            matrices = [key for key in entries if ".1." in key and len(entries[key].shape) > 1]
            if matrices:
                del entries[matrices[0]]
                with pytest.raises(LauncherError, match=r"lacks|do not make up"):
                    Layout.of(stored, TensorFiles(entries))
