//! The retained JSON message on `tidemill/claim/<writer ID>`. Writers of different releases read each
//! other's claims, so the serialized names must not change.

use serde::{Deserialize, Serialize};
use tidemill_core::Timestamp;

/// The variants are in order of precedence.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum ElectionRole {
    /// The broker runs in the writer's process, so the writer never withdraws.
    #[serde(rename = "hosting")]
    Host,
    /// The writer has won the election.
    #[serde(rename = "holding")]
    Owner,
    #[serde(rename = "asking")]
    Candidate,
}

/// A writer's claim that the broker serves its store. Of two competing claims, the one that sorts first wins,
/// so the order of the fields is part of the protocol.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct OwnershipClaim {
    #[serde(rename = "standing")]
    pub role: ElectionRole,
    /// When the writer last became an owner, or else when it started.
    #[serde(rename = "since")]
    pub claimed_at: Timestamp,
    /// `None` in the claim of a host whose store has not responded yet.
    #[serde(rename = "store")]
    pub store_id: Option<String>,
    #[serde(rename = "store_name")]
    pub store_name: String,
    #[serde(rename = "process")]
    pub instance_name: String,
}

impl OwnershipClaim {
    /// Returns whether this claim is for a different store than `local_claim`. The store names are compared
    /// only if this claim has no store ID.
    pub fn competes_with(&self, local_claim: &OwnershipClaim) -> bool {
        if self.store_id.is_some() {
            self.store_id != local_claim.store_id
        } else {
            self.store_name != local_claim.store_name
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn claims_keep_their_released_json_encoding() {
        let cases = [
            (
                ElectionRole::Host,
                None,
                r#"{"standing":"hosting","since":5,"store":null,"store_name":"main","process":"host-42"}"#,
            ),
            (
                ElectionRole::Owner,
                Some("a1"),
                r#"{"standing":"holding","since":5,"store":"a1","store_name":"main","process":"host-42"}"#,
            ),
            (
                ElectionRole::Candidate,
                Some("a1"),
                r#"{"standing":"asking","since":5,"store":"a1","store_name":"main","process":"host-42"}"#,
            ),
        ];
        for (role, store_id, expected_json) in cases {
            let claim = OwnershipClaim {
                role,
                claimed_at: Timestamp::from_millis(5),
                store_id: store_id.map(str::to_owned),
                store_name: "main".to_owned(),
                instance_name: "host-42".to_owned(),
            };
            assert_eq!(serde_json::to_string(&claim).unwrap(), expected_json);
            assert_eq!(serde_json::from_str::<OwnershipClaim>(expected_json).unwrap(), claim);
        }
    }
}
