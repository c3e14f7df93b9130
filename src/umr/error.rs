//! Why a request was refused, or how it failed.

use crate::mtt;
use crate::wire::{Completion, Key, Mask, Mode};

/// Why a request was refused, or how it failed.
///
/// Only [`Failed`](Self::Failed), [`Unknown`](Self::Unknown) and [`Timeout`](Self::Timeout) speak
/// of a request that reached the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's message explains its fields")]
pub enum Error {
    /// The list breaks a rule of its format.
    #[error(transparent)]
    Table(#[from] mtt::Error),
    /// The kernel or firmware refused.
    #[cfg(feature = "std")]
    #[error(transparent)]
    Device(#[from] crate::device::Error),
    /// There is no room now; there will be once earlier requests complete.
    #[error("the queue is full: {needed} {what} needed, {free} free")]
    Full { what: &'static str, needed: usize, free: usize },
    /// One batch cannot hold the request, even on an idle queue.
    #[error("the request needs more {0} than the queue has: make the queue larger, or use `post`")]
    TooLarge(&'static str),
    /// A size or a value is past a limit of the device, the key or the queue.
    #[error("{what} is {value}, and the limit is {limit}")]
    Limit { what: &'static str, value: u64, limit: u64 },
    /// A size or an address is not a multiple of what it must be.
    #[error("{what} is {value}, which is not a positive multiple of {unit}")]
    Unaligned { what: &'static str, value: u64, unit: usize },
    /// A send ring has an impossible size.
    #[error("a send ring has a power of two of blocks from 4 to 32768, not {blocks}")]
    RingSize { blocks: usize },
    /// An MTT, a page size or a PD was to be written without the privilege.
    #[error(
        "only a privileged function may write MTTs or change a key's page size or PD: use KLM or \
         KSM, or a VFIO device"
    )]
    NotPrivileged,
    /// The device's capabilities forbid a UMR to change these fields.
    #[error("this device does not let a UMR change {0:?}")]
    Unchangeable(Mask),
    /// The device lacks a feature, or failed its probe.
    #[error("this device does not support {0}")]
    Unsupported(&'static str),
    /// The table is not of the key's mode.
    #[error("the table has {table} entries, but the key takes {key} entries")]
    WrongMode { table: Mode, key: Mode },
    /// The table's slots are not the size of the key's.
    #[error("the table has slots of 2^{table} bytes, and the key of 2^{key}")]
    WrongSlotSize { table: u8, key: u8 },
    /// The request needs a free key.
    #[error("key {0} is live: invalidate it first")]
    KeyLive(Key),
    /// The request needs a live key.
    #[error("key {0} is free: register it first")]
    KeyFree(Key),
    /// A key or a token belongs elsewhere.
    #[error("this {0} belongs to another device or queue")]
    Foreign(&'static str),
    /// The device refused this request, or an earlier one on its key or on a key below it.
    #[error("request on key {key} failed: {completion}")]
    Failed { key: Key, completion: Completion },
    /// The device may or may not have carried out the request.
    #[error("the queue lost track of the request: it may or may not have run")]
    Unknown,
    /// The deadline passed. The request may still run.
    #[error("the device did not answer before the deadline")]
    Timeout,
    /// The queue takes no more requests.
    #[error("the queue is dead: make a new one")]
    Dead,
}
