//! Why a list could not be mapped, or its buffers not be given back.

use std::fmt;

use crate::wire::{Key, Mode};
use crate::{device, mtt, umr};

/// Why a list could not be mapped, or its buffers not be given back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's message explains its fields")]
pub enum Error {
    /// The list, the request or the device is at fault.
    #[error(transparent)]
    Umr(#[from] umr::Error),
    /// The pool has no free key of the kind needed.
    #[error(
        "no free {mode} key holds {entries} entries: unmap something, or call `reserve`, \
         `prepare` or `maintain`"
    )]
    Exhausted { mode: Mode, entries: u32 },
    /// The list outgrows even a key of keys.
    #[error(
        "{fragments} fragments do not fit under one key: the limit is {key_entries} entries a \
         key, of up to 2 GiB each, nested {depth} deep"
    )]
    TooMany { fragments: usize, key_entries: usize, depth: u8 },
    /// A repeat block was forced on a list with no regular stride.
    #[error(
        "fragment {index} breaks the pattern: a repeat block needs fragments of one length and \
         one key, at one ascending stride"
    )]
    Irregular { index: usize },
    /// The device has no format for this list, and a copy was not allowed.
    #[error("this device maps no gaps, so the list needs a bounce copy, which was not allowed")]
    NeedsBounce,
    /// What was asked for does not apply to this list or mapping.
    #[error("{0}")]
    Unfit(&'static str),
    /// A range does not lie within its buffer or arena.
    #[error("the range {start}..{end} is not within 0..{limit}")]
    OutOfRange { start: u64, end: u64, limit: u64 },
    /// The peer invalidated some other key.
    #[error("the peer invalidated key {invalidated}, but the mapping's is {mapped}")]
    WrongKey { invalidated: Key, mapped: Key },
    /// The batch that would have mapped the list was dropped.
    #[error("the mapping's batch was dropped before its doorbell")]
    Aborted,
    /// The device has not confirmed yet.
    #[error("the device has not confirmed the request yet")]
    Pending,
    /// The device would neither invalidate the key nor destroy it.
    #[error("the device may still reach the buffers, so they are leaked")]
    Quarantined,
}

impl Error {
    /// The index in [`Scatter::fragments`](super::Scatter::fragments) of the fragment at fault,
    /// if there is one.
    pub fn fragment(&self) -> Option<usize> {
        match self {
            Self::Umr(umr::Error::Table(error)) => error.fragment(),
            Self::Irregular { index } => Some(*index),
            _ => None,
        }
    }
}

impl From<mtt::Error> for Error {
    fn from(error: mtt::Error) -> Self {
        Self::Umr(error.into())
    }
}

impl From<device::Error> for Error {
    fn from(error: device::Error) -> Self {
        Self::Umr(error.into())
    }
}

/// An error, with what the caller had handed over. `?` turns it into the [`Error`] alone.
pub struct Refused<T> {
    /// Why.
    pub error: Error,
    /// The caller's again.
    pub value: T,
}

impl<T> Refused<T> {
    #[inline]
    pub(super) fn new(error: impl Into<Error>, value: T) -> Self {
        Self { error: error.into(), value }
    }
}

impl<T> From<Refused<T>> for Error {
    fn from(refused: Refused<T>) -> Self {
        refused.error
    }
}

impl<T> fmt::Debug for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Refused").field("error", &self.error).finish_non_exhaustive()
    }
}

impl<T> fmt::Display for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<T> std::error::Error for Refused<T> {}
