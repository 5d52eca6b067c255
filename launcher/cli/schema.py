import json

from launcher.cli.parser import Parser
from launcher.config.reference import profile_schema, reference_page


def main(words: list[str]) -> int:
    parser = Parser("schema", "[--markdown]")
    parser.add_argument("--markdown", action="store_true", help="print the reference page instead")
    args = parser.read(words)
    print(reference_page().rstrip() if args.markdown else json.dumps(profile_schema(), indent=2))
    return 0
