//! A mapper's settings and counters.

use std::time::Duration;

use super::Format;
use crate::umr::{QueueConfig, QueueStats};

/// A mapper's settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MapperConfig {
    /// The dedicated queue.
    pub queue: QueueConfig,
    /// The KLM keys that the pool starts with and keeps.
    pub keys: usize,
    /// The entries in each of those keys.
    pub key_entries: u32,
    /// Lets peers invalidate the mapper's keys: see
    /// [`peer_invalidated`](super::Mapper::peer_invalidated).
    pub remote_invalidation: bool,
    /// Puts invalidations off, to batch them. Without it each unmap posts one at once.
    pub lazy: Option<Lazy>,
}

impl Default for MapperConfig {
    /// 64 keys of 512 entries, strict invalidation, and none by peers.
    fn default() -> Self {
        let queue = QueueConfig::default();
        Self { queue, keys: 64, key_entries: 512, remote_invalidation: false, lazy: None }
    }
}

/// The bounds of lazy invalidation: reaching any of them flushes.
///
/// Until then an unmapped rkey still works, and the mapper holds its buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lazy {
    /// Mappings that wait.
    pub max_count: usize,
    /// Their bytes.
    pub max_bytes: u64,
    /// The age of the oldest. With no thread of its own, the mapper sees it at the next unmap or
    /// [`reap`](super::Mapper::reap).
    pub max_age: Duration,
}

/// What a mapper has done, and what it holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    pub(super) formats: [u64; 6],
    /// Mappings that took a key of keys.
    pub nested: u64,
    /// Maps refused for want of a key.
    pub exhaustions: u64,
    /// Times that a key's tag came round to 0, so that an old rkey may be valid again.
    pub tag_wraps: u64,
    /// Bytes that are unmapped, but whose invalidation is not confirmed yet.
    pub dirty_bytes: u64,
    /// Bytes of dropped mappings that await their invalidation, and bytes leaked for good.
    pub quarantined_bytes: u64,
    /// The dedicated queue's figures. `emergency_uses` takes in the data QPs' too.
    pub queue: QueueStats,
}

impl Counters {
    /// The mappings made in this format. For [`Format::Bounce`] that is the bounce count.
    pub fn mapped_as(&self, format: Format) -> u64 {
        self.formats[format as usize]
    }
}
