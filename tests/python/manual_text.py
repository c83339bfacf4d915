"""Extracts sections, code blocks and commands from README.md and docs/."""

import re

from support import REPOSITORY_ROOT

PAGES = {
    path.stem: path.read_text()
    for path in [REPOSITORY_ROOT / "README.md", *REPOSITORY_ROOT.glob("docs/*.md")]
}
CODE_BLOCK_PATTERN = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)


def get_section(location: str) -> str:
    """`location` is a page name with an optional heading, such as `keeping#Backups`."""
    page, _, heading = location.partition("#")
    if not heading:
        return PAGES[page]
    match = re.search(rf"^#+ {re.escape(heading)}\n(.*?)(?=^##+ |\Z)", PAGES[page], re.DOTALL | re.MULTILINE)
    assert match, f"the manual has no section {location}"
    return match[1]


def list_code_blocks(location: str, language: str) -> list[str]:
    return [
        text
        for block_language, text in CODE_BLOCK_PATTERN.findall(get_section(location))
        if block_language == language
    ]


def list_block_commands(location: str) -> list[str]:
    lines = [
        line for text in list_code_blocks(location, "sh") for line in text.replace("\\\n", "").splitlines()
    ]
    lines += [
        line[2:]
        for text in list_code_blocks(location, "console")
        for line in text.splitlines()
        if line[:2] == "$ "
    ]
    return [line.strip() for line in lines if line.strip()]


def list_code_spans(location: str) -> list[str]:
    return re.findall(r"`([^`]+)`", CODE_BLOCK_PATTERN.sub("", get_section(location)))


def find_command(location: str, prefix: str) -> str:
    """Returns the first command at `location` that starts with `prefix`. Code blocks precede inline code."""
    commands = [
        command
        for command in list_block_commands(location) + list_code_spans(location)
        if command.startswith(prefix)
    ]
    assert commands, f"{location} shows no command that starts with {prefix}"
    return commands[0]
