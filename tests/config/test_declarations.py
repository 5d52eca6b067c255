"""What follows from an option's declaration, also for one that says as little as it can."""

from dataclasses import dataclass

import pytest
from resolving import settings_of

from launcher.config.layers import Layer, Merge
from launcher.config.options import declared, option
from launcher.config.recipe import OPTIONS_BY_ANY_NAME, Recipe
from launcher.diagnostics import LauncherError, Source
from launcher.parallel import verify
from launcher.runs.saved import _layer
from launcher.server import admission


@dataclass(frozen=True, kw_only=True)
class Extended(Recipe):
    glossary: str | None = option(None, "A new option.")


NEW = declared(Extended)


def test_a_new_text_option_cannot_leave_the_servers_root(tmp_path, monkeypatch):
    monkeypatch.setitem(OPTIONS_BY_ANY_NAME, "glossary", NEW["glossary"])
    server = admission.Admission(tmp_path, None, max_processes=2, gpus=0)
    with pytest.raises(LauncherError, match="outside the root"):
        server.admit("train", {"glossary": "../words.txt"}, complete=False)
    assert server.admit("train", {"text_column": "../a"}, complete=False).recipe.text_column


def test_a_new_text_option_is_an_input_that_all_machines_share_and_a_resume_keeps(monkeypatch):
    said = [("glossary", "words.txt", ""), ("text_column", "a", ""), ("cache_dir", "cache", "")]
    recipe = Merge(NEW, [Layer.of(Source.RECIPE, NEW, said)]).freeze(Extended)
    assert recipe.inputs() == [("glossary", "words.txt")]
    assert _layer(recipe.to_json(), NEW).get("glossary") == "words.txt"
    differs = {"glossary": "other.txt", "cache_dir": "other"}
    monkeypatch.setattr(verify, "all_gather_object", lambda mine: [mine, mine | differs])
    with pytest.raises(LauncherError) as refusal:
        verify.check_ranks_agree(recipe)
    assert [found.message.split()[0] for found in refusal.value.diagnostics] == ["glossary"]


def test_fsdp_keys_that_are_set_aside_lose_their_values():
    settings = settings_of("--use_fsdp false", "low_memory")
    assert not (settings.fsdp_offload_params or settings.fsdp_activation_checkpointing)
    assert not (settings.fsdp_cpu_ram_efficient_loading or settings.is_fsdp1 or settings.is_fsdp2)
    assert settings.where("fsdp_offload_params") == "--use_fsdp"
    assert [entry.value for entry in settings.overrode("fsdp_offload_params")] == [True]
