"""Resolution without ranks, as the commands do it."""

import shlex
from dataclasses import replace
from unittest.mock import patch

from launcher.cli.parser import Parser
from launcher.config.check import check_document
from launcher.config.document import parse_document
from launcher.config.layers import Layer
from launcher.config.recipe import RECIPE_BY_ANY_NAME
from launcher.config.recipe_rules import resolve_recipe
from launcher.config.resolve import resolve_leniently
from launcher.diagnostics import LauncherError, Source
from launcher.launch.request import gather_request


def settings_of(flags="", profile=None, env=None, gpus=0):
    parser = Parser("explain", "")
    parser.add_settings()
    args = parser.read(shlex.split(flags))
    with patch.dict("os.environ", env or {}):
        request = gather_request(profile, [args.settings_layer()])
    return resolve_leniently(replace(request, gpus=gpus))


def recipe_of(task="train", **options):
    said = [(key, value, f"--{key}") for key, value in options.items()]
    return resolve_recipe(task, [Layer.of(Source.COMMAND_LINE, RECIPE_BY_ANY_NAME, said)])


def checked(text, name="profile.yaml"):
    try:
        return check_document(parse_document(text, name, Source.PROFILE))
    except LauncherError as refusal:
        return None, list(refusal.diagnostics)


def fsdp_profile(*lines, top="num_processes: 4"):
    return f"distributed_type: FSDP\n{top}\nfsdp_config:\n" + "".join(
        f"  {each}\n" for each in lines
    )


def mesh_section(replicas, shards):
    prefix = "\n  parallelism_config_dp"
    return f"parallelism_config:{prefix}_replicate_size: {replicas}{prefix}_shard_size: {shards}"


def said(found, severity):
    diagnostics = getattr(found, "diagnostics", found)
    return "\n".join(
        f"{d.code}: {d.message} ({d.hint})" for d in diagnostics if d.severity == severity
    )
