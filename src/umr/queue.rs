//! The dedicated UMR queue.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::task::Poll;
use std::time::{Duration, Instant};

use super::completions::spin;
use super::failures::Failures;
use super::qp::OwnQp;
use super::recovery::Stall;
use super::sender::{Act, Post, Sender};
use super::{Batch, Error, Nic, Token};
use crate::mkey::Mkey;
use crate::wire::{
    BLOCK_BYTES, Completion, CqeOpcode, Fence, KeySpec, MAX_TABLE_BLOCKS, MAX_WQE_BLOCKS,
};

/// Ring blocks that requests may not take: one for a NOP that asks for a CQE, and one for the
/// NOP that drains the QP after an error.
pub(super) const RESERVE: usize = 2;

/// The sizes of a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueueConfig {
    /// The dedicated queue's send ring, from 32 to 32,768 blocks of 64 bytes. An invalidation
    /// takes 2, a UMR by pointer 3, and an inline one 2 and its table.
    pub ring_blocks: u32,
    /// Memory for tables that go by pointer, at most 1 GiB. If it cannot be pinned the queue
    /// tries 64 KiB, and then makes do with its 4 KiB emergency buffer.
    pub staging_bytes: usize,
    /// The most table that one WQE carries, a multiple of 64. A device that takes no offsets
    /// gets every table in one WQE regardless.
    pub chunk_bytes: usize,
    /// How long the dedicated queue waits for room, or for the QP to drain after an error. It
    /// also resets the QP if a full ring gives no CQE for this long after a wait has timed out.
    pub timeout: Duration,
}

impl Default for QueueConfig {
    fn default() -> Self {
        Self {
            ring_blocks: 4096,
            staging_bytes: 2 << 20,
            chunk_bytes: MAX_TABLE_BLOCKS * BLOCK_BYTES,
            timeout: Duration::from_secs(5),
        }
    }
}

/// What a queue has done since it was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueStats {
    /// UMR WQEs posted, replays aside.
    pub umrs: u64,
    /// Times that the caller's thread waited for the device.
    pub blocking_waits: u64,
    /// Tables that went through the emergency buffer.
    pub emergency_uses: u64,
    /// Times that the QP was reset after an error.
    pub recoveries: u64,
}

/// A QP that carries nothing but UMRs, with its CQ, its staging and its emergency buffer.
///
/// A request ends as done, [failed](Error::Failed) or [unknown](Error::Unknown). When one fails
/// the queue recovers by itself, inside whichever call finds out: the later requests on that key,
/// and on keys built on it, fail too and leave their keys free, and the rest run again, once each
/// and in order. Only that recovery allocates, calls the firmware, or waits unasked: for the QP to
/// drain, up to the [timeout](QueueConfig::timeout).
///
/// ```
/// # #[cfg(feature = "sim")] {
/// use std::time::{Duration, Instant};
/// use mlx5_umr::device::PinnedMemory;
/// use mlx5_umr::mtt::{Klms, Sge};
/// use mlx5_umr::umr::{Queue, QueueConfig};
/// use mlx5_umr::wire::{Access, KeySpec};
///
/// let nic = mlx5_umr::open("sim")?;
/// let memory = PinnedMemory::new(nic.device(), 8192, 1, Access::empty())?;
/// let mut key = nic.create_key(KeySpec::klm(4))?;
/// let mut queue = Queue::new(&nic, &QueueConfig::default())?;
/// let deadline = Instant::now() + Duration::from_secs(10);
///
/// let list = [0, 5000].map(|offset| Sge::new(memory.addr() + offset, 100, memory.key()));
/// // SAFETY: `key` and `memory` outlive the queue, and we do not touch the memory.
/// let token = queue.post(|b| unsafe { b.register(&mut key, Klms::new(&list), Access::REMOTE_READ) })?;
/// queue.wait(token, deadline)?;
/// // A peer can now read 200 bytes at address 0 of `key.key()`.
///
/// // SAFETY: as above.
/// let token = queue.post(|b| unsafe { b.invalidate(&mut key) })?;
/// queue.wait(token, deadline)?;
/// # }
/// # Ok::<(), mlx5_umr::umr::Error>(())
/// ```
///
/// A queue has one owner and no lock, so two threads cannot post on it at once:
///
/// ```compile_fail,E0499
/// fn post_from_two_threads(queue: &mut mlx5_umr::umr::Queue) {
///     std::thread::scope(|scope| {
///         scope.spawn(|| queue.batch().ring());
///         scope.spawn(|| queue.batch().ring());
///     });
/// }
/// ```
#[derive(Debug)]
pub struct Queue {
    pub(super) qp: OwnQp,
    pub(super) sender: Sender,
    pub(super) failures: Failures,
    pub(super) stall: Stall,
    pub(super) timeout: Duration,
    /// The position up to which a CQE is on its way.
    pub(super) signalled: u64,
    pub(super) stats: QueueStats,
}

