//! Requests on keys, gathered under one doorbell.
#![allow(unsafe_code)]

use super::encoder::{HEADER_BLOCKS, within};
use super::load::{Stream, change, check_size, load};
use super::sender::{Act, Sender, Sends};
use super::{Check, Error, Request, Token, Update};
use crate::mkey::{Mkey, State};
use crate::mtt::{Entry, Patch, Table};
use crate::wire::{Access, Key, Mode};

/// The rights that every registration states, as libmlx5's do. Local reading stays as created.
const STATED: Access = Access::LOCAL_WRITE.union(Access::REMOTE_READ).union(Access::REMOTE_WRITE);

/// Requests that go to the device together, or not at all.
///
/// Each request is checked as it is added, and one that is refused changes nothing. The device
/// learns of them at [`ring`](Self::ring). Dropping the batch instead takes them all back: the
/// keys have their old states and tags again. The queue picks the fences.
///
/// # Safety
///
/// Every request is `unsafe` for the same two reasons. The caller promises:
///
/// - The key outlives the batch. If any of the batch was submitted, the key is neither dropped
///   nor posted on another queue while its requests can still run: until their token has ended,
///   and on a dead queue until [`shut_down`](super::Queue::shut_down) is `Ok`. After an error of
///   [`post`](super::Queue::post), that token is [`everything`](super::Queue::everything).
/// - The device and the key's holders may access the memory that the key names, with the key's
///   rights, until an invalidation of the key is done or the key is destroyed.
#[derive(Debug)]
#[must_use = "dropping a batch takes its requests back"]
pub struct Batch<'q, Q: Sends> {
    pub(super) queue: &'q mut Q,
    stream: Stream,
}

impl<'q, Q: Sends> Batch<'q, Q> {
    #[inline(always)]
    pub(super) fn new(queue: &'q mut Q, streaming: bool) -> Self {
        Self { stream: streaming.then(|| queue.sender().encoder.ring.published()), queue }
    }

    /// Makes a free key live over `table`, with `access` and the next tag, and returns its value.
    ///
    /// The table goes inline if it fits, else by pointer, in chunks if need be.
    ///
    /// # Safety
    ///
    /// See [`Batch`].
    #[inline(always)]
    pub unsafe fn register(
        &mut self,
        key: &mut Mkey,
        table: impl Table,
        access: Access,
    ) -> Result<Key, Error> {
        let (fence, old) = (self.queue.fence(Act::Register), key.state().get());
        let (sender, mode, blocks) = (self.queue.sender(), table.mode(), table.blocks());
        let new = old.registered().granting(access);
        // The usual case is told apart first, by the fewest tests that rule out every refusal.
        // It then has no call in it but the table's kernel, and its values stay in registers.
        let usual = mode != Mode::Mtt
            && !access.intersects(State::RARE)
            && old.is_plain_and_free(mode)
            && (!table.repeats() || sender.encoder.limits.caps.repeat_blocks)
            && key.belongs_to(sender.nic.device())
            && table.entries().wrapping_sub(1) < key.capacity()
            && table.page_shift().is_none_or(|shift| shift == key.spec().page_shift)
            && sender.encoder.takes_inline_at_once(blocks);
        if usual {
            let request = registration(sender, new.key(), &table, access, Access::empty());
            // SAFETY: the caller's promise. Recording leaves the ring alone, which the compiler
            // cannot see.
            unsafe {
                sender.record(key.state(), old, new);
                std::hint::assert_unchecked(sender.encoder.takes_inline_at_once(blocks));
            }
            sender
                .encoder
                .append_inline(request.fence(fence), table, mode, blocks)
                .inspect_err(|_| sender.unrecord())?;
        } else {
            // SAFETY: the caller's promise.
            unsafe { Self::register_with_care(self.queue, self.stream, key, (table, access)) }?;
        }
        Ok(new.key())
    }

    /// The table comes in a tuple, and the batch in pieces, so that only this path needs them in
    /// memory.
    #[inline(never)]
    unsafe fn register_with_care(
        queue: &mut Q,
        stream: Stream,
        key: &Mkey,
        (table, access): (impl Table, Access),
    ) -> Result<(), Error> {
        let old = state(queue.sender(), key, Check::Free)?;
        check_fit(key, &table, 0)?;
        let new = old.registered().granting(access);
        let request = registration(queue.sender(), new.key(), &table, access, old.rare_rights());
        // SAFETY: the caller's promise.
        unsafe { load(queue, stream, key.state(), Update::new(request, table), new) }
    }

