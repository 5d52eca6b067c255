import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from launcher import terminal
from launcher.cli.job import check_paths, read_job
from launcher.cli.parser import Arguments, Parser
from launcher.config.recipe import Recipe, Task
from launcher.config.resolve import Request, resolve
from launcher.diagnostics import Diagnostic, LauncherError
from launcher.launch.request import adopt_slurm_task, is_main_process
from launcher.process import without_garbage_collection
from launcher.runs.files import check_can_be_made
from launcher.streams import outliving_the_screen


def main(words: list[str], task: Task = "train") -> int:
    try:
        args = parse(words, task)
        adopt_slurm_task()
        request, recipe = read_job(args, task)
        if resolve(request).num_machines == 1:  # else the others must hear of it, once they meet
            check_paths(recipe)
            check_can_be_made(Path(recipe.output_dir))
        # torch is imported only now, so that bad input is refused at once.
        with without_garbage_collection():
            from launcher.launch.training import train
        if args.dry_run:
            return _dry_run(args, task, request, recipe)
        with outliving_the_screen():
            return train(task, request, recipe)
    except LauncherError as refusal:
        if "--json" not in words:
            raise
        _print_json({}, refusal.diagnostics)
        return refusal.exit_status


def _dry_run(args: Arguments, task: Task, request: Request, recipe: Recipe) -> int:
    from launcher.cli.explain import print_values
    from launcher.planning.auto import arranged_here
    from launcher.train.dry_run import dry_run, show_audit

    done = dry_run(task, request, recipe, args.dry_run_rows, arranged_here)
    if args.json:
        _print_json(done.audit, done.diagnostics)
    elif is_main_process():
        terminal.report(done.diagnostics)
        show_audit(done.audit, done.run.tokenizer)
        print_values(done.run.placement.asked, only_given=True)
        print_values(done.run.recipe, only_given=True)
    return 0


def _print_json(audit: dict[str, Any], diagnostics: Iterable[Diagnostic]) -> None:
    if is_main_process():
        print(json.dumps({"diagnostics": [found.to_json() for found in diagnostics], **audit}))


def parse(words: list[str], task: Task) -> Arguments:
    parser = Parser(task, "DATA... --model MODEL [SETTINGS] [TRAINING OPTIONS]")
    parser.add_data()
    help = "audit the data, show the steps and the settings, fill the cache, and start no rank"
    parser.add_argument("--dry_run", action="store_true", help=help)
    help = "rows that a dry run shows; by default 3 of each source"
    parser.add_argument("--dry_run_rows", type=int, metavar="N", help=help)
    parser.add_argument("--json", action="store_true", help="print a dry run as one JSON object")
    parser.add_recipe()
    parser.add_settings()
    args = parser.read(words)
    if (args.json or args.dry_run_rows is not None) and not args.dry_run:
        parser.error("--json and --dry_run_rows need --dry_run")
    if (args.dry_run_rows or 0) < 0:
        parser.error("--dry_run_rows cannot be negative")
    return args
