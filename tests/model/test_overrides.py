"""`--config_overrides`, from the flag to the saved model."""

import json
from dataclasses import replace

import causal_sweep
import pytest
import tiny
from processes import metrics
from pytest import approx
from resolving import recipe_of
from training import attempt, cut_back, load, mean_loss, train
from transformers import AutoConfig

from launcher.diagnostics import LauncherError
from launcher.model.export import export
from launcher.model.overrides import with_overrides, write_overrides
from launcher.model.source import find_model
from launcher.model.spec import ModelSpec
from launcher.model.stored import StoredModel

LINEAR = {"rope_parameters": {"rope_type": "linear", "factor": 8.0}, "max_position_embeddings": 512}


@pytest.fixture(scope="module")
def old_model(tmp_path_factory):
    """Its config.json has RoPE's keys as transformers 4 wrote them."""
    folder = tiny.save(tmp_path_factory.mktemp("old"), num_hidden_layers=2, initializer_range=0.3)
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    config |= {"rope_theta": 100.0, "rope_scaling": {"type": "linear", "factor": 1.0}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def changed(config, overrides):
    return with_overrides(StoredModel("tiny", config, None), overrides).config


@pytest.mark.parametrize(
    "options", [{}, {"fsdp_cpu_ram_efficient_loading": False}, {"lora_rank": 2}], ids=str
)
def test_they_are_trained_with_saved_and_resumed(groups, old_model, pairs, tmp_path, options):
    options = options | {"use_fsdp": True, "max_steps": 4, "save_steps": 2, "eval_data": pairs}
    run, overrides = tmp_path / "run", json.dumps(LINEAR)
    losses = train(groups(2), pairs, run, model=old_model, config_overrides=overrides, **options)
    merge = "lora_rank" in options
    export(run, tmp_path / "out", merge=merge, dtype_name=None, trust_remote_code=False)
    rope = find_model(str(run)).config.rope_parameters
    assert (rope["factor"], rope["rope_theta"]) == (8.0, 100.0)
    saved = load(tmp_path / "out")
    assert saved.config.rope_parameters == rope and saved.config.max_position_embeddings == 512
    assert mean_loss(saved, old_model, pairs) == approx(metrics(run, "eval_loss")[-1], abs=1e-4)

    again = cut_back(run, tmp_path / "again", 2)
    assert train(groups(2), pairs, again, resume=True, shards=2) == groups(2).repeated(losses)
    other = cut_back(run, tmp_path / "other", 2)
    refusal = attempt(groups(2), pairs, other, resume=True, config_overrides="{}")
    assert "rope_parameters.factor: 8.0 -> 1.0" in str(refusal)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"attention_droput": 0.1}, "did you mean attention_dropout"),
        ({"rope_parameters": {"factr": 2}}, "did you mean factor"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "transformers refuses"),
        ({"rope_parameters": {"rope_type": "yran", "factor": 2.0}}, "yran"),
        ({"rope_parameters": "yarn"}, "takes an object"),
        ({"attention_dropout": "high"}, "transformers refuses"),
        ({"vocab_size": 300}, "--add_tokens"),
        ({"_attn_implementation": "x/y"}, "not a key"),
    ],
)
def test_a_change_that_would_not_take_is_refused(overrides, message):
    with pytest.raises(LauncherError, match=message):
        changed(tiny.config(), overrides)


@pytest.mark.parametrize(
    "overrides",
    [{"sliding_window": 8}, {"use_sliding_window": True, "sliding_window": 8}],
    ids=["alone", "layers-listed"],
)
def test_a_change_that_other_keys_undo_is_refused(overrides):
    with pytest.raises(LauncherError, match=r"sliding_window stays|layer_types"):
        changed(AutoConfig.for_model("qwen2", max_window_layers=1), overrides)


def test_a_key_of_the_text_model_goes_there():
    config = changed(tiny.config("gemma3"), {"attention_dropout": 0.25})
    assert (config.text_config.attention_dropout, config.vision_config.attention_dropout) == (
        0.25,
        0,
    )


def test_the_refusal_of_a_length_gives_overrides_that_work(groups, model, text, tmp_path):
    options = {"model": model, "use_fsdp": True, "max_steps": 1, "max_length": 512, "batch_size": 1}
    hint = attempt(groups(2), text, tmp_path, **options).diagnostics[0].hint
    overrides = hint.partition("--config_overrides ")[2].strip("'")
    assert len(train(groups(2), text, tmp_path, config_overrides=overrides, **options)) == 1


def test_a_value_that_only_the_file_still_has_takes_effect(tmp_path):
    folder = tiny.save(tmp_path, "qwen2", max_window_layers=0)
    saved = json.loads((folder / "config.json").read_text())
    del saved["layer_types"]
    saved |= {"sliding_window": 8, "use_sliding_window": False}
    (folder / "config.json").write_text(json.dumps(saved))
    stored = with_overrides(find_model(str(folder)), {"use_sliding_window": True})
    reloaded = type(stored.config).from_dict(write_overrides(saved, stored))
    assert stored.config.sliding_window == reloaded.sliding_window == 8
    assert stored.config.layer_types == reloaded.layer_types
    assert "sliding_attention" in reloaded.layer_types


def test_a_routers_loss_that_the_model_lacks_is_refused(groups, text, tmp_path):
    options = {"model": causal_sweep.save(tmp_path / "m", "deepseek_v3"), "use_fsdp": True}
    options |= {"max_length": 16, "config_overrides": '{"output_router_logits": true}'}
    has_the_key = hasattr(causal_sweep.config_of("deepseek_v3"), "output_router_logits")
    refusal = str(attempt(groups(2), text, tmp_path / "run", **options))
    assert ("no router's loss" if has_the_key else "output_router_logits is not a key") in refusal


def test_the_hint_for_longer_rows_builds_on_the_scaling_that_the_model_has():
    stored = StoredModel("tiny", AutoConfig.for_model("gpt_oss"), None)
    spec = replace(ModelSpec.plain(stored, None), recipe=recipe_of(max_length=2**18))
    with pytest.raises(LauncherError) as refusal:
        _ = spec.block_length
    example = json.loads(refusal.value.diagnostics[0].hint.split("'")[-2])
    rope = with_overrides(stored, example).config.rope_parameters
    assert (rope["factor"], rope["original_max_position_embeddings"]) == (64, 4096)


def test_a_value_that_would_do_nothing_is_refused(groups, text, tmp_path):
    with pytest.raises(LauncherError, match="no effect"):
        changed(tiny.config(), {"rope_parameters": {"factor": 4.0}})
    options = {"model": tiny.save(tmp_path / "m", "mixtral"), "use_fsdp": True, "max_length": 16}
    options["config_overrides"] = '{"router_aux_loss_coef": 0.5}'
    assert "no effect" in str(attempt(groups(2), text, tmp_path / "run", **options))