    /// Points a live key at `table`, keeping its value and its rights.
    ///
    /// A table that does not fit one WQE is checked whole, and the key is free while it loads.
    ///
    /// # Safety
    ///
    /// See [`Batch`]. The old table's memory is out of reach once this request is done.
    pub unsafe fn replace(
        &mut self,
        key: &mut Mkey,
        table: impl Table + Clone,
    ) -> Result<(), Error> {
        let live = state(self.queue.sender(), key, Check::Live)?;
        check_fit(key, &table, 0)?;
        let sender = self.queue.sender();
        let caps = sender.encoder.limits.caps;
        if table.blocks() <= sender.encoder.limits.inline_blocks {
            // SAFETY: the caller's promise.
            return unsafe {
                self.load(key, Request::replace(live.key(), &table, &caps), table, live)
            };
        }

        let request = Request::register(live.key(), &table, &caps);
        sender.encoder.limits.check_whole(&request, &table)?;
        check_size(sender, &table, self.stream.is_some())?;
        let free = live.live(false);
        // The check keeps a key that a peer or a failure has freed from coming back.
        let revoke = Request::invalidate(live.key()).check(Check::Live);
        // SAFETY: the caller's promise.
        self.whole_or_nothing(|batch| unsafe {
            batch.change(key, revoke, free)?;
            batch.load(key, request, table, live)
        })
    }

    /// Writes or zaps some entries of a live key. The patch is checked whole first.
    ///
    /// # Safety
    ///
    /// See [`Batch`]. The patch's copy of the table is true. The old entries' memory is out of
    /// reach once this request is done.
    pub unsafe fn update<E: Entry>(
        &mut self,
        key: &mut Mkey,
        patch: Patch<'_, E, impl Fn(u64) -> E + Clone>,
    ) -> Result<(), Error> {
        let live = state(self.queue.sender(), key, Check::Live)?;
        let sender = self.queue.sender();
        let patch = if sender.nic.support().offsets { patch } else { patch.widened_to_start() };
        check_fit(key, &patch, patch.first_block())?;
        let request = Request::update(live.key(), patch.first_block());
        let request = patch.new_len().map_or(request, |bytes| request.len(bytes));
        sender.encoder.limits.check_whole(&request, &patch)?;
        // SAFETY: the caller's promise.
        unsafe { self.load(key, request, patch, live) }
    }

    /// Changes the rights of a live key.
    ///
    /// # Safety
    ///
    /// See [`Batch`].
    pub unsafe fn set_access(&mut self, key: &mut Mkey, access: Access) -> Result<(), Error> {
        let old = state(self.queue.sender(), key, Check::Live)?;
        let request =
            with_access(Request::new(old.key()).check(Check::Live), access, old.rare_rights());
        // SAFETY: the caller's promise.
        unsafe { self.change(key, request, old.granting(access)) }
    }

    /// Gives a live key its next tag, so that its old value stops working, and returns the new.
    ///
    /// # Safety
    ///
    /// See [`Batch`].
    pub unsafe fn retag(&mut self, key: &mut Mkey) -> Result<Key, Error> {
        let old = state(self.queue.sender(), key, Check::Live)?;
        let new = old.next_tag();
        let request = Request::new(new.key()).check(Check::Live).tag(new.key().tag());
        // SAFETY: the caller's promise.
        unsafe { self.change(key, request, new) }?;
        Ok(new.key())
    }

    /// Makes a key free, whatever its state.
    ///
    /// # Safety
    ///
    /// See [`Batch`].
    #[inline(always)]
    pub unsafe fn invalidate(&mut self, key: &mut Mkey) -> Result<(), Error> {
        let old = key.state().get();
        let fence = self.queue.fence(Act::Invalidate(old.key()));
        let sender = self.queue.sender();
        // As in `register`.
        if !(key.belongs_to(sender.nic.device()) && sender.encoder.ring.is_clear(HEADER_BLOCKS)) {
            // SAFETY: the caller's promise.
            return unsafe { Self::invalidate_with_care(self.queue, self.stream, key) };
        }
        let cell = key.state();
        sender.encoder.append_bare(Request::invalidate(old.key()).fence(fence))?;
        // SAFETY: the caller's promise.
        unsafe { sender.record(cell, old, old.live(false)) };
        Ok(())
    }

