//! Requests on keys, gathered under one doorbell.
#![allow(unsafe_code)]

use super::encoder::{HEADER_BLOCKS, within};
use super::sender::Post;
use super::staging::Lane;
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
/// - The key is not dropped, nor posted on another queue, until the request has ended or the
///   batch has been dropped.
/// - The device and the key's holders may access the memory that the key names, with the key's
///   rights, until an invalidation of the key is done or the key is destroyed.
#[derive(Debug)]
#[must_use = "dropping a batch takes its requests back"]
pub struct Batch<'q, Q: Post> {
    pub(super) queue: &'q mut Q,
    pub(super) from: u64,
    /// Submit and wait when room runs out, instead of refusing.
    streaming: bool,
}

impl<'q, Q: Post> Batch<'q, Q> {
    #[inline(always)]
    pub(super) fn new(queue: &'q mut Q, streaming: bool) -> Self {
        Self { from: queue.sender().encoder.ring.head(), queue, streaming }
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
        let old = self.state(key, Check::Free)?;
        check_fit(key, &table, 0)?;
        let new = old.next_tag().live(true).granting(access - Access::LOCAL_READ);
        let request =
            Request::register(new.key(), &table, &self.queue.sender().encoder.limits.caps);
        // SAFETY: the caller's promise.
        unsafe { self.load(key, with_access(request, access, old), table, old, new) }?;
        Ok(new.key())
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
        let live = self.state(key, Check::Live)?;
        check_fit(key, &table, 0)?;
        let sender = self.queue.sender();
        let caps = sender.encoder.limits.caps;
        if table.blocks() <= sender.encoder.limits.inline_blocks {
            // SAFETY: the caller's promise.
            return unsafe {
                self.load(key, Request::replace(live.key(), &table, &caps), table, live, live)
            };
        }

        let request = Request::register(live.key(), &table, &caps);
        sender.encoder.limits.check_whole(&request, &table)?;
        check_size(sender, &table, self.streaming)?;
        let free = live.live(false);
        // The check keeps a key that a peer or a failure has freed from coming back.
        let revoke = Request::invalidate(live.key()).check(Check::Live);
        // SAFETY: the caller's promise.
        self.whole_or_nothing(|batch| unsafe {
            batch.change(key, revoke, true, live, free)?;
            batch.load(key, request, table, free, live)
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
        let live = self.state(key, Check::Live)?;
        let sender = self.queue.sender();
        let patch = if sender.nic.support().offsets { patch } else { patch.widened_to_start() };
        check_fit(key, &patch, patch.first_block())?;
        let request = Request::update(live.key(), patch.first_block());
        let request = patch.new_len().map_or(request, |bytes| request.len(bytes));
        sender.encoder.limits.check_whole(&request, &patch)?;
        // SAFETY: the caller's promise.
        unsafe { self.load(key, request, patch, live, live) }
    }

    /// Changes the rights of a live key.
    ///
    /// # Safety
    ///
    /// See [`Batch`].
    pub unsafe fn set_access(&mut self, key: &mut Mkey, access: Access) -> Result<(), Error> {
        let old = self.state(key, Check::Live)?;
        let request = with_access(Request::new(old.key()).check(Check::Live), access, old);
        // SAFETY: the caller's promise.
        unsafe { self.change(key, request, true, old, old.granting(access - Access::LOCAL_READ)) }
    }

    /// Gives a live key its next tag, so that its old value stops working, and returns the new.
    ///
    /// # Safety
    ///
    /// See [`Batch`].
    pub unsafe fn retag(&mut self, key: &mut Mkey) -> Result<Key, Error> {
        let old = self.state(key, Check::Live)?;
        let new = old.next_tag();
        let request = Request::new(new.key()).check(Check::Live).tag(new.key().tag());
        // SAFETY: the caller's promise.
        unsafe { self.change(key, request, true, old, new) }?;
        Ok(new.key())
    }

    /// Makes a key free, whatever its state.
    ///
    /// # Safety
    ///
    /// See [`Batch`].
    #[inline(always)]
    pub unsafe fn invalidate(&mut self, key: &mut Mkey) -> Result<(), Error> {
        let old = self.state(key, Check::None)?;
        // SAFETY: the caller's promise.
        unsafe { self.change(key, Request::invalidate(old.key()), true, old, old.live(false)) }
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
        let token = self.queue.sender().token(self.from);
        self.queue.submit(signalled)?;
        std::mem::forget(self);
        Ok(token)
    }

    #[inline(always)]
    fn state(&mut self, key: &Mkey, check: Check) -> Result<State, Error> {
        if !key.belongs_to(self.queue.sender().nic.device()) {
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
    fn await_ring(&mut self, key: Key, blocks: usize) -> Result<(), Error> {
        while self.streaming && self.queue.sender().encoder.room() < blocks {
            let own = self.queue.sender().token(self.from).about(key);
            if !self.queue.make_room(own, true)? {
                break;
            }
        }
        Ok(())
    }

    /// Appends a UMR with no table.
    #[inline(always)]
    unsafe fn change(
        &mut self,
        key: &Mkey,
        request: Request,
        revokes: bool,
        old: State,
        new: State,
    ) -> Result<(), Error> {
        self.await_ring(old.key(), HEADER_BLOCKS)?;
        let request = request.fence(self.queue.fence(revokes));
        let sender = self.queue.sender();
        sender.encoder.push(request)?;
        // SAFETY: the promise made for the request.
        unsafe { sender.record(key, old, new) };
        Ok(())
    }

    /// Appends the UMRs that carry `table`.
    #[inline(always)]
    unsafe fn load(
        &mut self,
        key: &Mkey,
        request: Request,
        table: impl Table,
        old: State,
        new: State,
    ) -> Result<(), Error> {
        let request = request.fence(self.queue.fence(old.is_live()));
        if table.blocks() > self.queue.sender().encoder.limits.inline_blocks {
            let (update, from) = (Update::new(request, table), self.streaming.then_some(self.from));
            // SAFETY: the promise made for the request.
            return unsafe { load_staged(self.queue, from, key, update, new) };
        }
        self.await_ring(old.key(), HEADER_BLOCKS + table.blocks())?;
        let sender = self.queue.sender();
        sender.encoder.push_inline(request, table)?;
        // SAFETY: the promise made for the request.
        unsafe { sender.record(key, old, new) };
        Ok(())
    }
}

impl<Q: Post> Drop for Batch<'_, Q> {
    #[inline(always)]
    fn drop(&mut self) {
        self.queue.sender().abort();
    }
}

/// Sends a table by pointer. A stream, which began at `streaming_from`, submits each chunk as
/// it is filled and waits only when it has no room for the next.
#[inline(never)]
unsafe fn load_staged<Q: Post, T: Table>(
    queue: &mut Q,
    streaming_from: Option<u64>,
    key: &Mkey,
    mut update: Update<T>,
    new: State,
) -> Result<(), Error> {
    let (old, streaming) = (key.state().get(), streaming_from.is_some());
    check_size(queue.sender(), &update.table, streaming)?;
    let checkpoint = queue.sender().checkpoint();
    let mut lane = if streaming { Lane::Patient } else { Lane::Urgent };
    let mut send = || loop {
        let sender = queue.sender();
        match (sender.push_chunk(&mut update, &mut lane), streaming_from) {
            (Ok(()), _) => {
                let last = update.blocks_left() == 0;
                // SAFETY: the promise made for the request.
                unsafe { sender.record(key, old, if last { new } else { old }) };
                if last {
                    return Ok(());
                } else if streaming {
                    queue.submit(true)?;
                }
            }
            (Err(full @ Error::Full { .. }), Some(from)) => {
                let (own, block) = (sender.token(from).about(old.key()), lane != Lane::Patient);
                if !queue.make_room(own, block)? {
                    return Err(full);
                }
                lane = if block { lane } else { Lane::Urgent };
            }
            (Err(error), _) => return Err(error),
        }
    };
    send().map_err(|error| queue.sender().refuse(checkpoint, error))
}

#[inline(always)]
fn with_access(request: Request, access: Access, state: State) -> Request {
    request.access(access - Access::LOCAL_READ, STATED | state.ever_granted())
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
    within("the number of entries for this key", end, key.blocks() * block_entries)
}

fn check_size(
    sender: &super::sender::Sender,
    table: &impl Table,
    waits: bool,
) -> Result<(), Error> {
    let what = match sender.nic.support().offsets {
        true => "the number of entries that one batch must stage",
        false => "without table offsets, the number of entries that one WQE must carry",
    };
    let limit = sender.staging.max_table_blocks(waits).saturating_mul(table.mode().block_entries());
    within(what, table.entries(), limit)
}
