//! What the dedicated queue and a data QP have in common: a ring, staging, and the changes to
//! keys that can still be taken back.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering};

use super::encoder::POINTER_BLOCKS;
use super::staging::{Lane, Staging};
use super::undo::UndoLog;
use super::{Batch, DoorbellWrite, Encoder, Error, Mark, Nic, QueueConfig, Token, Update};
use crate::mkey::{State, StateCell};
use crate::mtt::Table;
use crate::wire::{Fence, Key};

/// What a UMR does to a key, as far as ordering goes.
#[derive(Clone, Copy)]
pub(crate) enum Act {
    /// It loads a free key.
    Register,
    /// It changes a live key.
    Change,
    /// It makes this key free.
    Invalidate(Key),
}

/// How a kind of queue orders, submits and waits.
pub(crate) trait Post {
    /// The queue's ring and staging.
    fn sender(&mut self) -> &mut Sender;

    /// The fence for a UMR that does this to a key.
    fn fence(&self, act: Act) -> Fence;

    /// Hands the new WQEs to the device.
    fn submit(&mut self, signalled: bool) -> Result<(), Error>;

    /// Submits, and collects completions; with `block`, at least one. Fails if one of `own` has
    /// failed. False if room cannot come this way.
    fn make_room(&mut self, _own: Token, _block: bool) -> Result<bool, Error> {
        Ok(false)
    }
}

/// A queue that takes batches: a [`Queue`](super::Queue) or a [`DataQueue`](super::DataQueue).
///
/// Its workings stay private, or safe code could give one queue another's ring:
///
/// ```compile_fail,E0624
/// use mlx5_umr::umr::Sends;
///
/// fn swap(a: &mut impl Sends, b: &mut impl Sends) {
///     std::mem::swap(a.sender(), b.sender());
/// }
/// ```
#[expect(private_bounds, reason = "it seals the trait")]
pub trait Sends: Post + Sized {
    /// Opens a batch that never waits, for code that serves both.
    #[inline(always)]
    fn batch(&mut self) -> Batch<'_, Self> {
        Batch::new(self, false)
    }
}

impl<Q: Post> Sends for Q {}

/// A point to which a [`Sender`] can go back.
pub(super) struct Checkpoint(Mark, usize);

/// The sending half of a queue.
#[derive(Debug)]
pub(crate) struct Sender {
    pub(super) encoder: Encoder<'static>,
    pub(super) staging: Staging,
    pub(super) nic: Nic,
    /// One entry for each unpublished UMR.
    undo: UndoLog,
    pub(super) id: u64,
    pub(super) umrs: u64,
}

impl Sender {
    pub(super) fn new(
        nic: &Nic,
        encoder: Encoder<'static>,
        config: &QueueConfig,
    ) -> Result<Self, Error> {
        static QUEUES: AtomicU64 = AtomicU64::new(0);
        Ok(Self {
            staging: Staging::new(nic.device(), config, nic.support().offsets)?,
            undo: UndoLog::new(encoder.room() / super::encoder::HEADER_BLOCKS),
            encoder,
            nic: nic.clone(),
            id: QUEUES.fetch_add(1, Ordering::Relaxed),
            umrs: 0,
        })
    }

    /// The token for the WQEs from `from` on.
    #[inline]
    pub(super) fn token(&self, from: u64) -> Token {
        Token { queue: self.id, from, to: self.encoder.ring.head(), key_index: None }
    }

    #[inline]
    pub(super) fn check_token(&self, token: Token) -> Result<(), Error> {
        if token.queue == self.id { Ok(()) } else { Err(Error::Foreign("token")) }
    }

    /// Notes that the newest UMR, which the ring has room for, takes `key` from `old` to `new`.
    ///
    /// # Safety
    ///
    /// `key` lives until that UMR is published or taken back.
    #[inline(always)]
    pub(super) unsafe fn record(&mut self, key: &StateCell, old: State, new: State) {
        // SAFETY: the caller's promise, and the log holds a ring full of the smallest UMRs.
        unsafe { self.undo.push(key, old) };
        key.set(new);
    }

    /// Takes back the last `record`, for a UMR that was refused after all.
    #[cold]
    pub(super) fn unrecord(&mut self) {
        self.undo.roll_back(self.undo.len() - 1);
    }

    /// Appends all of `update` as one chunk, if the ring and the staging plainly have room.
    #[inline(always)]
    pub(super) fn push_at_once<T: Table>(&mut self, update: &mut Update<T>) -> Result<bool, Error> {
        let ring = &self.encoder.ring;
        let (head, blocks) = (ring.head(), update.blocks_left());
        if !ring.is_clear(POINTER_BLOCKS) {
            return Ok(false);
        }
        let Some(staged) =
            self.staging.lend_at_once(blocks, ring.tail(), head + POINTER_BLOCKS as u64)
        else {
            return Ok(false);
        };
        self.encoder.push_chunk(update, staged).inspect_err(|_| self.staging.rewind(head))?;
        Ok(true)
    }

    /// Appends the next chunk of `update`, if the ring and the staging have room.
    pub(super) fn push_chunk<T: Table>(
        &mut self,
        update: &mut Update<T>,
        lane: &mut Lane,
    ) -> Result<(), Error> {
        let ring = &self.encoder.ring;
        ring.check_room(POINTER_BLOCKS)?;
        let (head, needed) = (ring.head(), update.blocks_left());
        let staged = self.staging.lend(needed, lane, ring.tail(), head + POINTER_BLOCKS as u64);
        let staged = staged.ok_or(Error::Full { what: "staging blocks", needed, free: 0 })?;
        self.encoder.push_chunk(update, staged).inspect_err(|_| self.staging.rewind(head))
    }

    #[inline(always)]
    pub(super) fn publish(&mut self, signalled: bool) -> Option<DoorbellWrite> {
        self.umrs += self.undo.len() as u64;
        self.undo.clear();
        if signalled {
            self.encoder.signal_last();
        }
        self.encoder.publish()
    }

    #[inline]
    pub(super) fn checkpoint(&self) -> Checkpoint {
        Checkpoint(self.encoder.mark(), self.undo.len())
    }

    /// Takes back what was appended since the checkpoint and is not published.
    #[cold]
    fn roll_back(&mut self, Checkpoint(mark, undos): Checkpoint) {
        let published_since = mark.head <= self.encoder.ring.published();
        self.undo.roll_back(if published_since { 0 } else { undos });
        self.encoder.rewind(mark);
        self.staging.rewind(self.encoder.ring.head());
    }

    /// Takes back a request that failed with `error`. If it had the queue to itself and still
    /// found no room, it never will, so the error must not promise any.
    #[cold]
    pub(super) fn refuse(&mut self, checkpoint: Checkpoint, error: Error) -> Error {
        self.roll_back(checkpoint);
        match error {
            Error::Full { what, .. } if self.encoder.ring.tail() == self.encoder.ring.head() => {
                Error::TooLarge(what)
            }
            error => error,
        }
    }

    /// Takes back all that is not published.
    #[cold]
    pub(super) fn abort(&mut self) {
        self.roll_back(Checkpoint(self.encoder.ring.published_mark(), 0));
    }
}