impl Queue {
    /// Brings up a queue.
    pub fn new(nic: &Nic, config: &QueueConfig) -> Result<Self, Error> {
        super::encoder::within("the ring's size in blocks", config.ring_blocks as usize, 1 << 15)?;
        let blocks = config.ring_blocks.max((MAX_WQE_BLOCKS + RESERVE) as u32).next_power_of_two();
        // SAFETY: `shut_down` closes the ring, after which nothing here posts or polls.
        let (qp, encoder) = unsafe { OwnQp::new(nic.device(), blocks) }?;
        let mut sender = Sender::new(nic, encoder, config)?;
        sender.encoder.ring.set_reserve(RESERVE);
        // Far enough, and it keeps `Instant` from overflowing.
        let timeout = config.timeout.min(Duration::from_secs(u32::MAX.into()));
        let (failures, stall, stats) = Default::default();
        Ok(Self { qp, sender, failures, stall, timeout, signalled: 0, stats })
    }

    /// Opens a batch that never waits: a request that has no room gets [`Error::Full`].
    #[inline(always)]
    pub fn batch(&mut self) -> Batch<'_, Self> {
        Batch::new(self, false)
    }

    /// Posts the requests that `add` makes, however large, and rings the doorbell.
    ///
    /// Chunks go to the device while the next are filled. When the ring or the staging is full,
    /// this rings and waits for room, so an error may leave earlier requests of `add` posted.
    #[inline]
    pub fn post<R>(
        &mut self,
        add: impl FnOnce(&mut Batch<'_, Self>) -> Result<R, Error>,
    ) -> Result<Token, Error> {
        let mut batch = Batch::new(self, true);
        add(&mut batch)?;
        batch.ring()
    }

    /// Says how a token's requests ended, if they have. The first failure speaks for all.
    ///
    /// The queue remembers the last 65,536 failed WQEs; tokens older than those are unknown.
    #[inline(always)]
    pub fn poll(&mut self, token: Token) -> Poll<Result<(), Error>> {
        self.sender.check_token(token)?;
        if token.to > self.sender.encoder.ring.tail() {
            self.collect(token.to);
        }
        self.status(token)
    }

    /// Polls until a token's requests have ended, or the deadline has passed.
    ///
    /// After [`Error::Timeout`] they may still run, and the token still holds.
    pub fn wait(&mut self, token: Token, deadline: Instant) -> Result<(), Error> {
        self.sender.check_token(token)?;
        if self.status(token).is_pending() {
            self.await_tail(token.to, deadline)?;
        }
        match self.status(token) {
            Poll::Ready(outcome) => outcome,
            Poll::Pending => Err(Error::Timeout),
        }
    }

    /// Collects the completions that have come, which frees ring and staging. If more than half
    /// the ring is unsignalled, it asks for one.
    #[inline]
    pub fn reap(&mut self) {
        let ring = &self.sender.encoder.ring;
        let unsignalled = ring.head() - self.signalled.max(ring.tail());
        self.collect(if unsignalled as usize >= ring.room() { ring.head() } else { 0 });
    }

    /// Destroys the QP now. Requests that had not ended are unknown, and new ones are refused.
    ///
    /// `Ok` confirms that none of them can still run, so their keys may be destroyed. Dropping
    /// the queue does the same, and leaks its staging if the device does not confirm.
    pub fn shut_down(&mut self) -> Result<(), Error> {
        self.sender.abort();
        self.sender.encoder.ring.close();
        Ok(self.qp.destroy()?)
    }

    /// Shuts down, and destroys the queue's one key and then the key that its holes name. `Ok`
    /// confirms that the key's memory is out of reach; otherwise what is left is leaked.
    pub(crate) fn dismantle(&mut self, key: Mkey, hole: Mkey) -> Result<(), Error> {
        let (key, hole) = (ManuallyDrop::new(key), ManuallyDrop::new(hole));
        self.shut_down()?;
        ManuallyDrop::into_inner(key).destroy()?;
        // Only now may the hole's index be given out again.
        drop(ManuallyDrop::into_inner(hole));
        Ok(())
    }

    /// Whether the queue has been shut down, by its owner or by a recovery that failed.
    #[inline]
    pub fn is_dead(&self) -> bool {
        self.sender.encoder.ring.is_closed()
    }

    /// What the queue has done so far.
    pub fn stats(&self) -> QueueStats {
        let (umrs, emergency_uses) = (self.sender.umrs, self.sender.staging.emergency_uses);
        QueueStats { umrs, emergency_uses, ..self.stats }
    }

    /// Opens a batch that is streaming, as [`post`](Self::post)'s is, or not.
    #[inline(always)]
    pub(crate) fn open(&mut self, streaming: bool) -> Batch<'_, Self> {
        Batch::new(self, streaming)
    }

    /// Whether a table that fills such a key goes inside its WQE.
    #[inline]
    pub(crate) fn is_inline(&self, spec: &KeySpec) -> bool {
        spec.blocks() as usize <= self.sender.encoder.limits.inline_blocks
    }

    /// Whether the next WQE might find no room.
    #[inline]
    pub(crate) fn is_crowded(&self) -> bool {
        let ring = &self.sender.encoder.ring;
        !ring.is_clear(MAX_WQE_BLOCKS) && ring.room() < MAX_WQE_BLOCKS
    }

    /// Whether every request has ended.
    #[inline]
    pub(crate) fn is_idle(&self) -> bool {
        self.sender.encoder.ring.tail() == self.sender.encoder.ring.head()
    }

    /// The token for all that has been posted, as after an error of [`post`](Self::post).
    #[inline]
    pub fn everything(&self) -> Token {
        self.sender.token(0)
    }

    /// The most table blocks that [`post`](Self::post) takes for one key.
    #[inline]
    pub(crate) fn max_table_blocks(&self) -> usize {
        self.sender.staging.max_table_blocks(true)
    }

    /// As [`poll`](Self::poll), from the completions collected so far.
    #[inline(always)]
    pub(crate) fn status(&self, token: Token) -> Poll<Result<(), Error>> {
        let ended = token.to <= self.sender.encoder.ring.tail();
        if !ended && !self.is_dead() {
            return Poll::Pending;
        }
        self.failures.check(token)?;
        Poll::Ready(if ended { Ok(()) } else { Err(Error::Unknown) })
    }

    /// Collects completions, having made sure that one will come for `position`.
    #[inline(never)]
    fn collect(&mut self, position: u64) {
        if self.is_dead() || self.is_idle() {
            return;
        }
        let asked = position <= self.signalled || self.post_marker(RESERVE - 1);
        let tail = self.sender.encoder.ring.tail();
        let mut next = self.qp.poll_past_successes(&mut self.sender.encoder);
        if !asked && next.is_none() && tail == self.sender.encoder.ring.tail() {
            return self.watch_full_ring();
        }
        while let Some(completion) = next {
            if !self.accept(completion) {
                return self.recover(completion);
            }
            next = self.qp.poll_ready();
        }
    }

    #[inline]
    fn accept(&mut self, completion: Completion) -> bool {
        completion.opcode == CqeOpcode::Requester
            && completion.qpn == self.sender.encoder.ring.qpn()
            && self.sender.encoder.complete(completion.wqe_counter)
    }

    /// Posts a signalled NOP if that leaves `reserve` blocks free, and says whether it did.
    #[cold]
    pub(super) fn post_marker(&mut self, reserve: usize) -> bool {
        self.sender.encoder.ring.set_reserve(reserve);
        let posted = self.sender.encoder.push_nop().is_ok();
        if posted {
            self.ring(true);
        }
        self.sender.encoder.ring.set_reserve(RESERVE);
        posted
    }

    #[inline(always)]
    pub(super) fn ring(&mut self, signalled: bool) {
        if let Some(write) = self.sender.publish(signalled) {
            self.qp.doorbell.ring(write);
            if signalled {
                self.signalled = self.sender.encoder.ring.head();
            }
        }
    }

    fn await_tail(&mut self, position: u64, deadline: Instant) -> Result<(), Error> {
        self.stats.blocking_waits += 1;
        let arrived = spin(deadline, || {
            self.collect(position);
            (self.sender.encoder.ring.tail() >= position || self.is_dead()).then_some(())
        });
        arrived.ok_or_else(|| {
            // The CQE may be lost. The next poll asks for another, which would speak for it.
            self.signalled = 0;
            Error::Timeout
        })
    }
}

impl Post for Queue {
    #[inline(always)]
    fn sender(&mut self) -> &mut Sender {
        &mut self.sender
    }

    /// As on Linux's UMR QP. Nothing but UMRs runs here, so there are no reads to wait for.
    #[inline(always)]
    fn fence(&self, _: Act) -> Fence {
        Fence::Small
    }

    #[inline(always)]
    fn submit(&mut self, signalled: bool) -> Result<(), Error> {
        self.ring(signalled);
        Ok(())
    }

    fn make_room(&mut self, own: Token, block: bool) -> Result<bool, Error> {
        self.ring(true);
        let tail = self.sender.encoder.ring.tail();
        let busy = tail < self.sender.encoder.ring.head() && !self.is_dead();
        if block && busy {
            self.await_tail(tail + 1, Instant::now() + self.timeout)?;
        } else {
            self.reap();
        }
        self.failures.check(own)?;
        Ok(busy || !block)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if self.shut_down().is_err() {
            self.sender.staging.quarantine(self.sender.encoder.ring.tail());
        }
    }
}
