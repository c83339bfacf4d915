"""Checks the dependency rules between crates, and that no source files import each other in a cycle."""

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

PURE = {"core", "parsers", "policy", "wire"}
SERVICES = {"api", "broker", "bucket-writer", "edge", "gateway", "stream-writer"}
PROGRAMS = {"tidemill", "edge-cli", "tests"}

# The direct dependencies that each crate may have. It may also use whatever those may use.
ALLOWED_DEPENDENCIES: dict[str, set[str]] = {
    "core": set(),
    "parsers": {"core"},
    "policy": {"parsers"},
    "wire": {"core"},
    "runtime": {"core"},
    "sqlite": set(),
    "service": {"parsers", "runtime"},
    "bus": {"wire", "service", "sqlite"},
    "storage": {"policy", "runtime", "sqlite"},
    "query": {"storage"},
    "views": {"query"},
    "admin": {"query"},
    "reports": {"query"},
    "alerts": {"reports", "bus"},
    "writer": {"bus", "storage"},
    "stream-writer": {"writer", "views", "admin"},
    "bucket-writer": {"writer"},
    "edge": {"bus"},
    "gateway": {"bus"},
    "broker": {"wire", "service", "sqlite"},
    "api": {"alerts", "views", "admin"},
    "import-export": {"parsers", "runtime"},
    "simulator": {"service"},
}

# Third-party libraries that only these crates may use.
LIBRARY_OWNERS = {"mongodb": {"storage"}, "rumqttd": {"broker"}, "tinkerforge": {"edge"}}
IO_LIBRARIES = {"tokio", "rustix", "rusqlite", "tempfile"}

Module = tuple[str, ...]


def find_allowed_crates(crate: str) -> set[str]:
    direct = ALLOWED_DEPENDENCIES[crate]
    return direct.union(*map(find_allowed_crates, direct))


def check_dependencies(crate: str, dependencies: set[str]) -> Iterator[str]:
    if crate in PROGRAMS:
        return
    if crate not in ALLOWED_DEPENDENCIES:
        yield f"{crate} has no entry in ALLOWED_DEPENDENCIES"
        return
    allowed = find_allowed_crates(crate) - SERVICES
    for dependency in sorted(dependencies):
        is_forbidden = (
            (dependency.startswith("tidemill") and dependency.removeprefix("tidemill-") not in allowed)
            or crate not in LIBRARY_OWNERS.get(dependency, {crate})
            or (crate in PURE and dependency in IO_LIBRARIES)
        )
        if is_forbidden:
            yield f"{crate} must not depend on {dependency}"


def read_code(path: Path) -> str:
    """Returns the file without its comments and its trailing test module."""
    code = re.split(r"#\[cfg\(test\)\]\s*mod \w+ \{", path.read_text())[0]
    return re.sub(r"(?m)^\s*//.*", "", code)


def expand_use_tree(tree: str) -> list[Module]:
    """Expands `a::{b, c::{d, e}}` into the paths a::b, a::c::d and a::c::e."""
    while group := re.search(r"([\w:]*)\{([^{}]*)\}", tree):
        paths = [group[1] + item.strip() for item in group[2].split(",") if item.strip()]
        tree = tree[: group.start()] + ",".join(paths) + tree[group.end() :]
    return [tuple(path.split()[0].split("::")) for path in tree.split(",") if path.strip()]


class ModuleGraph:
    """The files of one crate. A re-export is followed to the file that defines the item."""

    def __init__(self, source_directory: Path) -> None:
        self.files: dict[Module, Path] = {}
        for path in sorted(source_directory.rglob("*.rs")):
            parts = path.relative_to(source_directory).with_suffix("").parts
            if "tests" not in parts:
                self.files[parts[:-1] if parts[-1] in {"lib", "main", "mod"} else parts] = path
        self.reexports = {
            (*module, path[-1]): (module, path)
            for module, file in self.files.items()
            for tree in re.findall(r"pub(?:\(\w+\))? use ([^;]+);", read_code(file))
            for path in expand_use_tree(tree)
        }

    def resolve_path(self, module: Module, path: Module) -> Module | None:
        """Returns the module that defines `path` as written in `module`, or None for another crate's item."""
        if path[0] not in {"crate", "super", "self"} and (*module, path[0]) not in self.files:
            return None
        for segment in path:
            if segment == "crate":
                module = ()
            elif segment == "super":
                module = module[:-1]
            elif (*module, segment) in self.files:
                module = (*module, segment)
            elif (*module, segment) in self.reexports:
                return self.resolve_path(*self.reexports[*module, segment])
            elif segment != "self":
                break
        return module

    def find_imports(self, module: Module) -> set[Module]:
        code = re.sub(r"pub(?:\(\w+\))? use [^;]+;", "", read_code(self.files[module]))
        paths = [path for tree in re.findall(r"\buse ([^;\"]+);", code) for path in expand_use_tree(tree)]
        body = re.sub(r"\buse [^;\"]+;", "", code)
        paths += [tuple(path.split("::")) for path in re.findall(r"(?<![\w:])\w+(?:::\w+)+", body)]
        targets = (self.resolve_path(module, path) for path in paths)
        return {target for target in targets if target is not None and target != module}

    def check_cycles(self) -> Iterator[str]:
        try:
            TopologicalSorter({module: self.find_imports(module) for module in self.files}).prepare()
        except CycleError as error:
            yield "import cycle: " + " -> ".join(str(self.files[module]) for module in error.args[1][::-1])


def main() -> None:
    command = ["cargo", "metadata", "--format-version=1", "--no-deps"]
    metadata = json.loads(subprocess.check_output(command))
    violations: list[str] = []
    for package in metadata["packages"]:
        dependencies = {entry["name"] for entry in package["dependencies"] if entry["kind"] is None}
        violations += check_dependencies(package["name"].removeprefix("tidemill-"), dependencies)
        directory = Path(package["manifest_path"]).parent.relative_to(metadata["workspace_root"])
        violations += ModuleGraph(directory / "src").check_cycles()
    sys.exit("\n".join(violations) or None)


if __name__ == "__main__":
    main()
