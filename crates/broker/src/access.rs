//! Topic authorization: which topics each role may publish and subscribe to.
//!
//! Publishing an ack makes a source delete its readings, joining a writers' `$share` group diverts batches
//! from the writers, and publishing an ownership claim can fence the writers. Among authenticated users, only
//! writers may do any of these.

use std::sync::Arc;

use tidemill_core::Publisher;
use tidemill_service::users::{Login, Role};
use tidemill_wire::topic::CLAIM_FILTER;

use crate::{
    adapter::matches_filter,
    topics::{TopicFilter, covers_filter},
};

const RESERVED_TOPIC_PREFIX: &str = "tidemill/";
const ALL_ACKS: &str = "tidemill/v1/ack/#";
const WRITER_GROUP_PREFIX: &str = "tidemill-";

/// Returns whether `filter` may be granted to a device. Shared filters are refused, and so are filters that
/// could match Tidemill's reserved topics, which includes any that start with a wildcard.
pub fn is_device_filter(filter: &str) -> bool {
    TopicFilter::parse(filter).is_some_and(|parsed| parsed.share_group.is_none())
        && !filter.starts_with(['+', '#'])
        && !filter.starts_with(RESERVED_TOPIC_PREFIX)
}

/// Returns the prefix of the client IDs of `login`, so that no user can take over or resume another user's session.
/// Any change of the account changes it.
pub(crate) fn format_session_namespace(login: Option<&Login>) -> String {
    format!("{}/", login.map(|login| login.sign_message("sessions").to_string()).unwrap_or_default())
}

#[derive(Debug, Clone)]
pub(crate) enum Permissions {
    /// An anonymous client on a loopback listener.
    Unrestricted,
    User {
        role: Role,
        /// Set for the roles that may write only to their own devices.
        publisher: Option<Arc<Publisher>>,
        publish_filters: Vec<String>,
        subscribe_filters: Vec<String>,
    },
}

impl Permissions {
    pub fn from_login(Login { name, user }: &Login) -> Permissions {
        let source = format!("{}/{name}", user.site.as_deref().unwrap_or("+"));
        let expand_templates = |templates: &[&str]| {
            templates
                .iter()
                .map(|template| format!("{RESERVED_TOPIC_PREFIX}{}", template.replace("SOURCE", &source)))
                .collect::<Vec<_>>()
        };
        let granted_filters = user.topics.iter().filter(|filter| is_device_filter(filter)).cloned();
        let (publish_filters, subscribe_filters) = match user.role {
            Role::Edge => (
                expand_templates(&["v1/stream/SOURCE", "v1/event/SOURCE", "status/source/SOURCE/#"]),
                expand_templates(&["v1/ack/SOURCE"]),
            ),
            Role::Device => (
                expand_templates(&["in/SOURCE/#", "lines/SOURCE"])
                    .into_iter()
                    .chain(granted_filters.clone())
                    .collect(),
                granted_filters.collect(),
            ),
            Role::Writer => (
                expand_templates(&[
                    "v1/ack/#",
                    "claim/#",
                    "status/stream-writer/#",
                    "status/bucket-writer/#",
                ]),
                expand_templates(&["v1/stream/#", "v1/event/#", "claim/#"]),
            ),
            Role::Api => (expand_templates(&["status/api/#", "alert/#"]), expand_templates(&["status/#"])),
            Role::Viewer | Role::Admin => (Vec::new(), Vec::new()),
        };
        let publisher = matches!(user.role, Role::Edge | Role::Device)
            .then(|| Arc::new(Publisher { login: name.clone(), site: user.site.clone() }));
        Permissions::User { role: user.role, publisher, publish_filters, subscribe_filters }
    }

    pub fn get_publisher(&self) -> Option<Arc<Publisher>> {
        match self {
            Permissions::Unrestricted => None,
            Permissions::User { publisher, .. } => publisher.clone(),
        }
    }

    pub fn can_publish(&self, topic: &str) -> bool {
        match self {
            Permissions::Unrestricted => true,
            Permissions::User { role: Role::Admin, .. } => {
                !matches_filter(topic, ALL_ACKS) && !matches_filter(topic, CLAIM_FILTER)
            }
            Permissions::User { publish_filters, .. } => {
                publish_filters.iter().any(|filter| matches_filter(topic, filter))
            }
        }
    }

    pub fn can_subscribe(&self, filter: TopicFilter) -> bool {
        let Permissions::User { role, subscribe_filters, .. } = self else { return true };
        match (role, filter.share_group) {
            (Role::Writer, _) => {}
            (_, Some(group)) if group.starts_with(WRITER_GROUP_PREFIX) => return false,
            // A member of a `$share` group diverts messages from the other members, so joining is not
            // read-only.
            (Role::Viewer, group) => return group.is_none(),
            (Role::Admin, _) => return true,
            _ => {}
        }
        subscribe_filters.iter().any(|allowed| covers_filter(allowed, filter.pattern))
    }
}
