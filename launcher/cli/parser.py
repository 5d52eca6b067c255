"""argparse with a flag for each declared option, spelled with `-` or `_`, and its help pages."""

import argparse
import os
from argparse import Action, ArgumentParser
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import Any, NoReturn

from launcher.cli import COMMANDS
from launcher.config.foreign import FOREIGN, hint_for
from launcher.config.layers import Layer, canonical
from launcher.config.options import REPEATED_FLAGS, URL_SCHEME, USE_A_DISK, Option
from launcher.config.recipe import RECIPE_BY_ANY_NAME, RECIPE_KEYS
from launcher.config.settings import KEYS, KEYS_BY_ANY_NAME
from launcher.diagnostics import Diagnostic, LauncherError, Source, error, spelled

_TELLING_CHARACTERS = 3  # that names must share at their start or their end

# In the order in which they are shown.
_MOST_NEEDED = {
    "training": """model output_dir epochs max_steps learning_rate batch_size global_batch_size
        max_length packing lora_rank load_in_4bit eval_fraction eval_steps save_steps resume""",
    "running": "profile num_processes mixed_precision gradient_checkpointing gpu_memory",
}

_TRUTH_WORDS = {"true", "false", "yes", "no", "on", "off", "1", "0"}


def check_are_one_pattern(words: Sequence[str], data: Sequence[str]) -> None:
    """Refuses `words` unless they have something in common that sets them apart from `data`."""
    from launcher.data.files import split_named_in  # numpy and pyarrow take a moment to import

    paths, others = ([Path(os.path.abspath(w)) for w in each] for each in (words, data))  # noqa: PTH100
    folder = Path(os.path.commonpath(paths))
    if folder != Path.cwd() and split_named_in(folder.name) in ("validation", "test"):
        return
    is_their_own = not any(each.is_relative_to(folder) for each in (Path.cwd(), *others))
    is_like_training_data = any(split_named_in(path.name) == "train" for path in paths[1:])
    if others and not is_like_training_data and (is_their_own or _share_a_name(paths, others)):
        return
    raise LauncherError.of(
        "usage",
        f"{words[1]} follows --eval_data {words[0]}, and may be to train on or to evaluate on",
        hint="put DATA before the flags, and repeat --eval_data for each set or quote the pattern",
    )


def _share_a_name(paths: list[Path], others: list[Path]) -> bool:
    """Whether the names begin or end alike, as `val_*` and `*_val` do, and unlike the others."""
    for direction in (1, -1):
        ours, theirs = (
            [path.name.partition(".")[0][::direction] for path in each] for each in (paths, others)
        )
        shared = os.path.commonprefix(ours)  # noqa: RUF071
        if len(shared) >= _TELLING_CHARACTERS and not any(n.startswith(shared) for n in theirs):
            return True
    return False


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


