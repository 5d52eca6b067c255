"""--help and --help_all of the commands that take all the settings."""

from argparse import Action, ArgumentParser
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

from launcher.config.recipe import RECIPE_KEYS

# In the order in which they are shown.
_MOST_NEEDED = {
    "training": """model output_dir epochs max_steps learning_rate batch_size global_batch_size
        max_length packing lora_rank load_in_4bit eval_fraction eval_steps save_steps resume""",
    "running": "profile num_processes mixed_precision gradient_checkpointing gpu_memory",
}


class HelpAll(Action):
    def __call__(self, parser: ArgumentParser, *_: Any, **__: Any) -> None:
        print(ArgumentParser.format_help(parser))
        parser.exit()


def short_help(
    parser: ArgumentParser, actions: Sequence[Action], declared: Mapping[str, Action]
) -> str:
    """`declared` are those of the `actions` that stand for an option, by its name."""
    own = [action for action in actions if action not in declared.values()]
    parts = {
        title: [_without_aliases(declared[name]) for name in names.split() if name in declared]
        for title, names in _MOST_NEEDED.items()
    }
    if "model" not in declared:  # then its few training options are its own
        own += [each for name, each in declared.items() if name in RECIPE_KEYS]
        budget = declared.get("gpu_memory")  # which only planning reads
        parts = {"running": [each for each in parts["running"] if each is not budget]}
    operands = {"operands": [each for each in own if not each.option_strings]}
    parts["this command"] = [each for each in own if each.option_strings]
    formatter = parser.formatter_class(prog=parser.prog)
    formatter.add_usage(parser.usage, [], [])
    formatter.add_text(parser.description)
    for title, shown in (operands | parts).items():
        formatter.start_section(title)
        formatter.add_arguments(shown)
        formatter.end_section()
    formatter.add_text(parser.epilog)
    return formatter.format_help()


def _without_aliases(action: Action) -> Action:
    short = copy(action)
    short.option_strings = action.option_strings[:1]
    return short
