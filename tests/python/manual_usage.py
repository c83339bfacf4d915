"""Checks the commands and flags in the manual against the output of --help."""

import re
import subprocess
from collections.abc import Iterator
from functools import cache
from itertools import takewhile
from pathlib import Path

from manual_text import PAGES, list_block_commands, list_code_spans
from shell import Shell
from support import CLEAN_ENVIRONMENT


@cache
def parse_help(*command: str) -> tuple[set[str], set[str], str]:
    """Returns the subcommands, flags and help text of `command`, which starts with a binary's path."""
    text = subprocess.check_output([*command, "--help"], text=True, env=CLEAN_ENVIRONMENT)
    listed = takewhile(bool, text.partition("Commands:\n")[2].splitlines())
    flags = re.findall(r"^ +(?:(-\w), )?(--[\w-]+)|\[alias: (--[\w-]+)", text, re.MULTILINE)
    return (
        {line.split()[0] for line in listed} - {"help"},
        {flag for spellings in flags for flag in spellings},
        text,
    )


def list_commands(*command: str) -> Iterator[tuple[str, ...]]:
    yield command
    for name in parse_help(*command)[0]:
        yield from list_commands(*command, name)


def parse_invocation(command: str) -> list[str]:
    """Returns the words of a Tidemill command without its sudo, cargo or compose prefix, or else []."""
    command = command.replace("cargo run --release --", "tidemill")
    wrapper = r"sudo (?:-u \S+ )?|.*docker compose run (?:--rm |-T |-v \S+ )*"
    match = re.match(rf"(?:{wrapper})?(tidemill(?:-edge)? [^|>)#]*)", " ".join(command.split()))
    return [word for word in match[1].split() if word != "…"] if match else []


def find_usage_error(binary_directory: Path, words: list[str]) -> str | None:
    command = [str(binary_directory / words[0])]
    remaining_words = iter(words[1:])
    for word in remaining_words:
        subcommands, flags, text = parse_help(*command)
        if word in subcommands:
            command.append(word)
        elif re.match(r"--?[a-z]", word):
            flag = word.partition("=")[0]
            if flag not in flags:
                return f"{' '.join(command)} has no flag {flag}"
            if f" {word} <" in text:
                next(remaining_words, None)
        elif subcommands or "\nArguments:" not in text:
            return f"{' '.join(command)} does not take {word}"
        elif command[-1] == "query" and word == words[2] and f"- {word}:" not in text:
            return f"tidemill query has no query type {word}"
    return None


def check_commands_match_help(shell: Shell) -> None:
    tidemill = str(shell.binary_directory / "tidemill")
    code_snippets = [
        (page, text) for page in PAGES for text in list_block_commands(page) + list_code_spans(page)
    ]
    invocations = [(page, words) for page, text in code_snippets if (words := parse_invocation(text))]
    errors = [
        f"{page}: {error}"
        for page, words in invocations
        if (error := find_usage_error(shell.binary_directory, words))
    ]
    assert len(invocations) > 80, len(invocations)
    for invalid_arguments in [
        "up --brikd x",
        "user ad",
        "status now",
        "query bin",
        "--config x edge enroll pi --role",
    ]:
        assert find_usage_error(shell.binary_directory, ["tidemill", *invalid_arguments.split()]), (
            invalid_arguments
        )

    # These two pages document the flags of the test tools.
    known_flags = {flag for command in list_commands(tidemill) for flag in parse_help(*command)[1]}
    for page in PAGES.keys() - {"testing", "performance"}:
        standalone_flags = [text.split()[0] for text in list_code_spans(page) if text.startswith("--")]
        errors += [f"{page}: no command has {flag}" for flag in standalone_flags if flag not in known_flags]
    listed = " ".join(list_code_spans("commands")).split()
    errors += [f"commands: {name} is not listed" for name in parse_help(tidemill)[0] if name not in listed]
    assert not errors, "\n".join(errors)
