//! A mapper's record of one mapping, and the handles that stand for it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::bounce::Bounce;
use super::{Error, Options, Plan, Scatter, Window};
use crate::mkey::Mkey;
use crate::umr::{self, Token};
use crate::wire::Access;

/// A mapped list. Its buffers stay with the [`Mapper`](super::Mapper) until it is unmapped.
///
/// Dropping it instead does not block: the mapper revokes it at its next
/// [`reap`](super::Mapper::reap), and frees the buffers once the device has confirmed that.
/// Forgetting it leaks the key and the buffers for as long as the mapper lives.
#[derive(Debug)]
#[must_use = "dropping a mapping revokes it and frees its buffers"]
pub struct Mapping(pub(super) Box<Ticket>);

/// A mapping on its way out, for [`reclaim`](super::Mapper::reclaim). Dropping it leaves the
/// mapper to free the buffers when it can.
#[derive(Debug)]
#[must_use = "dropping this frees the buffers"]
pub struct Unmapping(pub(super) Box<Ticket>);

/// The right to a slot. It moves between the slot and its handle, so neither counts references.
#[derive(Debug)]
pub(super) struct Ticket {
    pub slot: usize,
    pub inbox: Arc<Inbox>,
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut slots = self.inbox.lock();
        slots.push(self.slot);
        self.inbox.has_mail.store(true, Ordering::Relaxed);
    }
}

/// Where dropped tickets report. Only then is the lock taken.
#[derive(Debug, Default)]
pub(super) struct Inbox {
    has_mail: AtomicBool,
    slots: Mutex<Vec<usize>>,
}

impl Inbox {
    #[inline]
    pub fn has_mail(&self) -> bool {
        self.has_mail.load(Ordering::Relaxed)
    }

    pub fn pop(&self) -> Option<usize> {
        let mut slots = self.lock();
        self.has_mail.store(slots.len() > 1, Ordering::Relaxed);
        slots.pop()
    }

    fn lock(&self) -> MutexGuard<'_, Vec<usize>> {
        self.slots.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Where a mapping is in its life.
///
/// | From | To | When |
/// |---|---|---|
/// | `Mapped` | `Revoking` | it is unmapped, and the invalidation can be posted at once |
/// | `Mapped` | `Dirty` | it is unmapped, dropped or its QP dies, and the invalidation queues up |
/// | `Mapped` | `Blocked` | the same, while its registration on a data QP has not ended |
/// | `Mapped` | `Clean` | the peer has invalidated it, or it has no key of ours |
/// | `Blocked` | `Dirty` | that registration ends |
/// | `Dirty` | `Revoking` | a flush |
/// | `Revoking` | `Clean` | the invalidation is confirmed |
/// | `Revoking` | `Dirty` | it fails for the first time, or its batch is dropped |
/// | `Revoking`, `Dirty` | `Clean`, `Lost` | it fails again or cannot be posted: the keys are destroyed, or not |
/// | `Clean` | `Vacant` | its list is reclaimed, or nobody waits for it |
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// Not in use.
    Vacant,
    /// The keys are live, or may be.
    Mapped,
    /// The invalidation must wait until the registration on a data QP has ended.
    Blocked,
    /// The invalidation is yet to be posted.
    Dirty,
    /// The invalidation is posted.
    Revoking,
    /// Nothing reaches the buffers.
    Clean,
    /// Something may reach the buffers for ever.
    Lost,
}

/// Where a slot's latest request is.
#[derive(Clone, Copy, Debug)]
pub(super) enum Posted {
    Ended,
    Dedicated(Token),
    /// In the open batch of the data QP with this index.
    Staged(usize),
    Data(usize, Token),
}

/// Who waits for a slot's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Holder {
    Mapping,
    Unmapping,
    Nobody,
}

/// What a mapping's window goes through.
#[derive(Debug, Default)]
pub(super) enum Keys {
    /// Its own region's key, or nothing any more.
    #[default]
    None,
    One(Mkey),
    Nested(Box<Nest>),
    Bounce(Box<Bounce>),
}

/// A key of keys, children first. It is boxed to keep `Keys` in two registers.
#[derive(Debug, Default)]
pub(super) struct Nest(pub Vec<Mkey>);

impl Keys {
    /// The keys that came from the pool. The window's is last.
    #[inline(always)]
    pub fn pooled(&mut self) -> &mut [Mkey] {
        match self {
            Self::One(key) => std::slice::from_mut(key),
            Self::Nested(nest) => &mut nest.0,
            Self::None | Self::Bounce(_) => &mut [],
        }
    }

    /// Takes those keys, one by one. A nest goes to `spare` for the next key of keys.
    #[inline(always)]
    pub fn drain(&mut self, spare: &mut Vec<Keys>, mut take: impl FnMut(Mkey)) {
        match std::mem::take(self) {
            Self::One(key) => take(key),
            other => other.drain_nested(spare, &mut take),
        }
    }

    #[cold]
    fn drain_nested(mut self, spare: &mut Vec<Keys>, take: &mut dyn FnMut(Mkey)) {
        if let Self::Nested(nest) = &mut self {
            nest.0.drain(..).for_each(take);
            spare.push(self);
        }
    }
}

#[derive(Debug)]
pub(super) struct Slot {
    pub phase: Phase,
    pub holder: Holder,
    pub posted: Posted,
    /// Why the mapping cannot be used.
    pub failure: Option<Box<Error>>,
    /// An invalidation has failed, so after another the keys are destroyed.
    pub retried: bool,
    /// The data QP that the mapping was made on.
    pub qp: Option<usize>,
    /// Every right that the key has had.
    pub exposed: Access,
    pub window: Window,
    pub plan: Plan,
    pub options: Options,
    pub keys: Keys,
    pub list: Option<Scatter>,
    /// The other list of a replacement that did not end well.
    pub displaced: Option<Box<Scatter>>,
    /// Here while the slot is vacant, unless its handle was dropped.
    pub ticket: Option<Box<Ticket>>,
}

impl Slot {
    /// Notes how the latest request ended.
    #[inline(always)]
    pub fn end(&mut self, outcome: Result<(), umr::Error>) {
        self.posted = Posted::Ended;
        if let Err(error) = outcome {
            self.fail(error);
        }
    }

    /// The first failure is the one to tell.
    #[cold]
    pub fn fail(&mut self, error: impl Into<Error>) {
        self.failure.get_or_insert_with(|| Box::new(error.into()));
    }

    /// Readies a slot that has failed for its next mapping, but for the list, which gets all
    /// its buffers.
    #[cold]
    pub fn forget_failure(&mut self) {
        self.failure = None;
        if let Some(mut displaced) = self.displaced.take() {
            self.list.get_or_insert_default().append(&mut displaced);
        }
    }
}
