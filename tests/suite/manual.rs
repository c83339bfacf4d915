//! Checks the documentation and the help texts: commands run, configurations are valid and links resolve.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use tempfile::TempDir;
use tidemill_tests::{find_binary, run_python_script};

use crate::server::{assert_contains, write_config};

/// A `[[report]]` is valid only if an SMTP server is configured.
const NOTIFY_TABLE: &str =
    "\n[notify]\nsmtp = 'smtp://localhost'\nfrom = 'a@example.com'\nto = ['b@example.com']";

/// Returns the path and the text of `README.md` and of each page in `docs/`.
fn read_pages() -> Vec<(PathBuf, String)> {
    let repository_root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    fs::read_dir(repository_root.join("docs"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .chain([repository_root.join("README.md")])
        .filter(|path| path.extension().is_some_and(|extension| extension == "md"))
        .map(|path| (path.clone(), fs::read_to_string(path).unwrap()))
        .collect()
}

/// Returns stdout followed by stderr, as an error if the command fails.
fn run_tidemill(arguments: &[&str]) -> Result<String, String> {
    let output = Command::new(find_binary("tidemill")).args(arguments).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    if output.status.success() { Ok(text) } else { Err(text) }
}

fn check_config(config_toml: &str) -> Result<String, String> {
    let directory = TempDir::new().unwrap();
    run_tidemill(&["config", "check", &write_config(directory.path(), config_toml)])
}

fn parse_subcommands(help: &str) -> impl Iterator<Item = &str> {
    let section = help.split("Commands:\n").nth(1).unwrap_or_default();
    section
        .lines()
        .take_while(|line| !line.is_empty())
        .filter_map(|line| line.strip_prefix("  ")?.split(' ').next())
        .filter(|name| !["", "help"].contains(name))
}

/// Returns the anchor that GitHub generates for a Markdown heading.
fn format_anchor(heading: &str) -> String {
    let title = heading.trim_start_matches('#').trim().to_lowercase();
    title
        .replace(|character: char| !character.is_alphanumeric() && !" -".contains(character), "")
        .replace(' ', "-")
}

#[test]
fn every_command_has_an_example_in_its_help() {
    let mut pending_commands = vec![String::new()];
    let mut commands_without_example = Vec::new();
    while let Some(command) = pending_commands.pop() {
        let help = run_tidemill(&Vec::from_iter(command.split_whitespace().chain(["--help"]))).unwrap();
        pending_commands.extend(parse_subcommands(&help).map(|subcommand| format!("{command} {subcommand}")));
        if !help.contains(":\n  tidemill ") {
            commands_without_example.push(command);
        }
    }
    assert!(commands_without_example.is_empty(), "no example in the help of {commands_without_example:?}");
}

#[test]
fn shell_completions_include_flags() {
    assert_contains(&run_tidemill(&["completions", "bash"]).unwrap(), "--outbox-limit");
}

#[test]
fn documented_configurations_are_valid() {
    let mut example_count = 0;
    for (path, text) in read_pages() {
        for example in text.split("```toml\n").skip(1).filter_map(|block| block.split("```").next()) {
            // A `*_file` key is valid only if its file exists.
            let mut config_toml =
                Vec::from_iter(example.lines().filter(|line| !line.contains("_file = "))).join("\n");
            if config_toml.contains("[[report]]") {
                config_toml += NOTIFY_TABLE;
            }
            check_config(&config_toml)
                .unwrap_or_else(|error| panic!("{}: {error}\n{config_toml}", path.display()));
            example_count += 1;
        }
    }
    assert!(example_count >= 5, "found only {example_count} TOML examples");
}

#[test]
fn parse_error_in_any_table_is_reported_with_its_line() {
    for config_toml in [
        "[devices.a]\nperiod = 'soon'",
        "[[alert]]\nabvoe = 3",
        "[[mapping]]\nhold = 7",
        "[[series]]\nmodle = 1",
    ] {
        assert_contains(&check_config(config_toml).unwrap_err(), "tidemill.toml, line 2: ");
    }
}

#[test]
fn documented_commands_behave_as_described() {
    let directory = TempDir::new().unwrap();
    let executable = find_binary("tidemill");
    let arguments = [executable.to_str().unwrap(), directory.path().to_str().unwrap()];
    run_python_script(directory.path(), "check_manual.py", &arguments);
}

#[test]
fn relative_links_resolve_to_existing_files_and_headings() {
    for (page_path, text) in read_pages() {
        let links = text.split("](").skip(1).filter_map(|remainder| remainder.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target_path =
                if file.is_empty() { page_path.clone() } else { page_path.with_file_name(file) };
            assert!(target_path.exists(), "{}: the file of {link} does not exist", page_path.display());
            if !anchor.is_empty() {
                let target_text = fs::read_to_string(&target_path).unwrap();
                let has_heading =
                    target_text.lines().any(|line| line.starts_with('#') && format_anchor(line) == anchor);
                assert!(has_heading, "{}: the heading of {link} does not exist", page_path.display());
            }
        }
    }
}
