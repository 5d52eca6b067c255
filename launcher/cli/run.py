from dataclasses import replace
from pathlib import Path

from launcher.cli.parser import Arguments, Parser
from launcher.config.recipe import RECIPE
from launcher.config.resolve import resolve
from launcher.diagnostics import LauncherError, error
from launcher.launch.request import adopt_slurm_task, find_accelerate_launch, gather_request
from launcher.streams import outliving_the_screen


def main(words: list[str]) -> int:
    args = parse(words)
    adopt_slurm_task()
    outer, typed = find_accelerate_launch(), args.settings_layer()
    for _, _, flag in outer.training_flags if outer else []:
        hint = "give it to your script; accelerate passes it to DeepSpeed alone"
        typed.diagnostics.append(error("unsupported", f"{flag} would have no effect", hint=hint))
    own = args.recipe_layer()
    typed.diagnostics += own.diagnostics
    request = gather_request(args.profile, [typed], outer)
    resolve(request)
    if not (args.module or Path(args.rest[0]).exists()):
        raise LauncherError.of("no-script", f"there is no script at {args.rest[0]}")

    from launcher.scripts.runner import Script, launch_script

    with outliving_the_screen():
        wishes = bool(own.get("resume")), own.get("save_minutes") or 0.0
        return launch_script(
            Script(args.rest[0], tuple(args.rest[1:]), args.module, *wishes), request
        )


def parse(words: list[str]) -> Arguments:
    parser = Parser("run", "[SETTINGS] (SCRIPT | -m MODULE) [ARGS...]")
    parser.add_argument("-m", "--module", action="store_true", help="the script is a module")
    options = [RECIPE["resume"], replace(RECIPE["save_minutes"], default=None)]
    parser.add_options("for a script that uses Trainer or launcher.resumable", options)
    parser.add_settings()
    args = parser.read(words, stop_at_operand=True)
    if not args.rest and not args.unknown:
        parser.error("no script is given")
    return args
