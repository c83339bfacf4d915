//! The extension point through which another component persists messages before they are acknowledged.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use tidemill_core::Publisher;

/// A published message, as a [`PublishHook`] receives it.
#[derive(Debug, Clone)]
pub struct HookMessage {
    pub topic: String,
    pub payload: Bytes,
    /// The edge or device login of the connection that published it.
    pub publisher: Option<Arc<Publisher>>,
    /// Identifies the client and the packet ID of a QoS 1 or 2 message, also across restarts.
    pub receipt_key: Option<u64>,
    /// The client may have sent the message before. It has if the previous message with its `receipt_key` had the
    /// same content, and that key was not released since.
    pub is_duplicate: bool,
}

/// Receives the published messages that it selects, in addition to the subscribers.
pub trait PublishHook: Send + Sync {
    /// Returns whether the message must be passed to [`PublishHook::persist_messages`].
    ///
    /// The broker calls this for each message of a connection in publish order, so `payload` may change the
    /// result for later messages.
    fn matches_topic(&self, topic: &str, payload: &[u8], publisher: Option<&Publisher>) -> bool;

    /// Queues `messages` after those of earlier calls.
    ///
    /// With `wait_for_commit`, the future resolves only once the messages are on disk. It resolves to `false`
    /// if they will never be stored.
    fn persist_messages(&self, messages: Vec<HookMessage>, wait_for_commit: bool)
    -> BoxFuture<'static, bool>;

    /// Reports that the latest messages with these keys will not be resent. Some keys may be unknown.
    fn release_receipts(&self, _receipt_keys: &[u64]) {}
}

/// A hook that matches no topic.
impl PublishHook for () {
    fn matches_topic(&self, _topic: &str, _payload: &[u8], _publisher: Option<&Publisher>) -> bool {
        false
    }

    fn persist_messages(
        &self,
        _messages: Vec<HookMessage>,
        _wait_for_commit: bool,
    ) -> BoxFuture<'static, bool> {
        Box::pin(async { true })
    }
}
