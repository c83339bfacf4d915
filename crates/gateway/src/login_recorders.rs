//! Attributes each column to the login that sent it, and keeps one login from changing another's device state.
//!
//! The writers decide what a login may store, because only they know the edges' devices and the admin's grants.
//! But a rejected message must not open an event, set a label or start a gap that a later, legitimate message
//! would carry into the store. So a device's state belongs to the first login that feeds it. Any other login gets
//! a recorder of its own for that device, whose output the writers accept only if an admin has allowed it.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    iter::once,
    mem::take,
    sync::Arc,
};

use tidemill_bus::Readings;
use tidemill_core::{Attribution, DurationMs, Publisher, Timestamp, get_device_key};
use tidemill_service::users::{Role, UserRegistry};

use crate::{
    recorder::Recorder,
    state_keys,
    update::{Availability, DeviceUpdate, MappingResult},
};

/// The state entries of one recorder, by their key.
pub(crate) type StateEntries = BTreeMap<String, Vec<u8>>;
type RecorderFactory = Box<dyn Fn(&StateEntries) -> Recorder + Send>;

/// What one login has sent for devices that are not its own.
struct ForeignRecorder {
    recorder: Recorder,
    /// The attribution of each device that the login has addressed since the last commit.
    attributions: HashMap<String, Arc<Attribution>>,
}

impl ForeignRecorder {
    fn new(mut recorder: Recorder, primary: &Recorder) -> ForeignRecorder {
        recorder.server_clock = primary.server_clock.clone();
        recorder.evict_silent_devices();
        ForeignRecorder { recorder, attributions: HashMap::new() }
    }
}

pub(crate) struct LoginRecorders {
    primary: Recorder,
    /// The login to which each device of `primary` belongs, if any does.
    owners: HashMap<String, Arc<Attribution>>,
    foreign: BTreeMap<Publisher, ForeignRecorder>,
    create_recorder: RecorderFactory,
    users: Option<UserRegistry>,
    /// Output that has been taken from the recorders and attributed.
    attributed: Readings,
}

/// Returns whether a device login other than `publisher` has the name of the device `<site>/<device>`.
pub(crate) fn is_reserved(users: Option<&UserRegistry>, device_key: &str, publisher: &Publisher) -> bool {
    let Some((site, device)) = device_key.split_once('/').filter(|(_, device)| *device != publisher.login)
    else {
        return false;
    };
    users.and_then(|users| users.find_user(device)).is_some_and(|login| {
        login.user.role == Role::Device && login.user.site.is_none_or(|login_site| login_site == site)
    })
}

fn format_foreign_prefix(Publisher { login, site }: &Publisher) -> String {
    format!("{}{login}/{}#", state_keys::FOREIGN_PREFIX, site.as_deref().unwrap_or_default())
}

/// Reverses [`format_foreign_prefix`], and also returns the rest of `key`.
fn parse_foreign_key(key: &str) -> Option<(Publisher, &str)> {
    let (publisher, inner_key) = key.strip_prefix(state_keys::FOREIGN_PREFIX)?.split_once('#')?;
    let (login, site) = publisher.split_once('/')?;
    Some((
        Publisher { login: login.to_owned(), site: (!site.is_empty()).then(|| site.to_owned()) },
        inner_key,
    ))
}

fn format_device_key(update: &DeviceUpdate) -> Option<String> {
    Some(format!("{}/{}", update.site, update.device.as_ref()?))
}

impl LoginRecorders {
    /// Restores the recorders from the outbox's `state`. `users` is `None` on a third-party broker.
    pub fn new(
        state: &StateEntries,
        users: Option<UserRegistry>,
        create_recorder: impl Fn(&StateEntries) -> Recorder + Send + 'static,
    ) -> LoginRecorders {
        let primary = create_recorder(state);
        let mut owners = HashMap::new();
        let mut attributed = Readings::default();
        let mut foreign_states: BTreeMap<Publisher, StateEntries> = BTreeMap::new();
        for (key, value) in state {
            if let Some((publisher, inner_key)) = parse_foreign_key(key) {
                foreign_states.entry(publisher).or_default().insert(inner_key.to_owned(), value.clone());
            } else if let Some(device_key) = key.strip_prefix(state_keys::OWNER_PREFIX) {
                match serde_json::from_slice(value) {
                    Ok(publisher) if primary.has_device(device_key) => {
                        owners.insert(device_key.to_owned(), Arc::new(Attribution::new(publisher)));
                    }
                    _ => attributed.state_updates.push((key.clone(), None)),
                }
            }
        }
        let restore_foreign =
            |(publisher, state)| (publisher, ForeignRecorder::new(create_recorder(&state), &primary));
        let foreign = foreign_states.into_iter().map(restore_foreign).collect();
        LoginRecorders {
            primary,
            owners,
            foreign,
            create_recorder: Box::new(create_recorder),
            users,
            attributed,
        }
    }

