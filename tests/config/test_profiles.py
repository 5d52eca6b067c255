"""Profiles as people write them: read rightly, or refused by name."""

import json
import time

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from resolving import checked, fsdp_profile, mesh_section, said

from launcher.config.check import check_file
from launcher.config.profile import shipped_profiles
from launcher.config.settings import KEYS


@pytest.mark.parametrize(
    ("line", "key", "value"),
    [
        ("fsdp_sharding_strategy: 2", "fsdp_sharding_strategy", "SHARD_GRAD_OP"),
        ("sharding_strategy: _hybrid_shard_zero2", "fsdp_sharding_strategy", "HYBRID_SHARD_ZERO2"),
        ("fsdp_reshard_after_forward: NO_SHARD", "fsdp_sharding_strategy", "NO_SHARD"),
        ("fsdp_reshard_after_forward: no", "fsdp_sharding_strategy", "SHARD_GRAD_OP"),
        ("fsdp: shard_grad_op offload", "fsdp_offload_params", True),
        ("fsdp_state_dict_type: 3", "fsdp_state_dict_type", "SHARDED_STATE_DICT"),
        ("fsdp_backward_prefetch_policy: backward_post", "fsdp_backward_prefetch", "BACKWARD_POST"),
        ('fsdp_offload_params: "True"', "fsdp_offload_params", True),
        ('fsdp_version: "2"', "fsdp_version", 2),
        ("fsdp_version: null", "fsdp_version", 1),
        ("fsdp_min_num_params: 1e8", "fsdp_auto_wrap_policy", "SIZE_BASED_WRAP"),
        ("fsdp_min_num_params: 1_000", "fsdp_min_num_params", 1000),
        (
            "fsdp_transformer_layer_cls_to_wrap: A, B",
            "fsdp_transformer_layer_cls_to_wrap",
            ("A", "B"),
        ),
        ("transformer_layer_cls_to_wrap: [A, B]", "fsdp_transformer_layer_cls_to_wrap", ("A", "B")),
    ],
)
def test_fsdp_spellings(line, key, value):
    assert getattr(checked(fsdp_profile(line))[0], key) == value


@pytest.mark.parametrize(
    ("top", "key", "value"),
    [
        ("mixed_precision: no", "mixed_precision", "no"),
        ("fp16: true", "mixed_precision", "fp16"),
        ("dynamo_backend: INDUCTOR", "dynamo_backend", "inductor"),
        ("dynamo_backend: NO", "dynamo_backend", "no"),
        ("gpu_ids: 0,2", "gpu_ids", (0, 2)),
        ("use_cpu: true", "device", "cpu"),
        ("num_processes: gpu\nparallelism_config:\ndeepspeed_config: {}", "use_fsdp", True),
        ("tpu_env: []\ndowncast_bf16: 'no'\ntpu_use_sudo: false", "use_fsdp", True),
        ("base: &base\n  fsdp_version: 2", "fsdp_version", 2),
    ],
)
def test_top_level_spellings(top, key, value):
    resolved, diagnostics = checked(fsdp_profile("<<: *base" if "&" in top else "", top=top))
    assert getattr(resolved, key) == value and "no-effect" not in said(diagnostics, "warning")


@pytest.mark.parametrize("kind", ["MULTI_GPU", "multi_cpu", "NO", "'NO'"])
def test_other_types_run_unsharded(kind):
    resolved, diagnostics = checked(
        f"distributed_type: {kind}\nfsdp_config:\n  fsdp_sharding_strategy: 1"
    )
    assert resolved.fsdp_sharding_strategy == "NO_SHARD"
    assert "fsdp_config has no effect" in said(diagnostics, "warning")


