"""The manual's flags, codes and links, against the product."""

import re
from contextlib import redirect_stdout, suppress
from io import StringIO

import pytest
from processes import ROOT

from launcher.cli import COMMANDS, main
from launcher.config.recipe import OPTIONS_BY_ANY_NAME
from launcher.config.reference import CODES

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

# Of sbatch, scancel and the scripts that the pages run.
OTHERS = {"constraint", "signal", "model_name_or_path", "train_file", "fsdp", "dataset_name"}
OTHERS |= {"use_peft", "lora_r", "checkpointing_steps", "any", "full", "corpus", "size"}
HYPHENATED = {"fsdp-launcher", "launcher-check", "slurm-wlm", "all-linear", "label-zero"}
HYPHENATED |= {"max-autotune", "reduce-overhead"}


@pytest.fixture(scope="module")
def flags():
    with redirect_stdout(shown := StringIO()):
        for command in COMMANDS:
            for flag in ("--help", "--help_all"):
                with suppress(SystemExit):
                    main([command, flag])
    benchmarks = "".join(path.read_text() for path in ROOT.glob("benchmarks/*.py"))
    return (
        set(re.findall(r"--(\w+)", shown.getvalue() + (ROOT / "docs/reference.md").read_text()))
        | set(re.findall(r'add_argument\(\s*"--(\w+)', benchmarks))
        | set(OPTIONS_BY_ANY_NAME)
    )


@every_page
def test_every_flag_exists(page, flags):
    named = set(re.findall(r"(?<![\w-])--([a-z]\w*[a-z0-9])(?![\w*])", page.read_text()))
    assert named - flags - OTHERS == set()


@every_page
def test_every_code_and_target_exists(page):
    codes = {code for section in CODES.values() for code in section}
    text = page.read_text()
    named = {
        *re.findall(r"`([a-z]+(?:-[a-z]+)+)`", text),
        *re.findall(r"(?:error|warning|note)\[(.*?)]", text),
    }
    assert named - codes - HYPHENATED == set()
    targets = re.search(r"\.PHONY:((?:.*\\\n)*.*)", (ROOT / "Makefile").read_text())[1].split()
    assert set(re.findall(r"(?:^|`)make ([a-z-]+)", text, re.MULTILINE)) <= set(targets)


@every_page
def test_every_link_leads_somewhere(page):
    for link in re.findall(r"]\((?!http)(.*?)\)", page.read_text()):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [
            re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
        ], link