    #[cold]
    unsafe fn invalidate_with_care(queue: &mut Q, stream: Stream, key: &Mkey) -> Result<(), Error> {
        let old = state(queue.sender(), key, Check::None)?;
        // SAFETY: the caller's promise.
        unsafe {
            change(queue, stream, key.state(), Request::invalidate(old.key()), old.live(false))
        }
    }

    /// Rings the doorbell. The last request is signalled, and its CQE speaks for all.
    #[inline(always)]
    pub fn ring(self) -> Result<Token, Error> {
        self.finish(true)
    }

    /// Rings the doorbell and asks for no CQE. A later one will speak for these requests too; the
    /// dedicated queue sees to that when asked about them.
    #[inline(always)]
    pub fn ring_unsignalled(self) -> Result<Token, Error> {
        self.finish(false)
    }

    /// Takes back the requests that `add` has made and not submitted, if it fails.
    pub(crate) fn whole_or_nothing(
        &mut self,
        add: impl FnOnce(&mut Self) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let checkpoint = self.queue.sender().checkpoint();
        add(self).map_err(|error| self.queue.sender().refuse(checkpoint, error))
    }

    #[inline(always)]
    fn finish(self, signalled: bool) -> Result<Token, Error> {
        let from = self.stream.unwrap_or(self.queue.sender().encoder.ring.published());
        self.queue.submit(signalled)?;
        let token = self.queue.sender().token(from);
        std::mem::forget(self);
        Ok(token)
    }

    unsafe fn change(&mut self, key: &Mkey, request: Request, new: State) -> Result<(), Error> {
        // SAFETY: the promise made for the request.
        unsafe { change(self.queue, self.stream, key.state(), request, new) }
    }

    unsafe fn load(
        &mut self,
        key: &Mkey,
        request: Request,
        table: impl Table,
        new: State,
    ) -> Result<(), Error> {
        // SAFETY: the promise made for the request.
        unsafe { load(self.queue, self.stream, key.state(), Update::new(request, table), new) }
    }
}

impl<Q: Sends> Drop for Batch<'_, Q> {
    #[inline(always)]
    fn drop(&mut self) {
        self.queue.sender().abort();
    }
}

#[inline(always)]
fn state(sender: &Sender, key: &Mkey, check: Check) -> Result<State, Error> {
    if !key.belongs_to(sender.nic.device()) {
        return Err(Error::Foreign("key"));
    }
    let state = key.state().get();
    match (check, state.is_live()) {
        (Check::Free, true) => Err(Error::KeyLive(state.key())),
        (Check::Live, false) => Err(Error::KeyFree(state.key())),
        _ => Ok(state),
    }
}

#[inline(always)]
fn registration(
    sender: &Sender,
    key: Key,
    table: &impl Table,
    access: Access,
    rare: Access,
) -> Request {
    with_access(Request::register(key, table, &sender.encoder.limits.caps), access, rare)
}

#[inline(always)]
fn with_access(request: Request, access: Access, rare: Access) -> Request {
    request.access(access - Access::LOCAL_READ, STATED | rare)
}

#[inline(always)]
fn check_fit(key: &Mkey, table: &impl Table, first_block: u64) -> Result<(), Error> {
    let spec = key.spec();
    if table.mode() != spec.mode {
        return Err(Error::WrongMode { table: table.mode(), key: spec.mode });
    }
    if let (Mode::Ksm, Some(shift)) = (table.mode(), table.page_shift())
        && shift != spec.page_shift
    {
        return Err(Error::WrongSlotSize { table: shift, key: spec.page_shift });
    }
    let block_entries = table.mode().block_entries();
    let end = (first_block as usize).saturating_mul(block_entries).saturating_add(table.entries());
    within("the number of entries for this key", end, key.capacity())
}
