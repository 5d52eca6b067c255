"""argparse with a flag for each declared option, spelled with `-` or `_`, and its help pages."""

import argparse
import os
from argparse import SUPPRESS, Action, ArgumentParser
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

from launcher.cli import COMMANDS
from launcher.config.foreign import FOREIGN, hint_for
from launcher.config.layers import Layer, canonical
from launcher.config.options import REPEATED_FLAGS, Option
from launcher.config.recipe import RECIPE_BY_ANY_NAME, RECIPE_KEYS
from launcher.config.settings import KEYS, KEYS_BY_ANY_NAME
from launcher.diagnostics import Diagnostic, LauncherError, Source, error, spelled

_TELLING_CHARACTERS = 3  # that names must share at their start or their end

# The options of the short help, in the order in which it shows them.
_MOST_NEEDED = {
    "training": """model output_dir epochs max_steps learning_rate batch_size global_batch_size
        max_length packing lora_rank load_in_4bit eval_fraction eval_steps save_steps resume""",
    "running": "profile num_processes mixed_precision gradient_checkpointing gpu_memory",
}

_TRUTH_WORDS = {"true", "false", "yes", "no", "on", "off", "1", "0"}


class Arguments(argparse.Namespace):
    """A parsed command line. Declared options stay as they were typed, for `Layer` to read."""

    def __init__(self) -> None:
        self.given: dict[str, tuple[Any, str]] = {}  # each option's value, and its flag
        self.undeclared: list[tuple[str, str | None]] = []  # each such flag, and its value
        self.unknown: list[Diagnostic] = []  # an error for each of those
        self.expansions: list[list[str]] = []  # several words after one --eval_data
        self.rest: list[str] = []  # the script or command, with its own words

    def typed(self) -> dict[str, Any]:
        return {key: value for key, (value, _) in self.given.items()}

    def settings_layer(self) -> Layer:
        layer = self._layer(KEYS_BY_ANY_NAME)
        layer.diagnostics += self.unknown
        return layer

    def recipe_layer(self) -> Layer:
        return self._layer(RECIPE_BY_ANY_NAME)

    def _layer(self, known: Mapping[str, Option]) -> Layer:
        values = ((key, value, flag) for key, (value, flag) in self.given.items() if key in known)
        return Layer.of(Source.COMMAND_LINE, known, values)


class _KeepDeclared(Action):
    """Keeps an option's value unparsed. A flag's last use counts, unless each adds items."""

    def __call__(self, _: Any, args: Any, value: Any, flag: str | None = None) -> None:
        if self.dest in REPEATED_FLAGS:
            if len(value) > 1:
                args.expansions.append(value)
            earlier = args.typed().get(self.dest, [])
            items = [*earlier, *value] if isinstance(earlier, list) else [earlier, *value]
            value = items if len(items) > 1 else items[0]
        args.given[self.dest] = (value, flag)


class KeepUndeclared(Action):
    def __call__(self, _: Any, args: Any, value: Any, flag: str | None = None) -> None:
        args.undeclared.append((self.option_strings[0], None if self.nargs == 0 else value))


class _HelpAll(Action):
    def __call__(self, parser: ArgumentParser, *_: Any, **__: Any) -> None:
        print(ArgumentParser.format_help(parser))
        parser.exit()


