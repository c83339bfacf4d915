//! Test support for both programs: lists the parts of a command line that scripts depend on.

use clap::{Arg, ArgAction, Command};

/// Lists `command` and its subcommands with their arguments. Help text and value placeholders are omitted,
/// since they may change between releases.
pub fn describe_command_tree(command: &Command) -> String {
    command.clone().debug_assert();
    let mut lines = Vec::new();
    append_command(command, command.get_name(), &mut lines);
    lines.join("\n")
}

fn append_command(command: &Command, path: &str, lines: &mut Vec<String>) {
    let aliases: String = command.get_all_aliases().map(|alias| format!(" alias={alias}")).collect();
    lines.push(format!("{path}{aliases}"));
    // The order of positional arguments is significant; that of flags is not.
    let mut flags: Vec<_> = command.get_arguments().filter(|argument| !argument.is_positional()).collect();
    flags.sort_by_key(|flag| flag.get_long());
    for argument in command.get_positionals().chain(flags) {
        lines.push(format!("    {}", describe_argument(command, argument)));
    }
    for subcommand in command.get_subcommands() {
        append_command(subcommand, &format!("{path} {}", subcommand.get_name()), lines);
    }
}

fn format_argument_name(argument: &Arg) -> String {
    argument.get_long().map_or("(positional)".to_owned(), |long| format!("--{long}"))
}

fn describe_argument(command: &Command, argument: &Arg) -> String {
    let mut attributes = vec![format_argument_name(argument)];
    let short_flags =
        argument.get_short().into_iter().chain(argument.get_all_short_aliases().unwrap_or_default());
    attributes.extend(short_flags.map(|short| format!("-{short}")));
    attributes
        .extend(argument.get_all_aliases().into_iter().flatten().map(|alias| format!("alias=--{alias}")));
    let properties = [
        ("switch", !argument.get_action().takes_values()),
        ("repeatable", matches!(argument.get_action(), ArgAction::Append)),
        ("required", argument.is_required_set()),
        ("global", argument.is_global_set()),
        ("hyphen-values", argument.is_allow_hyphen_values_set()),
        ("secret", argument.is_hide_env_values_set()),
    ];
    attributes.extend(properties.into_iter().filter(|(_, is_set)| *is_set).map(|(name, _)| name.to_owned()));
    attributes.extend(argument.get_env().map(|variable| format!("env={}", variable.display())));
    attributes.extend(argument.get_value_delimiter().map(|delimiter| format!("delimiter={delimiter}")));
    attributes
        .extend(argument.get_default_values().iter().map(|value| format!("default={}", value.display())));
    let possible_values = argument.get_possible_values();
    if argument.get_action().takes_values() && !possible_values.is_empty() {
        let names: Vec<_> = possible_values.iter().flat_map(|value| value.get_name_and_aliases()).collect();
        attributes.push(format!("values={}", names.join("|")));
    }
    let conflicts = command.get_arg_conflicts_with(argument);
    attributes
        .extend(conflicts.into_iter().map(|other| format!("conflicts={}", format_argument_name(other))));
    attributes.join(" ")
}
