//! `tidemill user`.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use clap::ValueEnum;
use tidemill_core::validate_name_segment;
use tidemill_service::{
    config::ConfigFile,
    flags::SecurityDirArgs,
    users::{Role, USERS_FILE, User, generate_password, read_users, update_users},
};

use crate::terminal::format_table;

const MIN_PASSWORD_LENGTH: usize = 8;

#[derive(clap::Subcommand)]
pub enum UserCommand {
    /// Adds a user and prints its generated password
    #[command(
        after_help = "Examples:\n  tidemill user add ada --role admin\n  tidemill user add plug --role device --topic 'tele/plug/#'"
    )]
    Add(AddUserArgs),

    /// Lists the users and their roles
    #[command(after_help = "Example:\n  tidemill user list")]
    List(SecurityDirArgs),

    /// Removes a user; running services disconnect it within one second
    #[command(after_help = "Example:\n  tidemill user remove plug")]
    Remove {
        /// The user's name
        name: String,
        #[command(flatten)]
        security_directory: SecurityDirArgs,
    },
}

#[derive(clap::Args)]
pub struct AddUserArgs {
    /// The user's name, which may contain ASCII letters, digits, hyphens, underscores and periods
    name: String,

    /// The role, which determines the user's permissions
    #[arg(long, value_enum)]
    role: Role,

    /// Restrict an edge or device to writing to this site [default: any site]
    #[arg(long)]
    site: Option<String>,

    /// A topic filter within which a device may publish and subscribe; repeatable
    #[arg(long = "topic", value_name = "FILTER")]
    topic_filters: Vec<String>,

    /// Read the password from this file, which may be /dev/stdin, instead of generating one
    #[arg(long, value_name = "FILE")]
    password_file: Option<PathBuf>,

    #[command(flatten)]
    security_directory: SecurityDirArgs,
}

impl UserCommand {
    pub fn run(self, config: &ConfigFile) -> anyhow::Result<()> {
        let output = match self {
            UserCommand::Add(args) => args.run(config)?,
            UserCommand::List(security_directory) => format_users(&security_directory.resolve(config)?)?,
            UserCommand::Remove { name, security_directory } => {
                let security_directory = security_directory.resolve(config)?;
                remove_user(&security_directory, &name)?;
                format!("Removed {name} from {}.\n", security_directory.join(USERS_FILE).display())
            }
        };
        // A closed pipe is an error here, because the output may hold the only copy of a password.
        Ok(write!(io::stdout(), "{output}")?)
    }
}

impl AddUserArgs {
    /// Adds the user and returns the text to print.
    fn run(self, config: &ConfigFile) -> anyhow::Result<String> {
        let password =
            self.password_file.as_deref().map_or_else(|| Ok(generate_password()), read_password)?;
        let security_directory = self.security_directory.resolve(config)?;
        let user = User::new(self.role, self.site, self.topic_filters, &password)?;
        add_user(&security_directory, &self.name, user)?;
        let summary = format!("Added {} to {}.", self.name, security_directory.join(USERS_FILE).display());
        Ok(match self.password_file {
            Some(_) => format!("{summary}\n"),
            None => format!("{summary} Its password is not shown again:\n{password}\n"),
        })
    }
}

fn format_users(security_directory: &Path) -> anyhow::Result<String> {
    let rows = read_users(security_directory)?.into_iter().map(|(name, user)| {
        let role = user.role.to_possible_value().map(|role| role.get_name().to_owned());
        vec![name, role.unwrap_or_default(), user.site.unwrap_or_default(), user.topics.join(" ")]
    });
    Ok(format_table(&["NAME", "ROLE", "SITE", "TOPICS"], rows, "There are no users."))
}

fn read_password(path: &Path) -> anyhow::Result<String> {
    let contents = fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    let password = contents.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
    ensure!(
        password.chars().count() >= MIN_PASSWORD_LENGTH,
        "the password in {} must have at least {MIN_PASSWORD_LENGTH} characters",
        path.display()
    );
    Ok(password.to_owned())
}

/// Validates `user` and adds it to the users file. Fails if `name` exists.
pub fn add_user(security_directory: &Path, name: &str, user: User) -> anyhow::Result<()> {
    validate_user(name, &user)?;
    update_users(security_directory, |users| {
        ensure!(
            !users.contains_key(name),
            "user {name} already exists; remove it first with `tidemill user remove {name}`"
        );
        users.insert(name.to_owned(), user);
        Ok(())
    })
}

pub fn remove_user(security_directory: &Path, name: &str) -> anyhow::Result<()> {
    update_users(security_directory, |users| {
        users.remove(name).map(drop).with_context(|| format!("there is no user {name:?}"))
    })
}

pub fn validate_user_name(name: &str) -> anyhow::Result<()> {
    // The name is used without escaping in topics, URLs and cookies.
    let is_allowed = |character: char| character.is_ascii_alphanumeric() || "-_.".contains(character);
    ensure!(
        name.chars().all(is_allowed) && validate_name_segment(name).is_ok(),
        "invalid user name {name:?}: use only the letters a to z, digits, and - _ ."
    );
    Ok(())
}

fn validate_user(name: &str, user: &User) -> anyhow::Result<()> {
    validate_user_name(name)?;
    if let Some(site) = &user.site {
        ensure!(matches!(user.role, Role::Edge | Role::Device), "--site requires the role edge or device");
        validate_name_segment(site).with_context(|| format!("--site {site:?}"))?;
    }
    for filter in &user.topics {
        ensure!(user.role == Role::Device, "--topic requires the role device");
        ensure!(
            tidemill_broker::is_device_filter(filter),
            "--topic {filter:?} must be a topic filter whose first level is a name other than tidemill"
        );
    }
    Ok(())
}
