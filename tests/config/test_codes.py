"""The manual's list of diagnostic codes, against the source."""

import ast
import re

from processes import ROOT

from launcher.config.reference import CODES, codes_page

MAKER = re.compile(r"error|warning|note|severity|.*\.(of|refuse|warn|note)")


def test_the_list_has_the_codes_of_the_source_and_no_other():
    files = (each for each in (ROOT / "launcher").rglob("*.py") if each.name != "reference.py")
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    calls = [
        node
        for node in nodes
        if isinstance(node, ast.Call) and MAKER.fullmatch(ast.unparse(node.func))
    ]
    firsts = (call.args[0] for call in calls if len(call.args) > 1)
    used = {each.value for each in firsts if isinstance(each, ast.Constant)}
    used = {each for each in used if re.fullmatch("[a-z2-]+", str(each))}
    listed = {code for codes in CODES.values() for code in codes}
    assert used - listed == set()
    assert listed - {node.value for node in nodes if isinstance(node, ast.Constant)} == set()
    assert (ROOT / "docs/codes.md").read_text() == codes_page(), "run `make docs`"
