"""What `check` says of plain accelerate holds for the installed one, and `migrate` keeps meaning."""

import json
from pathlib import Path

import pytest
from resolving import checked, fsdp_profile, mesh_section, said, settings_of
from stock import assert_claims_hold, stock_settings

from launcher.config.check import check_file
from launcher.config.document import read_document
from launcher.config.migrate import migrate
from launcher.config.profile import shipped_profiles
from launcher.diagnostics import LauncherError, Source

V2, BLOCKS = "fsdp_version: 2", "fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP"
CASES = {
    fsdp_profile("fsdp_reshard_after_forward: SHARD_GRAD_OP"): {
        "fsdp_sharding_strategy": "FULL_SHARD"
    },
    fsdp_profile(V2, "fsdp_sharding_strategy: SHARD_GRAD_OP"): {
        "fsdp_sharding_strategy": "FULL_SHARD"
    },
    fsdp_profile(V2, "fsdp_sharding_strategy: 4", "fsdp_shard_group_size: 2"): {
        "fsdp_sharding_strategy": "FULL_SHARD"
    },
    fsdp_profile("fsdp_sharding_strategy: 5", "fsdp_shard_group_size: 2"): {
        "fsdp_shard_group_size": 4
    },
    fsdp_profile("fsdp_sharding_strategy: 4", top="num_processes: 16\nnum_machines: 2"): {},
    fsdp_profile("fsdp_sharding_strategy: 3  # plain", BLOCKS): {},
    fsdp_profile("fsdp_backward_prefetch_policy: BACKWARD_POST"): {
        "fsdp_backward_prefetch": "NO_PREFETCH"
    },
    fsdp_profile("fsdp_limit_all_gathers: false"): {"fsdp_limit_all_gathers": True},
    fsdp_profile(V2, "fsdp_forward_prefetch: true"): {"fsdp_forward_prefetch": False},
    fsdp_profile("fsdp_cpu_offload: true"): {"fsdp_offload_params": False},
    fsdp_profile("fsdp: shard_grad_op auto_wrap"): {
        "fsdp_sharding_strategy": "FULL_SHARD",
        "fsdp_auto_wrap_policy": "NO_WRAP",
    },
    fsdp_profile("fsdp_transformer_layer_cls_to_wrap: A"): {"fsdp_auto_wrap_policy": "NO_WRAP"},
    fsdp_profile(BLOCKS, "fsdp_transformer_layer_cls_to_wrap: A, B"): {
        "fsdp_transformer_layer_cls_to_wrap": None
    },
    fsdp_profile(BLOCKS, "transformer_layer_cls_to_wrap:", "- A", "- B"): {
        "fsdp_transformer_layer_cls_to_wrap": None
    },
    fsdp_profile("fsdp_auto_wrap_policy: SIZE_BASED_WRAP", "fsdp_min_num_params: 1e8"): {
        "fsdp_min_num_params": None
    },
    fsdp_profile(V2, "fsdp_reshard_after_forward: SHARD_GRAD_OP"): {
        "fsdp_reshard_after_forward": None
    },
    fsdp_profile("fsdp_offload_params:"): {"fsdp_offload_params": None},
    fsdp_profile("fsdp_sync_module_states: false"): {"fsdp_sync_module_states": None},
    fsdp_profile("fsdp_mixed_precision: bf16"): {"mixed_precision": "no"},
    fsdp_profile(V2, top=f"num_processes: 4\n{mesh_section(4, 1)}"): {"parallelism_config": None},
    fsdp_profile(top=f"num_processes: 4\n{mesh_section(2, 2)}"): {"parallelism_config": None},
    fsdp_profile(top="num_processes: 4\nmixed_precision: no"): {"mixed_precision": None},
    fsdp_profile(top="fp16: true"): {"num_processes": None},
    fsdp_profile(top="num_processes: 4\nrdzv_backend: c10d"): {"rdzv_backend": "static"},
    fsdp_profile(top="num_processes: 4\nenable_cpu_affinity: true"): {"enable_cpu_affinity": False},
    fsdp_profile(top="num_processes: 4\ndynamo_backend: EAGER"): {
        "dynamo_use_regional_compilation": False
    },
    "distributed_type: FSDP # flow\nnum_processes: 2\nfsdp_config: {sharding_strategy: 2}\n": {},
}


def document_of(path, text=None):
    if text is not None:
        path.write_text(text)
    return read_document(path, Source.PROFILE)