    /// See [`crate::server_clock::ServerClock::running_time`].
    pub fn get_running_time(&self) -> DurationMs {
        self.primary.server_clock.running_time()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Recorder> {
        once(&self.primary).chain(self.foreign.values().map(|foreign| &foreign.recorder))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Recorder> {
        once(&mut self.primary).chain(self.foreign.values_mut().map(|foreign| &mut foreign.recorder))
    }

    /// Returns the recorders in which `login` has state for `device_key`. Without a login, that is all of them.
    pub fn select_recorders(&mut self, device_key: &str, login: Option<&str>) -> Vec<&mut Recorder> {
        let is_selected = |publisher: &Publisher| login.is_none_or(|login| login == publisher.login);
        let has_primary =
            self.owners.get(device_key).map_or(login.is_none(), |owner| is_selected(&owner.publisher));
        let foreign = self.foreign.iter_mut().filter(|(publisher, _)| is_selected(publisher));
        foreign
            .map(|(_, foreign)| &mut foreign.recorder)
            .chain(has_primary.then_some(&mut self.primary))
            .collect()
    }

    /// As [`Recorder::record_updates`], for a message that `publisher` sent on `topic`.
    pub fn record_updates(
        &mut self,
        result: &mut MappingResult,
        received_at: Timestamp,
        topic: &str,
        publisher: Option<&Publisher>,
    ) {
        match publisher {
            Some(publisher) => self.record_login_updates(result, received_at, topic, publisher),
            None if self.owners.is_empty() => self.primary.record_updates(result, received_at),
            None => self.record_unrestricted_updates(result, received_at),
        }
    }

    /// Returns the attributed records and the state changes since the previous call.
    pub fn take_readings(&mut self) -> Readings {
        self.attribute_primary_output(&HashSet::new());
        for (publisher, foreign) in &mut self.foreign {
            let attributions = take(&mut foreign.attributions);
            // A gap marker or an off delay has no message. It must not claim a device.
            let default = Arc::new(Attribution { is_reserved: true, ..Attribution::new(publisher.clone()) });
            let mut readings = foreign.recorder.take_readings();
            for (key, _) in &mut readings.state_updates {
                key.insert_str(0, &format_foreign_prefix(publisher));
            }
            append_attributed(&mut self.attributed, readings, |device_key| {
                Some(attributions.get(device_key).unwrap_or(&default).clone())
            });
        }
        self.foreign.retain(|_, foreign| foreign.recorder.list_devices("").next().is_some());
        take(&mut self.attributed)
    }

    /// An admin or an anonymous client may write to any device, so its records must not share a column with the
    /// owner's, which the writers may reject.
    fn record_unrestricted_updates(&mut self, result: &mut MappingResult, received_at: Timestamp) {
        let device_keys = result.updates.iter().filter_map(format_device_key);
        let owned_devices = HashSet::from_iter(device_keys.filter(|key| self.owners.contains_key(key)));
        if owned_devices.is_empty() {
            return self.primary.record_updates(result, received_at);
        }
        self.primary.advance_time(received_at);
        self.attribute_primary_output(&HashSet::new());
        self.primary.record_updates(result, received_at);
        self.attribute_primary_output(&owned_devices);
    }

    fn record_login_updates(
        &mut self,
        result: &mut MappingResult,
        received_at: Timestamp,
        topic: &str,
        publisher: &Publisher,
    ) {
        let mut foreign_updates = Vec::new();
        let mut foreign_attributions = HashMap::new();
        let mut claimed_devices = HashSet::new();
        let mut updates = take(&mut result.updates);
        let site_updates = updates.iter().filter(|update| update.device.is_none());
        let expanded_updates =
            Vec::from_iter(site_updates.flat_map(|update| self.expand_site_update(update, publisher)));
        updates.extend(expanded_updates);
        for update in updates {
            let Some(device_key) = format_device_key(&update) else {
                foreign_updates.extend(self.foreign.contains_key(publisher).then_some(update));
                continue;
            };
            let owner = self.owners.get(&device_key).map(|owner| &owner.publisher);
            if owner == Some(publisher) {
                result.updates.push(update);
                continue;
            }
            // An account that is added again may have another site, and still owns its devices.
            let is_reserved = match owner {
                Some(owner) => owner.login != publisher.login,
                None => is_reserved(self.users.as_ref(), &device_key, publisher),
            };
            if !is_reserved && publisher.is_within_site(&device_key) {
                claimed_devices.insert(device_key);
                result.updates.push(update);
            } else {
                let foreign_topic = Some(topic.to_owned());
                let attribution = Attribution { publisher: publisher.clone(), is_reserved, foreign_topic };
                foreign_attributions.insert(device_key, Arc::new(attribution));
                foreign_updates.push(update);
            }
        }
        if claimed_devices.iter().any(|device_key| self.primary.has_device(device_key)) {
            self.attribute_primary_output(&HashSet::new());
        }
        self.primary.record_updates(result, received_at);
        for device_key in claimed_devices.into_iter().filter(|device_key| self.primary.has_device(device_key))
        {
            let state_key = format!("{}{device_key}", state_keys::OWNER_PREFIX);
            self.attributed.state_updates.push((state_key, serde_json::to_vec(publisher).ok()));
            self.owners.insert(device_key, Arc::new(Attribution::new(publisher.clone())));
        }
        if !foreign_updates.is_empty() {
            let create_foreign =
                || ForeignRecorder::new((self.create_recorder)(&StateEntries::new()), &self.primary);
            let foreign = self.foreign.entry(publisher.clone()).or_insert_with(create_foreign);
            foreign.attributions.extend(foreign_attributions);
            result.updates = foreign_updates;
            foreign.recorder.record_updates(result, received_at);
        }
    }

    /// Restricts a bridge's offline message, which addresses a whole site, to the devices that it owns or may claim.
    fn expand_site_update(&self, update: &DeviceUpdate, publisher: &Publisher) -> Vec<DeviceUpdate> {
        let Some(availability) = update.availability.filter(|availability| !availability.is_online) else {
            return Vec::new();
        };
        let prefix = format!("{}/", update.site);
        let is_own = |device_key: &&str| match self.owners.get(*device_key) {
            Some(owner) => owner.publisher == *publisher,
            None => {
                publisher.is_within_site(device_key)
                    && !is_reserved(self.users.as_ref(), device_key, publisher)
            }
        };
        let to_update = |device_key: &str| DeviceUpdate {
            device: Some(device_key[prefix.len()..].to_owned()),
            availability: Some(Availability { known_devices_only: true, ..availability }),
            site: update.site.clone(),
            ..DeviceUpdate::default()
        };
        self.primary.list_devices(&prefix).filter(is_own).map(to_update).collect()
    }

    /// Attributes each column of the primary recorder to its device's owner, except for `unrestricted_devices`.
    fn attribute_primary_output(&mut self, unrestricted_devices: &HashSet<String>) {
        append_attributed(&mut self.attributed, self.primary.take_readings(), |device_key| {
            self.owners.get(device_key).filter(|_| !unrestricted_devices.contains(device_key)).cloned()
        });
    }
}

fn append_attributed(
    output: &mut Readings,
    mut readings: Readings,
    get_attribution: impl Fn(&str) -> Option<Arc<Attribution>>,
) {
    for column in &mut readings.streams {
        column.attribution = get_attribution(get_device_key(column.series.as_str()));
    }
    for column in &mut readings.events {
        column.attribution = get_attribution(get_device_key(column.series.as_str()));
    }
    output.streams.append(&mut readings.streams);
    output.events.append(&mut readings.events);
    output.state_updates.append(&mut readings.state_updates);
}
