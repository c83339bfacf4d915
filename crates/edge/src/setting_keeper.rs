//! Keeps a bricklet's settings through a power cycle, which resets them to their defaults.
//!
//! A configured value always applies. Any other setting belongs to whoever changes it, for example with Brick
//! Viewer: the edge remembers the value that it finds, and writes it back only after a loss of power.

use std::collections::BTreeMap;

use tinkerforge::{converting_receiver::BrickletTryRecvError, ip_connection::IpConnection};

use crate::{
    bricklets::SettingGroup,
    channel::{PendingResponse, RawValues},
};

/// Values by the key of their setting.
pub(crate) type SettingValues = BTreeMap<String, i64>;

struct GroupState {
    group: &'static SettingGroup,
    pending_response: Option<PendingResponse<RawValues>>,
    /// True from a power-up until the bricklet has reported the expected values.
    needs_restore: bool,
}

#[derive(Default)]
pub(crate) struct SettingKeeper {
    uid: String,
    groups: Vec<GroupState>,
    configured_values: SettingValues,
    /// The values that were last found, except defaults.
    pub remembered_values: SettingValues,
}

/// What [`SettingKeeper::poll`] did.
#[derive(Default)]
pub(crate) struct SettingChanges {
    /// The bricklet had a wrong setting, so its recent values are not valid.
    pub has_written_setting: bool,
    pub has_remembered_value: bool,
}

impl SettingKeeper {
    pub fn new(
        uid: &str,
        groups: &'static [SettingGroup],
        configured_values: SettingValues,
        remembered_values: SettingValues,
    ) -> SettingKeeper {
        let create_state = |group| GroupState { group, pending_response: None, needs_restore: false };
        let groups = groups.iter().map(create_state).collect();
        SettingKeeper { uid: uid.to_owned(), groups, configured_values, remembered_values }
    }

    /// Makes the next responses count as the result of a power-up.
    pub fn start_restore(&mut self) {
        self.groups.iter_mut().for_each(|state| state.needs_restore = true);
    }

    pub fn send_requests(&mut self, connection: &IpConnection) {
        for state in &mut self.groups {
            state.pending_response.get_or_insert_with(|| (state.group.get)(&self.uid, connection));
        }
    }

    pub fn has_pending_request(&self) -> bool {
        self.groups.iter().any(|state| state.pending_response.is_some())
    }

    /// Handles the responses that have arrived, and corrects the settings that differ from the expected ones.
    pub fn poll(&mut self, connection: &IpConnection) -> SettingChanges {
        let mut changes = SettingChanges::default();
        for state in &mut self.groups {
            let response = match state.pending_response.as_ref().map(|poll_response| poll_response()) {
                None | Some(Err(BrickletTryRecvError::QueueEmpty)) => continue,
                Some(response) => response,
            };
            state.pending_response = None;
            // An old firmware lacks some getters, and then has no such setting.
            let Ok(found_values) = response else { continue };
            let mut expected_values = found_values.clone();
            for (setting, value) in state.group.settings.iter().zip(&mut expected_values) {
                let remembered_value = self.remembered_values.get(setting.key).copied();
                let restored_value =
                    remembered_value.filter(|_| state.needs_restore && *value == setting.default);
                *value =
                    self.configured_values.get(setting.key).copied().or(restored_value).unwrap_or(*value);
                if *value != remembered_value.unwrap_or(setting.default) {
                    changes.has_remembered_value = true;
                    self.remembered_values.remove(setting.key);
                    self.remembered_values
                        .extend((*value != setting.default).then(|| (setting.key.to_owned(), *value)));
                }
            }
            if expected_values == found_values {
                state.needs_restore = false;
            } else {
                (state.group.set)(&self.uid, connection, &expected_values);
                changes.has_written_setting = true;
            }
        }
        changes
    }
}
