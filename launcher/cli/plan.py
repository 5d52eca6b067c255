import json
import shlex
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pydantic import ByteSize, TypeAdapter, ValidationError
from rich.progress import track

from launcher import terminal
from launcher.cli.parser import Arguments, Parser
from launcher.config.options import as_flags
from launcher.config.profile import shipped_profiles
from launcher.config.recipe import RECIPE, resolve_recipe
from launcher.config.resolve import resolve
from launcher.config.settings import KEYS, Settings
from launcher.diagnostics import LauncherError, has_errors
from launcher.launch.request import gather_request
from launcher.terminal import size

if TYPE_CHECKING:
    from launcher.planning.estimate import Estimate

_SETTINGS = ("num_processes", "num_machines", "mixed_precision", "fsdp_shard_group_size")
_RECIPE = (
    *("model", "batch_size", "gradient_accumulation_steps", "max_length"),
    *("lora_rank", "lora_target_modules", "trust_remote_code"),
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
    profiles = {name: _settings(args, name) for name in args.profiles or shipped_profiles()}

    from launcher.model.stored import find_model
    from launcher.planning.estimate import Planner, recommend
    from launcher.planning.tracing import fake_ranks
    from launcher.quiet import quiet_libraries
    from launcher.train.preparation import choose_max_length

    with quiet_libraries(), fake_ranks(next(iter(profiles.values())).num_processes):
        source = find_model(recipe.model, trust_remote_code=recipe.trust_remote_code)
        planner = Planner(source, recipe, choose_max_length(recipe, source), "cuda")
        progress = track(
            profiles.items(),
            "tracing",
            console=terminal.err,
            transient=True,
            disable=not terminal.err.is_terminal,
        )
        estimates = {name: planner.estimate(settings) for name, settings in progress}
    best = recommend(estimates, gpu_memory)
    plan = {
        "parameters": planner.parameters,
        "gpu_memory_bytes": gpu_memory,
        "profiles": {name: _row(estimate, gpu_memory) for name, estimate in estimates.items()},
        "recommended": best,
        "command": best and _command(args, best),
    }
    print(json.dumps(plan, indent=2)) if args.json else _show(plan)
    return 0


def _bytes(text: str) -> int:
    spelled = text.upper().replace("IB", "").removesuffix("B").strip()
    try:
        count = TypeAdapter(ByteSize).validate_python(f"{spelled}{'G' * spelled[-1:].isdigit()}iB")
    except ValidationError:
        message = f"--gpu_memory cannot be {text}"
        raise LauncherError.of("bad-value", message, hint="write it like 80GB") from None
    return int(count)


def _settings(args: Arguments, profile: str) -> Settings:
    return resolve(replace(gather_request(profile, [args.settings_layer()]), gpus=1))


def _row(estimate: "Estimate", gpu_memory: int) -> dict[str, Any]:
    return {
        "strategy": estimate.settings.effective_strategy,
        "mesh": estimate.settings.mesh,
        "memory_bytes": estimate.memory,
        "peak_bytes": estimate.peak,
        "offloaded_bytes": estimate.offloaded,
        "sent_bytes": estimate.sent,
        "sent_between_machines_bytes": estimate.sent_between_machines,
        "fits": estimate.fits(gpu_memory),
    }


def _command(args: Arguments, profile: str) -> str:
    return shlex.join(["launcher", "train", "DATA", "--profile", profile, *as_flags(args.typed())])


def _show(plan: dict[str, Any]) -> None:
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
    terminal.out.print(
        "Parts peak at different times. "
        f"A profile fits if its peak is within 90% of {size(plan['gpu_memory_bytes'])}.\n"
    )
    if plan["recommended"]:
        terminal.out.print(
            f"Recommended: {plan['recommended']}. Of those that fit, it offloads, recomputes and "
            f"sends the least.\n  {plan['command']}"
        )
    else:
        terminal.out.print(
            "None of these fits. Lower --batch_size or --max_length, add ranks, or use --lora_rank."
        )
