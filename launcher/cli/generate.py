import json
from dataclasses import asdict

from launcher import terminal
from launcher.cli.parser import Parser
from launcher.config.recipe import RECIPE
from launcher.config.recipe_rules import resolve_recipe
from launcher.diagnostics import LauncherError, has_errors, warning
from launcher.model.hub import refuse_a_wrong_path

_OPTIONS = ("prompt_format", "chat_template_kwargs", "model_revision", "trust_remote_code")


def main(words: list[str]) -> int:
    parser = Parser("generate", "MODEL --prompt TEXT [OPTIONS]")
    parser.add_argument("model", metavar="MODEL", help="a run folder, a model or an adapter")
    help = "a user's turn; give it again for more answers"
    parser.add_argument("--prompt", action="append", required=True, metavar="TEXT", help=help)
    parser.add_argument("--system", default="", metavar="TEXT", help="a system prompt")
    parser.add_argument("--max_new_tokens", type=int, default=256, metavar="N", help="[256]")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each answer")
    parser.add_options("as for train", map(RECIPE.__getitem__, _OPTIONS))
    args = parser.read(words)
    if args.max_new_tokens < 1 or not all(args.prompt):
        parser.error("--prompt cannot be empty, nor --max_new_tokens below 1")
    recipe = resolve_recipe("train", [args.recipe_layer()])
    if has_errors(recipe.diagnostics):
        raise LauncherError(*recipe.diagnostics)
    refuse_a_wrong_path(args.model)

    from launcher.model.generate import Generator
    from launcher.quiet import quiet_libraries

    with quiet_libraries():
        generator = Generator(args.model, recipe)
        for prompt in args.prompt:
            answer = generator.answer(prompt, args.system, args.max_new_tokens)
            print(json.dumps(asdict(answer)) if args.json else answer.answer, flush=True)
            tokens = terminal.counted(answer.tokens, "token")
            if answer.stopped:
                terminal.err.print(
                    f"stopped by itself at {answer.stop_token}, after {tokens}", style="dim"
                )
            else:
                is_ours = answer.tokens == args.max_new_tokens
                limit = "raise --max_new_tokens" if is_ours else "the model has no more positions"
                hint = f"{limit}; a model that never stops has not learned its end token"
                terminal.report([warning("no-stop", f"it did not stop within {tokens}", hint=hint)])
    return 0