def assert_migrates(path, folder):
    before = settings_of(profile=path)
    target = folder / f"migrated{path.suffix}"
    text, _ = migrate(document_of(path))
    document = document_of(target, text)
    after = settings_of(profile=target)
    # NO_SHARD becomes plain data parallel, under which the file's FSDP keys lie idle.
    written = after if after.use_fsdp else settings_of("--use_fsdp", target)

    assert not said(after, "error") and after.fsdp_version == 2
    kept = "sharding_strategy offload_params auto_wrap_policy transformer_layer_cls_to_wrap min_num_params"
    kept += " state_dict_type forward_prefetch activation_checkpointing cpu_ram_efficient_loading"
    for key in ["mesh", "mixed_precision", *(f"fsdp_{name}" for name in kept.split())]:
        assert getattr(
            written if key.startswith("fsdp_") and "strategy" not in key else after, key
        ) == getattr(before, key), key
    assert written.fsdp_backward_prefetch == before.fsdp_backward_prefetch.replace("POST", "PRE")
    assert migrate(document)[0] == text
    comments = [
        line[line.index("#") :].strip() for line in path.read_text().splitlines() if "#" in line
    ]
    assert all(comment in text for comment in comments)

    stock = stock_settings(target, after.num_processes)
    assert stock["fsdp_sharding_strategy"] == before.effective_strategy
    only_ours = ("prefetch", "rdzv_backend", "enable_cpu_affinity")
    assert all(
        any(word in key for word in only_ours) for key in assert_claims_hold(document, after)
    )


@pytest.mark.parametrize(("text", "expected"), CASES.items(), ids=range(len(CASES)))
def test_each_kind_of_difference(tmp_path, text, expected):
    document, (settings, diagnostics) = document_of(tmp_path / "profile.yaml", text), checked(text)
    assert assert_claims_hold(document, settings) == expected
    assert said(diagnostics, "warning").count("stock-differs") == len(expected)
    assert_migrates(tmp_path / "profile.yaml", tmp_path)


@pytest.mark.parametrize("name", shipped_profiles())
def test_shipped_profiles_mean_the_same_in_plain_accelerate(name, tmp_path):
    path, settings = shipped_profiles()[name], settings_of(profile=name)
    assert (
        stock_settings(path, settings.num_processes)["fsdp_sharding_strategy"]
        == settings.fsdp_sharding_strategy
    )
    assert bool(assert_claims_hold(document_of(path), settings)) == (name == "prefetch")
    assert_migrates(path, tmp_path)


def test_migration_says_what_does_not_carry_over(tmp_path):
    lines = [
        "fsdp_use_orig_params: false",
        "fsdp_backward_prefetch: BACKWARD_POST",
        "fsdp_forward_prefetch: true",
    ]
    _, diagnostics = migrate(document_of(tmp_path / "old.yaml", fsdp_profile(*lines)))
    assert all(line.partition(":")[0] in said(diagnostics, "warning") for line in lines)


def test_migration_keeps_comments_indentation_and_line_ends(tmp_path):
    lines = [
        "distributed_type: FSDP",
        "mixed_precision: no",
        "fsdp_config:",
        "    fsdp_use_orig_params: true  # beside a dropped key",
        "    # below it",
        "    fsdp_offload_params: yes",
        "# about the ranks",
        "num_processes: 2",
    ]
    (path := tmp_path / "old.yaml").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    migrated = migrate(document_of(path))[0].split("\r\n")
    assert migrated[1:6] == [
        "mixed_precision: 'no'",
        lines[2],
        "    # beside a dropped key",
        *lines[4:6],
    ]
    assert "    fsdp_version: 2" in migrated and migrated[-3:] == [*lines[-2:], ""]


def test_real_profiles(corpus, tmp_path, subtests):
    for name, label in json.loads((corpus / "expected.json").read_text()).items():
        with subtests.test(name):
            path = corpus / "accelerate" / name
            try:
                settings = settings_of(profile=path)
            except LauncherError as refusal:
                settings = refusal
            if refusals := said(settings, "error"):
                assert any(word in refusals for word in label["may_refuse"]), refusals
                continue
            shown = settings.to_json()
            assert {key: shown[key]["value"] for key in label["settings"]} == label["settings"]
            assert_claims_hold(document_of(path), settings)
            if settings.use_fsdp:
                assert_migrates(path, tmp_path)


def test_real_trainer_configs(corpus):
    for path in Path(corpus, "trainer").iterdir():
        settings, diagnostics = check_file(path)
        assert "Trainer" in said(diagnostics, "note")
        assert (
            settings
            or "XLA" in said(diagnostics, "error")
            or "sync_module" in said(diagnostics, "error")
        )


@pytest.mark.parametrize("sizes", [(2, 2), (1, 4)])
def test_migration_keeps_the_mesh_of_an_open_count(tmp_path, sizes):
    text = fsdp_profile(
        V2, "fsdp_reshard_after_forward: true", top=f"num_processes: auto\n{mesh_section(*sizes)}"
    )
    assert migrate(document_of(tmp_path / "open.yaml", text)) == (text, [])


@pytest.mark.parametrize("top", ["mixed_precision: !tag bf16", "FSDP_CONFIG:\n  fsdp_version: 1"])
def test_migration_refuses_rather_than_write_a_broken_file(tmp_path, top):
    with pytest.raises(LauncherError):
        migrate(
            document_of(tmp_path / "odd.yaml", fsdp_profile("fsdp_offload_params: true", top=top))
        )