@pytest.mark.parametrize(
    ("text", "words", "lines"),
    [
        (fsdp_profile("fsdp_offload_param: true"), "did you mean fsdp_offload_params", [4]),
        (fsdp_profile("fsdp_sharding_strategy: FULLSHARD"), "did you mean FULL_SHARD", [4]),
        (fsdp_profile("fsdp_version: 1", "fsdp_version: 2"), "duplicate key", [5, 4]),
        (fsdp_profile("fsdp_offload_params: true", "offload_params: false"), "disagree", [5, 4]),
        (
            fsdp_profile("fsdp_sharding_strategy: 2", "fsdp_reshard_after_forward: true"),
            "disagree",
            [5, 4],
        ),
        (fsdp_profile("fsdp_transformer_layer_cls_to_wrap: “Block”"), "curly quotes", [4]),
        ("My FSDP config\n" + fsdp_profile(), "stray line", [1]),
        (fsdp_profile() + "\tfsdp_version: 2", "tab", [4]),
        (
            fsdp_profile(top=f"num_processes: 8\n{mesh_section(2, 2)}"),
            "does not multiply",
            [4, 5, 2],
        ),
        (fsdp_profile(top="num_processes: 4\nnum_machines: 3"), "does not divide", [2, 3]),
        (
            fsdp_profile("fsdp_sharding_strategy: 4", "fsdp_shard_group_size: 3"),
            "does not divide",
            [5, 2],
        ),
        (
            fsdp_profile("fsdp_min_num_params: 0", "fsdp_auto_wrap_policy: SIZE_BASED_WRAP"),
            "min_num",
            [4, 5],
        ),
        (fsdp_profile("fsdp_activation_checkpointing: true"), "NO_WRAP", [4]),
        (fsdp_profile("fsdp_state_dict_type: 2"), "LOCAL_STATE_DICT", [4]),
        (fsdp_profile(top="fsdp_version: 2"), "indent it under fsdp_config", [2]),
        ("distributed_type: DEEPSPEED", "DEEPSPEED", [1]),
        ("distributed_type: NO\ncompute_environment: AMAZON_SAGEMAKER", "SageMaker", [2]),
        ("num_processes: 2", "distributed_type is missing", [1]),
        ("", "no settings", [1]),
    ],
)
def test_refusals_name_the_cause_and_its_lines(text, words, lines):
    resolved, diagnostics = checked(text)
    (refusal,) = [found for found in diagnostics if found.severity == "error"]
    assert resolved is None and words in said([refusal], "error")
    assert [place.line for place in refusal.places if place.line] == lines


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        (["fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP", "fsdp_min_num_params: 5"], "no effect"),
        (["fsdp_sharding_strategy: HYBRID_SHARD"], "equals FULL_SHARD"),
        (["fsdp_version: 2", "fsdp_use_orig_params: false"], "no effect"),
    ],
)
def test_warnings(lines, words):
    assert words in said(checked(fsdp_profile(*lines))[1], "warning")


BOMB = "a: &a [x, x, x, x]\n" + "".join(
    f"{new}: &{new} [*{old}, *{old}, *{old}, *{old}]\n"
    for old, new in zip("abcdefghijklm", "bcdefghijklmn", strict=True)
)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"#" * 10**7, "larger than"),
        (b"a: " + b"[" * 30_000, "levels deep"),
        (BOMB.encode(), "aliases"),
        (b"a: &a [*a]", "levels deep"),
        ("distributed_type: FSDP".encode("utf-16"), "UTF-8"),
    ],
    ids=["size", "depth", "aliases", "cycle", "utf-16"],
)
def test_limits_refuse_at_once(tmp_path, content, words):
    (tmp_path / "big.yaml").write_bytes(content)
    began = time.monotonic()
    assert words in said(check_file(tmp_path / "big.yaml")[1], "error")
    assert time.monotonic() - began < 2


def test_a_trainer_config_is_recognised():
    text = '{"_note": "x", "fsdp": "shard_grad_op", "fsdp_config": {"cpu_offload": "True"}}'
    resolved, diagnostics = checked(text, "fsdp.json")
    assert "Trainer" in said(diagnostics, "note")
    assert (resolved.fsdp_sharding_strategy, resolved.fsdp_offload_params) == (
        "SHARD_GRAD_OP",
        True,
    )
    assert "XLA" in said(checked('{"xla": true, "min_num_params": 5}')[1], "error")


VALUES = st.sampled_from(
    [
        "1",
        "2",
        "4",
        "0",
        "-1",
        "1e400",
        "true",
        "no",
        "null",
        "auto",
        "FSDP",
        "NO_SHARD",
        "[a]",
        "{a:1}",
        "*a",
        "&a",
        "!!x",
        "2020-13-45",
        "''",
        "=",
        "(",
        "٢",
    ]
)
LINES = st.builds(
    "{}{}: {}".format, st.sampled_from(["", "  "]), st.sampled_from([*KEYS, "fsdp", "<<"]), VALUES
)
OWN_SECTION = st.builds(
    "{0.name}: {1}".format,
    st.sampled_from([key for key in KEYS.values() if key.section == "fsdp_config"]),
    VALUES,
)


@settings(max_examples=600)
@given(
    st.text()
    | st.lists(LINES | st.text(max_size=8)).map("\n".join)
    | st.lists(OWN_SECTION, max_size=4).map(lambda lines: fsdp_profile(*lines))
)
def test_any_text_gives_settings_or_diagnostics(text):
    resolved, diagnostics = checked(text)
    assert (resolved is None) == bool(said(diagnostics, "error"))


@settings(max_examples=80)
@given(
    name=st.sampled_from(list(shipped_profiles())),
    dump=st.sampled_from(
        [
            lambda content: yaml.safe_dump(content, indent=4, explicit_start=True),
            lambda content: yaml.safe_dump(content, default_flow_style=True),
            lambda content: yaml.safe_dump(content, default_style='"'),
            lambda content: yaml.safe_dump(content).lower().replace("  fsdp_", "  "),
            lambda content: json.dumps(content, indent="\t"),
        ]
    ),
    newline=st.sampled_from(["\n", "\r\n", " \n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_a_profile_saved_another_way_means_the_same(
    tmp_path_factory, name, dump, newline, encoding
):
    path = tmp_path_factory.getbasetemp() / "resaved.yaml"
    text = dump(yaml.safe_load(shipped_profiles()[name].read_text()))
    path.write_bytes(text.replace("\n", newline).encode(encoding))
    assert check_file(path)[0] == check_file(name)[0]