class _Say(argparse.Action):
    """Keeps what was typed, unparsed. A repeated flag's last use counts, or it adds an item."""

    def __call__(self, _: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        if self.dest in REPEATED_FLAGS and self.dest in namespace.said:
            earlier = namespace.said[self.dest][0]
            value = [*earlier, value] if isinstance(earlier, list) else [earlier, value]
        namespace.said[self.dest] = (value, flag)


class Arguments(argparse.Namespace):
    said: dict[str, tuple[Any, str]]
    data: list[str]
    unknown: list[Diagnostic]
    rest: list[str]
    expansions: list[list[str]]  # several words after one --eval_data, as from a shell's pattern

    def typed(self) -> dict[str, Any]:
        return {key: value for key, (value, _) in self.said.items()}

    def settings_layer(self) -> Layer:
        layer = self._layer(KEYS_BY_ANY_NAME)
        layer.diagnostics += self.unknown
        return layer

    def recipe_layer(self) -> Layer:
        return self._layer(RECIPE_BY_ANY_NAME)

    def _layer(self, known: Mapping[str, Option]) -> Layer:
        said = ((key, value, flag) for key, (value, flag) in self.said.items() if key in known)
        return Layer.of(Source.COMMAND_LINE, known, said)


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, usage: str) -> None:
        self._flags: dict[str, bool] = {}  # whether each takes a value
        self._switches: set[str] = set()
        self._lists: set[str] = set()
        self._needs_data = False
        self._reads_settings = False
        self._declared: dict[str, argparse.Action] = {}
        description = COMMANDS[command][0].upper() + COMMANDS[command][1:] + "."
        super().__init__(
            f"launcher {command}", f"launcher {command} {usage}", description, allow_abbrev=False
        )

    def add_argument(self, *names: Any, **details: Any) -> argparse.Action:
        action = super().add_argument(*names, **details)
        self._flags |= dict.fromkeys(action.option_strings, action.nargs != 0)
        return action

    def add_settings(self, *, profile: bool = True) -> None:
        self._reads_settings = True
        self.add_argument("--help_all", action=HelpAll, nargs=0, help="show every flag, and exit")
        if profile:
            help = "a shipped profile's name, an accelerate config file, or for training auto"
            flags = ("--profile", "--config_file")
            self._declared["profile"] = self.add_argument(*flags, metavar="NAME|PATH", help=help)
        self.add_options("settings (they beat the profile)", KEYS.values())

    def add_data(self, *, needed: bool = True) -> None:
        self._needs_data = needed
        self.add_argument("data", nargs="*", metavar="DATA", help=RECIPE_KEYS["data"].help)

    def add_recipe(self) -> None:
        self.add_argument("--recipe", metavar="FILE", help="training options in YAML; flags win")
        self.add_options("training options", (o for o in RECIPE_KEYS.values() if o.name != "data"))

    def add_options(self, title: str, options: Iterable[Option]) -> None:
        group = self.add_argument_group(title)
        for option in options:
            flags = [f"--{name}" for name in (option.name, *option.aliases)]
            is_switch = option.kind is bool
            self._flags |= dict.fromkeys(flags, True)
            self._switches |= set(flags) if is_switch else set()
            self._lists |= set(flags) if option.is_list else set()
            choices = f" One of {', '.join(map(str, option.choices))}." if option.choices else ""
            default = "" if option.default in (None, ()) else f" [{spelled(option.default)}]"
            self._declared[option.name] = group.add_argument(
                *flags,
                action=_Say,
                nargs="?" if is_switch else None,
                metavar="true|false" if is_switch else "X",
                help=(option.help + choices + default).replace("%", "%%"),
            )

    def format_help(self) -> str:
        if not self._reads_settings:
            return super().format_help()
        return short_help(self, self._actions, self._declared)

    def read(self, words: Sequence[str], *, stop_at_operand: bool = False) -> Arguments:
        """With `stop_at_operand`, the first operand and all that follows go to `rest` untouched."""
        args = Arguments(said={}, unknown=[], rest=[], expansions=[])
        pending, ours = list(words), []
        while pending:
            if pending[0] == "--" or (stop_at_operand and not self._is_flag(pending[0])):
                args.rest = pending[pending[0] == "--" :]
                ours += [] if stop_at_operand else pending
                break
            word = pending.pop(0)
            ours += self._spell_flag(word, pending, args) if word.startswith("--") else [word]
        if args.unknown and not self._reads_settings:  # else they join the settings' errors
            raise LauncherError(*args.unknown)
        _, others = self.parse_known_args(ours, args)
        if "data" in args:  # argparse takes only the operands that stand together
            args.data += [word for word in others if word in args.rest or not word.startswith("-")]
            others = [word for word in others if word not in ("--", *args.data)]
            args.said["data"] = (args.data or None, "DATA")
            for expansion in args.expansions:
                check_are_one_pattern(expansion, args.data)
            needs_one = self._needs_data and not (vars(args).get("recipe") or "resume" in args.said)
            if len(args.data) > needs_one:
                self._refuse_strays(words, args.data)
        if others:
            self.error(f"unrecognized arguments: {' '.join(others)}")
        return args

    def _refuse_strays(self, words: Sequence[str], data: Sequence[str]) -> None:
        """A word that was meant for the flag before it would be looked up as a dataset."""
        flags = [f"--{canonical(word[2:])}" if word.startswith("--") else "" for word in words]
        for index, word in enumerate(words):
            if index > 0 and flags[index - 1] in self._switches:
                fault = f"{flags[index - 1]} takes true or false"
            elif index > 1 and flags[index - 2] in self._lists and "," not in words[index - 1]:
                fault = f"{flags[index - 2]} takes one word, with commas: a,b"
            else:
                continue
            if word in data and not _is_like_a_source(word):
                message = f"{word} is left over: {fault}"
                raise LauncherError.of("usage", message, hint="if it is DATA, put it first")

    def _is_flag(self, word: str) -> bool:
        return word.startswith("--") or word in self._flags

    def _spell_flag(self, word: str, pending: list[str], args: Arguments) -> list[str]:
        name, equals, value = word[2:].partition("=")
        flag = f"--{canonical(name)}"
        has_operand = bool(pending) and not pending[0].startswith("--")
        if flag not in self._flags:
            hint = self._hint(canonical(name))
            args.unknown.append(error("unknown-flag", f"--{name} is not a flag", hint=hint))
            if has_operand and not equals and not pending[0].endswith(".py"):
                pending.pop(0)
            return []
        if equals:
            return [f"{flag}={value}"]
        if flag in self._switches:  # it must not swallow the operand that follows it
            is_given = has_operand and pending[0].lower() in _TRUTH_WORDS
            return [f"{flag}={pending.pop(0) if is_given else 'true'}"]
        if flag == "--eval_data" and has_operand:
            paths = [pending.pop(0)]
            while pending and not pending[0].startswith("-"):
                paths.append(pending.pop(0))
            if len(paths) > 1:
                args.expansions.append(paths)
            return [f"{flag}={path}" for path in paths]
        return [flag, pending.pop(0)] if self._flags[flag] and has_operand else [flag]

    def _hint(self, name: str) -> str:
        known = [flag.removeprefix("--") for flag in self._flags if flag.startswith("--")]
        trains, everything = "model" in self._declared, "--help" + "_all" * self._reads_settings
        is_for_training = name in RECIPE_BY_ANY_NAME or name in FOREIGN
        if name == "data" and trains:
            return "DATA is the operand, and takes no flag"
        if (switch := f"--{name.removeprefix('no_')}") in self._switches:
            return f"write {switch} false"
        if is_for_training and not trains:
            where = "put it after the script" if self.prog.endswith(" run") else "leave it out"
            return f"`{self.prog}` takes no such training option; {where}"
        return hint_for(name, known, "--") or f"`{self.prog} {everything}` lists the flags"

    def error(self, message: str) -> NoReturn:
        raise LauncherError.of("usage", message, hint=f"usage: {self.usage}")


def local_path(word: str) -> Path:
    """Reads a place to write to. A URL is refused, since it would become a folder such as `s3:`."""
    if scheme := URL_SCHEME.match(word):
        message = f"the output takes a local path, not a URL such as {scheme[0]}//"
        raise LauncherError.of("unsupported", message, hint=USE_A_DISK)
    return Path(word)


def _is_like_a_source(word: str) -> bool:
    from launcher.data.readers import READERS, format_of  # pyarrow takes a moment to import

    is_a_place = os.path.lexists(word) or "*" in word or "/" in word.removeprefix("</")
    return is_a_place or format_of(Path(word)) in READERS
