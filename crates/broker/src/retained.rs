//! The retained messages. They are served from memory, and their changes are saved in the background.

use std::{
    collections::{BTreeMap, HashSet},
    ops::Bound,
    sync::Arc,
};

use tidemill_service::{Counter, Telemetry};

use crate::{
    adapter::matches_filter,
    message::{MAX_RETAINED_BYTES, Message},
    persistence::{Flusher, Tables, decode_retained_messages, write_retained_changes},
    topics::TopicFilter,
};

pub(crate) struct RetainedStore {
    messages: BTreeMap<String, Arc<Message>>,
    total_bytes: usize,
    dirty_topics: HashSet<String>,
    pub flusher: Flusher,
    pub unretained_messages: Counter,
}

impl RetainedStore {
    pub fn new(flusher: Flusher, tables: Tables, telemetry: &Telemetry) -> RetainedStore {
        let messages = BTreeMap::from_iter(
            decode_retained_messages(tables).map(|message| (message.topic.clone(), Arc::new(message))),
        );
        RetainedStore {
            total_bytes: messages.values().map(|message| message.size_bytes()).sum(),
            messages,
            dirty_topics: HashSet::new(),
            flusher,
            unretained_messages: telemetry.register_counter(
                "unretained_messages",
                "Messages not retained because the size limit for retained messages was reached",
            ),
        }
    }

    /// Replaces the retained message of `message.topic`. An empty payload only clears the topic.
    pub fn set_message(&mut self, message: &Arc<Message>) {
        let previous = self.messages.remove(&message.topic);
        self.total_bytes -= previous.as_ref().map_or(0, |previous| previous.size_bytes());
        let is_stored =
            !message.payload.is_empty() && self.total_bytes + message.size_bytes() <= MAX_RETAINED_BYTES;
        if is_stored {
            self.total_bytes += message.size_bytes();
            self.messages.insert(message.topic.clone(), message.clone());
        } else if !message.payload.is_empty() {
            self.unretained_messages.inc();
        }
        if is_stored || previous.is_some() {
            self.dirty_topics.insert(message.topic.clone());
        }
    }

    pub fn find_messages<'a>(&'a self, filter: TopicFilter<'a>) -> impl Iterator<Item = &'a Arc<Message>> {
        let prefix = filter.literal_prefix();
        self.messages
            .range::<str, _>((Bound::Included(prefix), Bound::Unbounded))
            .take_while(move |(topic, _)| topic.starts_with(prefix))
            .filter(move |(topic, _)| matches_filter(topic, filter.pattern))
            .map(|(_, message)| message)
    }

    /// Starts writing the dirty topics. The previous write must have ended.
    pub fn start_write(&mut self) {
        if self.flusher.needs_complete_state() {
            self.dirty_topics.extend(self.messages.keys().cloned());
        } else if self.dirty_topics.is_empty() {
            return;
        }
        let attach_message = |topic: String| {
            let message = self.messages.get(&topic).cloned();
            (topic, message)
        };
        let changes = self.dirty_topics.drain().map(attach_message).collect();
        self.flusher.start_write(move |connection, clock| write_retained_changes(connection, changes, clock));
    }
}
