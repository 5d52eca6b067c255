import sys
from pathlib import Path

from launcher import terminal
from launcher.cli import run, train
from launcher.cli.parser import Parser
from launcher.config.recipe import Task
from launcher.config.resolve import resolve
from launcher.diagnostics import warning
from launcher.launch.request import gather_request
from launcher.launch.slurm import batch_script

_DIRECTIVES = {
    "nodes": "machines; by default the settings' num_machines",
    "gpus_per_node": "GPUs on each",
    "cpus_per_task": "cores on each",
    "mem": "memory on each, such as 200G",
    "time": "the limit of one allocation, such as 4:00:00",
    "partition": "as for sbatch",
    "account": "as for sbatch",
    "qos": "as for sbatch",
    "job_name": "as for sbatch",
    "output": "the file for the job's output",
}
_COMMANDS = ("train", "pretrain", "run")


def main(words: list[str]) -> int:
    parser = Parser("slurm", "[SBATCH OPTIONS] (train | pretrain | run) ...")
    for name, help in _DIRECTIVES.items():
        parser.add_argument(f"--{name}", metavar="X", help=help)
    help = "seconds before the time limit at which to save and requeue [600]"
    parser.add_argument("--warning_seconds", type=int, default=600, metavar="N", help=help)
    args = parser.read(words, stop_at_operand=True)
    if not args.rest or args.rest[0] not in _COMMANDS:
        parser.error(f"the command must be one of {', '.join(_COMMANDS)}")
    if not 0 < args.warning_seconds < 65536:
        parser.error("--warning_seconds must be from 1 to 65535")

    command, *rest = args.rest
    if command == "run":  # bad input is refused now, not after the wait in the queue
        inner = run.parse(rest)
        request = gather_request(inner.profile, [inner.settings_layer()])
    else:
        task: Task = "train" if command == "train" else "pretrain"
        rest = ["--resume", *rest]
        request, recipe = train.read_job(train.parse(rest, task), task)
        if not recipe.given("output_dir"):
            message = f"this job will resume whatever run is in {recipe.output_dir}"
            terminal.report([warning("default-folder", message, hint="pass --output_dir")])
    settings = resolve(request)
    directives = {"job_name": "launcher", "nodes": str(settings.num_machines)}
    directives |= {name: value for name in _DIRECTIVES if (value := getattr(args, name))}
    named = {name.replace("_", "-"): value for name, value in directives.items()}
    sys.stdout.write(batch_script([command, *rest], named, args.warning_seconds, Path.cwd()))
    return 0
