import json
import shlex
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import ByteSize, TypeAdapter, ValidationError
from rich.progress import track

from launcher import terminal
from launcher.cli.parser import Arguments, Parser
from launcher.config.options import as_flags
from launcher.config.profile import shipped_profiles
from launcher.config.recipe import RECIPE, Recipe
from launcher.config.recipe_rules import check_trainable, resolve_recipe
from launcher.config.resolve import resolve
from launcher.config.settings import KEYS, MODEL_PARALLEL_SIZES, RECOMPUTED_SHARE, Settings
from launcher.diagnostics import LauncherError, has_errors
from launcher.launch.request import gather_request
from launcher.terminal import size

_SETTINGS = (
    *("num_processes", "num_machines", "mixed_precision", "fsdp_shard_group_size"),
    *(RECOMPUTED_SHARE, *MODEL_PARALLEL_SIZES),
)
_RECIPE = (
    *("model", "batch_size", "gradient_accumulation_steps", "max_length"),
    *("lora_rank", "lora_target_modules", "trust_remote_code"),
    *("load_in_4bit", "optim", "param_dtype"),
)


def main(words: list[str]) -> int:
    parser = Parser("plan", "--model MODEL --num_processes N --gpu_memory 80GB [OPTIONS]")
    help = "of one GPU; as on GPUs' labels, GB means GiB"
    parser.add_argument("--gpu_memory", required=True, metavar="SIZE", help=help)
    parser.add_argument("--profiles", nargs="+", metavar="NAME|PATH", help="by default all shipped")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = [*map(KEYS.__getitem__, _SETTINGS), *map(RECIPE.__getitem__, _RECIPE)]
    parser.add_options("the job", options)
    parser.epilog = "The precision is each profile's own, unless --mixed_precision is given."
    args = parser.read(words)
    for key in ("model", "num_processes"):
        if key not in args.said:
            parser.error(f"--{key} is missing")
    gpu_memory = _bytes(args.gpu_memory)
    recipe = resolve_recipe("train", [args.recipe_layer()])
    if has_errors(recipe.diagnostics):
        raise LauncherError(*recipe.diagnostics)
    profiles, refused = _profiles(args, recipe)

    from launcher.planning.estimate import USABLE_SHARE
    from launcher.planning.plan import make_plan
    from launcher.quiet import quiet_libraries

    screen: Any = {"console": terminal.err, "disable": not terminal.err.is_terminal}
    with quiet_libraries():
        progress = partial(track, description="tracing", transient=True, **screen)
        plan = make_plan(recipe, profiles, gpu_memory, progress)
    plan["refused"] |= refused
    plan["command"] = plan["recommended"] and _command(args, plan["recommended"])
    print(json.dumps(plan, indent=2)) if args.json else _show(plan, USABLE_SHARE)
    return 0


def _bytes(text: str) -> int:
    spelled = text.upper().replace("IB", "").removesuffix("B").strip()
    try:
        count = TypeAdapter(ByteSize).validate_python(f"{spelled}{'G' * spelled[-1:].isdigit()}iB")
    except ValidationError:
        message = f"--gpu_memory cannot be {text}"
        raise LauncherError.of("bad-value", message, hint="write it like 80GB") from None
    return int(count)


def _profiles(args: Arguments, recipe: Recipe) -> tuple[dict[str, Settings], dict[str, str]]:
    """And why each other shipped one cannot serve. One that was named must."""
    profiles, refusals = {}, {}
    for name in args.profiles or shipped_profiles():
        try:
            settings = resolve(replace(gather_request(name, [args.settings_layer()]), gpus=1))
            if clashes := check_trainable(settings, recipe):
                raise LauncherError(*clashes)
            profiles[name] = settings
        except LauncherError as refusal:
            refusals[name] = refusal
    if refusals and (args.profiles or not profiles):
        raise next(iter(refusals.values()))
    causes = {
        name: next(d for d in each.diagnostics if d.severity == "error")
        for name, each in refusals.items()
    }
    return profiles, {name: cause.message for name, cause in causes.items()}


def _command(args: Arguments, profile: str) -> str:
    return shlex.join(["launcher", "train", "DATA", "--profile", profile, *as_flags(args.typed())])


def _show(plan: dict[str, Any], usable_share: float) -> None:
    terminal.out.print(f"{plan['parameters']:,} parameters. GiB on each rank:")
    parts = ("params", "grads", "optim", "gathered", "activ", "loss")
    rows = [
        (
            name,
            *(
                f"{count / 2**30:.1f}"
                for count in (*row["memory_bytes"].values(), row["peak_bytes"])
            ),
            f"{row['sent_bytes'] / 2**30:.1f}",
            "yes" if row["fits"] else "no",
        )
        for name, row in plan["profiles"].items()
    ]
    terminal.print_table(("profile", *parts, "peak", "sent", "fits"), rows)
    for name, cause in plan["refused"].items():
        terminal.out.print(f"{name} is left out: {cause}")
    for name, row in plan["profiles"].items():
        if gathered := row["gathered_checkpoint_bytes"]:
            terminal.out.print(
                f"{name} gathers {size(gathered)} on rank 0's CPU at each checkpoint"
            )
    terminal.out.print(
        "These are estimates, which no GPU has confirmed yet. Parts peak at different times. "
        f"A profile fits if its peak is within {usable_share:.0%} of "
        f"{size(plan['gpu_memory_bytes'])}.\n"
    )
    if plan["recommended"]:
        terminal.out.print(
            f"Recommended: {plan['recommended']}. Of those that fit, it offloads, recomputes and "
            f"sends the least.\n  {plan['command']}"
        )
    else:
        terminal.out.print(
            "None of these fits. Lower --batch_size or --max_length, add ranks, "
            "or try --optim adamw_8bit, --param_dtype bf16, or --lora_rank with --load_in_4bit."
        )
