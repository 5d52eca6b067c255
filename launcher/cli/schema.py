import json

from launcher.cli.parser import Parser
from launcher.config.reference import codes_page, profile_schema, reference_page


def main(words: list[str]) -> int:
    parser = Parser("schema", "[--markdown | --codes]")
    parser.add_argument("--markdown", action="store_true", help="print the reference page instead")
    parser.add_argument("--codes", action="store_true", help="print the diagnostic codes instead")
    args = parser.read(words)
    pages = [reference_page()] * args.markdown + [codes_page()] * args.codes
    print("\n".join(pages).rstrip() or json.dumps(profile_schema(), indent=2))
    return 0
