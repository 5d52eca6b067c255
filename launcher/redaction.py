"""Finding passwords and tokens in text, so that they are neither printed nor written down."""

import re
from collections.abc import Iterable, Iterator

HIDDEN = "***"

# pad_token and max_tokens are no secrets, so a token or a key counts only beside such a word.
_SERVICE = (
    "access|api|auth|bearer|bot|client|refresh|session|tracking|anthropic|aws|azure|clearml|comet"
    "|databricks|gh|github|gitlab|hf|hub|huggingface|kaggle|mlflow|neptune|openai|slack|wandb"
)
_SECRET_NAME = re.compile(
    rf"token|(.*_)?(({_SERVICE})_?(token|key)|(secret|private)_?key|passw(or)?d|secret)"
)
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])(?=(?P<name>[\w-]++)["']?(=|:[ \t]*)["']?(?P<value>[^\s"',}]{1,4096}))"""
)
# A Path collapses the two slashes. Digits before a slash are a port, and @sha256 names an image.
_PASSWORD = re.compile(
    r"(?<=\w:/)(/?+[^\s/:@]*+:)(?:[^\s/]{1,4096}|(?!\d+/)[^\s@]{1,256})(?=@(?!sha256:))"
)
_TOKEN_AS_USER = re.compile(r"(https?://?)[\w-]{20,}+(?=@)")
_IN_A_QUERY = re.compile(
    r"([?&](?:[\w-]*[_-])?(?:token|sig|signature|password|secret|api_?key)=)[^\s&\"']+",
    re.IGNORECASE,
)
_API_TOKEN = re.compile(r"\b(hf_|ghp_|sk-(?:[a-z0-9]{2,8}-){0,2})[A-Za-z0-9]{30,}[\w-]*")


def redact(text: str) -> str:
    """Hides what is a secret by its form: the credentials in a URL, and a service's token."""
    for pattern in (_PASSWORD, _TOKEN_AS_USER, _IN_A_QUERY, _API_TOKEN):
        text = pattern.sub(_without_the_secret, text)
    return text


def redact_assignments(text: str) -> str:
    """Also hides what is a secret by its name, as in `hub_token: x` or `WANDB_API_KEY=x`."""
    text = redact(text)
    for found in reversed(list(_ASSIGNMENT.finditer(text))):
        if is_secret(found["name"], found["value"]):
            text = text[: found.start("value")] + HIDDEN + text[found.end("value") :]
    return text


def redact_words(words: Iterable[str]) -> Iterator[str]:
    """Hides the secrets of a command line, where a value may be the word after its flag."""
    previous = ""
    for word in words:
        is_a_value = previous.startswith("-") and not word.startswith("--")
        yield HIDDEN if is_a_value and is_secret(previous, word) else redact_assignments(word)
        previous = word


def _without_the_secret(found: re.Match[str]) -> str:
    """Returns the match with its secret hidden. The first group is what comes before that."""
    is_a_variable = re.fullmatch(r"\$(\w+|\{\w+\})", found[0].removeprefix(found[1]))
    return found[0] if is_a_variable else found[1] + HIDDEN


def is_secret(name: str, value: str) -> bool:
    """Whether `value` is a secret, judging by its `name`.

    `--token true` only asks for the stored token, and `$HF_TOKEN` only says where one is.
    """
    is_literal = value.lower() not in ("", "true", "false", "none", "null") and value[0] not in "$`"
    return is_literal and bool(_SECRET_NAME.fullmatch(name.strip("-").replace("-", "_").lower()))
