//! The settings of queues and mappers.

use std::time::Duration;

use mlx5_umr::map::MapperConfig;
use mlx5_umr::umr::QueueConfig;

use crate::argument::pointer;
use crate::error::Result;

/// The sizes of a queue or a mapper. Start from `mlx5_umr_config_default()`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Config {
    /// Pinned memory for the lists that do not fit a WQE: 16 bytes an entry in flight.
    pub staging_bytes: usize,
    /// The dedicated QP's send ring, in blocks of 64 bytes: at most 32,768.
    pub ring_blocks: u32,
    /// How long the dedicated QP may take to make room, or to drain after an error.
    pub timeout_ms: u32,
    /// The keys that a mapper's pool starts with.
    pub keys: u32,
    /// The entries in each of those keys.
    pub key_entries: u32,
    /// Not 0 to let peers invalidate a mapper's keys.
    pub remote_invalidation: u32,
}

/// The settings that a null `config` stands for.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5_umr_config_default() -> Config {
    let MapperConfig { queue, keys, key_entries, remote_invalidation, .. } = Default::default();
    Config {
        staging_bytes: queue.staging_bytes,
        ring_blocks: queue.ring_blocks,
        timeout_ms: queue.timeout.as_millis() as u32,
        keys: keys as u32,
        key_entries,
        remote_invalidation: remote_invalidation.into(),
    }
}

impl Config {
    /// # Safety
    ///
    /// `config` is null or may be read.
    pub(crate) unsafe fn read(config: *const Self) -> Result<MapperConfig> {
        if config.is_null() {
            return Ok(MapperConfig::default());
        }
        // SAFETY: the caller's promise.
        let config = unsafe { pointer("config", config)?.read() };
        let Self { staging_bytes, ring_blocks, key_entries, .. } = config;
        let timeout = Duration::from_millis(config.timeout_ms.into());
        Ok(MapperConfig {
            queue: QueueConfig { ring_blocks, staging_bytes, timeout, ..Default::default() },
            keys: config.keys as usize,
            key_entries,
            remote_invalidation: config.remote_invalidation != 0,
            ..Default::default()
        })
    }
}
