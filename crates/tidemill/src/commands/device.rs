//! `tidemill device`.

use tidemill_admin::{Actor, ChangeOwnership, OwnershipChange};
use tidemill_runtime::Clock;
use tidemill_service::config::ConfigFile;

use crate::{
    args::StorageArgs,
    commands::user::validate_user_name,
    terminal::{format_table, print_line},
};

#[derive(clap::Subcommand)]
pub enum DeviceCommand {
    /// Lists the login that owns each device, and the logins with which it is shared
    #[command(after_help = "Example:\n  tidemill device list")]
    List(StorageArgs),

    /// Lets a login write to a device that is not its own, or to all devices of a site
    #[command(after_help = "Example:\n  tidemill device share lab/fridge plug")]
    Share(GrantArgs),

    /// Withdraws a share
    #[command(after_help = "Example:\n  tidemill device unshare lab/fridge plug")]
    Unshare(GrantArgs),

    /// Makes a login the owner of a device, or of the owned devices of a site, in place of the present owner
    #[command(after_help = "Example:\n  tidemill device hand-over lab new-pi --from old-pi")]
    HandOver {
        #[command(flatten)]
        grant: GrantArgs,
        /// Hand over only the devices that this login owns
        #[arg(long = "from", value_name = "LOGIN")]
        previous_owner: Option<String>,
    },
}

#[derive(clap::Args)]
pub struct GrantArgs {
    /// A site/device, or a site
    target: String,
    /// The name of an edge or device user
    login: String,
    #[command(flatten)]
    storage: StorageArgs,
}

impl DeviceCommand {
    pub async fn run(self, config: &ConfigFile, clock: Clock) -> anyhow::Result<()> {
        let (GrantArgs { target, login, storage }, change, relation) = match self {
            DeviceCommand::List(storage) => return print_grants(&storage, config, clock).await,
            DeviceCommand::Share(grant) => (grant, OwnershipChange::Share, "is shared with"),
            DeviceCommand::Unshare(grant) => (grant, OwnershipChange::Unshare, "is no longer shared with"),
            DeviceCommand::HandOver { grant, previous_owner } => {
                (grant, OwnershipChange::HandOver { previous_owner }, "belongs to")
            }
        };
        validate_user_name(&login)?;
        let admits_rejects = change != OwnershipChange::Unshare;
        let target = target.trim_end_matches('/').to_owned();
        let operation = ChangeOwnership { target, login: login.clone(), change };
        for name in storage.open_admin(config, clock)?.execute(&Actor::CommandLine, operation).await? {
            print_line(&format!("{name} {relation} {login}."))?;
        }
        if admits_rejects {
            print_line("`tidemill rejects retry --all` stores what was rejected until now.")?;
        }
        Ok(())
    }
}

async fn print_grants(storage: &StorageArgs, config: &ConfigFile, clock: Clock) -> anyhow::Result<()> {
    let grants_by_name = storage.open_storage(config, clock)?.ownership().list_grants("").await?;
    let rows = grants_by_name.into_iter().map(|(name, grants)| {
        vec![name, grants.owner.unwrap_or_default(), Vec::from_iter(grants.shared_with).join(" ")]
    });
    print_line(&format_table(&["DEVICE", "OWNER", "SHARED WITH"], rows, "No login has written to a device."))
}