class Parser(ArgumentParser):
    """The parser of one command. It raises `LauncherError`, where argparse would exit."""

    def __init__(self, command: str, usage: str) -> None:
        description = COMMANDS[command][0].upper() + COMMANDS[command][1:] + "."
        prog = f"launcher {command}"
        super().__init__(prog, f"{prog} {usage}", description, allow_abbrev=False)
        self._declared: dict[str, Action] = {}  # by the option's name
        self._switches: set[str] = set()
        self._lists: set[str] = set()
        self._needs_data = self._reads_settings = False
        self._starts_the_rest: Callable[[str], bool] = lambda word: False

    def add_settings(self, *, profile: bool = True) -> None:
        self._reads_settings = True
        self.add_argument("--help_all", action=_HelpAll, nargs=0, help="show every flag, and exit")
        if profile:
            help = "a shipped profile's name, an accelerate config file, or for training auto"
            flags = ("--profile", "--config_file")
            self._declared["profile"] = self.add_argument(*flags, metavar="NAME|PATH", help=help)
        self.add_options("settings (they override the profile)", KEYS.values())

    def add_data(self, *, needed: bool = True) -> None:
        self._needs_data = needed
        self.add_argument("data", nargs="*", metavar="DATA", help=RECIPE_KEYS["data"].help)

    def add_recipe(self) -> None:
        self.add_argument("--recipe", metavar="FILE", help="training options in YAML; flags win")
        self.add_options("training options", (o for o in RECIPE_KEYS.values() if o.name != "data"))

    def add_rest(self, starts_with: Callable[[str], bool]) -> None:
        """Leaves the first operand and all that follows in `rest`, untouched.

        An undeclared flag takes the next word for its value, unless `starts_with` holds for it.
        """
        self._starts_the_rest = starts_with
        self.add_argument("rest", nargs=argparse.REMAINDER, help=SUPPRESS)

    def add_options(self, title: str, options: Iterable[Option]) -> None:
        group = self.add_argument_group(title)
        for option in options:
            flags = [f"--{name}" for name in (option.name, *option.aliases)]
            shape: dict[str, Any] = {"metavar": "X"}
            if option.kind is bool:
                self._switches.update(flags)
                shape = {"nargs": "?", "metavar": "true|false"}
            elif option.name in REPEATED_FLAGS:  # a shell may have expanded a pattern
                shape["nargs"] = "+"
            if option.is_list:
                self._lists.update(flags)
            choices = f" One of {', '.join(map(str, option.choices))}." if option.choices else ""
            default = "" if option.default in (None, ()) else f" [{spelled(option.default)}]"
            help = (option.help + choices + default).replace("%", "%%")
            action = group.add_argument(*flags, action=_KeepDeclared, help=help, **shape)
            self._declared[option.name] = action

    def read(self, words: Sequence[str]) -> Arguments:
        args = Arguments()
        try:
            left_over = self.read_leniently(words, args)
        except LauncherError as usage:  # a flag that is missing may only be misspelled
            raise LauncherError(*self._unknown_flags(args) or usage.diagnostics) from None
        args.unknown = self._unknown_flags(args)
        if args.unknown and not self._reads_settings:  # else they join the settings' errors
            raise LauncherError(*args.unknown)
        if "data" in args:  # argparse takes only the operands that stand together
            operands = words[_end_of_flags(words) + 1 :]
            args.data += [word for word in left_over if word in operands or word[:1] != "-"]
            left_over = [word for word in left_over if word not in ("--", *args.data)]
            args.given["data"] = (args.data or None, "DATA")
            self._check_data(words, args)
        if left_over:
            self.error(f"unrecognized arguments: {' '.join(left_over)}")
        return args

    def read_leniently(self, words: Sequence[str], args: Arguments) -> list[str]:
        """Fills `args`, with any undeclared flags too, and returns the words that are left over."""
        end = _end_of_flags(words)
        respelled = [self._respell(*pair) for pair in pairwise([*words[:end], ""])]
        _, left_over = self.parse_known_args([*respelled, *words[end:]], args)
        if args.rest:
            rest = list(words[-len(args.rest) :])
            args.rest = rest[1:] if rest[0] == "--" else rest
        return left_over

    def _respell(self, word: str, following: str) -> str:
        """Returns a flag as it is registered, since users write `-` or `_` in either case."""
        if not word.startswith("--"):
            return word
        typed, equals, value = word.partition("=")
        flag = f"--{canonical(typed[2:])}"
        if flag in self._switches and not equals and following.lower() not in _TRUTH_WORDS:
            return f"{flag}=true"  # else it would swallow the operand that follows it
        if flag in self._option_string_actions:
            return flag + equals + value
        if typed not in self._option_string_actions:  # registered, its value is no operand
            is_bare = following.startswith("-") or self._starts_the_rest(following)
            nargs: Any = 0 if is_bare and not equals else "?"
            self.add_argument(typed, action=KeepUndeclared, nargs=nargs, dest="_", help=SUPPRESS)
        return word

    def _check_data(self, words: Sequence[str], args: Arguments) -> None:
        """Refuses a word that was meant for the flag before it, and would be taken for data."""
        for expansion in args.expansions:
            _check_are_one_pattern(expansion, args.data)
        needs_one = self._needs_data and not (vars(args).get("recipe") or "resume" in args.given)
        if needs_one and len(args.data) == 1:
            return
        flags = [f"--{canonical(word[2:])}" if word.startswith("--") else "" for word in words]
        for index, word in enumerate(words):
            if index > 0 and flags[index - 1] in self._switches:
                fault = f"{flags[index - 1]} takes true or false"
            elif index > 1 and flags[index - 2] in self._lists and "," not in words[index - 1]:
                fault = f"{flags[index - 2]} takes one word, with commas: a,b"
            else:
                continue
            if word in args.data and not _is_like_a_source(word):
                message = f"{word} is an unexpected argument: {fault}"
                raise LauncherError.of("usage", message, hint="if it is DATA, put it first")

    def _unknown_flags(self, args: Arguments) -> list[Diagnostic]:
        return [
            error("unknown-flag", f"{flag} is not a flag", hint=self._hint(canonical(flag[2:])))
            for flag, _ in args.undeclared
        ]

    def _hint(self, name: str) -> str:
        trains = "model" in self._declared
        if name == "data" and trains:
            return "DATA takes no flag: give it right after the command"
        if (switch := f"--{name.removeprefix('no_')}") in self._switches:
            return f"write {switch} false"
        if (name in RECIPE_BY_ANY_NAME or name in FOREIGN) and not trains:
            where = "put it after the script" if self.prog.endswith(" run") else "leave it out"
            return f"`{self.prog}` takes no such training option; {where}"
        flags = [f for each in self._actions if each.help != SUPPRESS for f in each.option_strings]
        known = [flag[2:] for flag in flags if flag.startswith("--")]
        everything = "--help_all" if self._reads_settings else "--help"
        return hint_for(name, known, "--") or f"`{self.prog} {everything}` lists the flags"

    def format_help(self) -> str:
        """Returns the command's own flags and only the most needed options, without aliases."""
        if not self._reads_settings:
            return super().format_help()
        declared = self._declared
        own = [a for a in self._actions if a not in declared.values() and a.help != SUPPRESS]
        needed = {title: names.split() for title, names in _MOST_NEEDED.items()}
        if "model" not in declared:  # then its few training options are its own
            own += [action for name, action in declared.items() if name in RECIPE_KEYS]
            del needed["training"]
            needed["running"].remove("gpu_memory")  # which only planning reads
        sections = {"operands": [action for action in own if not action.option_strings]}
        for title, names in needed.items():
            sections[title] = [_without_aliases(declared[n]) for n in names if n in declared]
        sections["this command"] = [action for action in own if action.option_strings]
        formatter = self.formatter_class(prog=self.prog)
        formatter.add_usage(self.usage, [], [])
        formatter.add_text(self.description)
        for title, actions in sections.items():
            formatter.start_section(title)
            formatter.add_arguments(actions)
            formatter.end_section()
        formatter.add_text(self.epilog)
        return formatter.format_help()

    def error(self, message: str) -> NoReturn:
        raise LauncherError.of("usage", message, hint=f"usage: {self.usage}")


def _end_of_flags(words: Sequence[str]) -> int:
    return words.index("--") if "--" in words else len(words)


def _without_aliases(action: Action) -> Action:
    short = copy(action)
    short.option_strings = action.option_strings[:1]
    return short


def _check_are_one_pattern(words: Sequence[str], data: Sequence[str]) -> None:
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
    message = f"{words[1]} follows --eval_data {words[0]}, and may be to train on or to evaluate on"
    hint = "put DATA before the flags, and repeat --eval_data for each set or quote the pattern"
    raise LauncherError.of("usage", message, hint=hint)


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


def _is_like_a_source(word: str) -> bool:
    from launcher.data.readers import READERS, format_of  # pyarrow takes a moment to import

    is_a_place = os.path.lexists(word) or "*" in word or "/" in word.removeprefix("</")
    return is_a_place or format_of(Path(word)) in READERS
