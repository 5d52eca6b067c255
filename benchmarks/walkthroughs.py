"""Run every `sh` block of the manual as it is written, from a wheel in an empty environment."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import materials

ROOT = Path(__file__).parents[1]
# These begin in an empty folder. The other pages go on in one folder, with what the first has made.
_ALONE = ("README.md", "own-script.md", "preferences.md", "pretraining.md")
_FIRST = ("first-model.md", "training.md")
_GENERATED = ("reference.md", "codes.md")


def install(folder: Path) -> Path:
    """Returns the `bin` of a new environment that has only the wheel, its needs and TRL."""
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    pip = [str(folder / "bin/pip"), "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", str(folder), str(ROOT)], check=True)
    pinned = [*pip, "install", "--constraint", str(ROOT / "constraints.txt")]
    subprocess.run([*pinned, "torch"], check=True)
    subprocess.run([*pinned, f"{next(folder.glob('*.whl'))}[lora,plot]", "trl"], check=True)
    return folder / "bin"


def workplace(folder: Path) -> Path:
    """Returns a folder with the files of a clone that the pages name, but without its code."""
    if not folder.exists():
        for name in ("accelerate_configs", "examples"):
            shutil.copytree(ROOT / name, folder / name)
        shutil.copy(ROOT / "README.md", folder)
        materials.python_topics(folder / "data.txt")
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", nargs="*", help="their file names; by default all")
    parser.add_argument("--environment", type=Path, help="the `bin` of one that is installed")
    args = parser.parse_args()
    pages = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
    with tempfile.TemporaryDirectory() as scratch:
        programs = args.environment or install(Path(scratch, "environment"))
        variables = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}", "PYTHONPATH": ""}
        for name in args.pages or dict.fromkeys([*_FIRST, *pages]):
            folder = workplace(Path(scratch, name if name in _ALONE else "manual"))
            text = "" if name in _GENERATED else pages[name].read_text()
            for block in re.findall(r"^```sh\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
                print(f"\n=== {name}\n{block}---", flush=True)
                if subprocess.run(["bash", "-ec", block], cwd=folder, env=variables).returncode:
                    sys.exit(f"that block of {name} has failed")


if __name__ == "__main__":
    main()
