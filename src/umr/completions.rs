//! Reading a CQ.
#![allow(unsafe_code)]

use std::mem::offset_of;
use std::time::Instant;

use super::doorbell;
use crate::device::RawCompletionQueue;
use crate::wire::{Completion, Cqe, CqeOpcode};

/// The consumer's end of a CQ that nothing else polls.
#[derive(Debug)]
pub struct CompletionQueue {
    raw: RawCompletionQueue,
    consumed: u32,
}

// SAFETY: the ring and the record are tied to no thread.
unsafe impl Send for CompletionQueue {}
// SAFETY: its pointers are followed only through `&mut self`.
unsafe impl Sync for CompletionQueue {}

impl CompletionQueue {
    /// Takes over a CQ of which nothing has been consumed.
    ///
    /// # Safety
    ///
    /// `raw` is as its fields describe whenever this is polled, and nothing else polls it.
    pub unsafe fn new(raw: RawCompletionQueue) -> Self {
        Self { raw, consumed: 0 }
    }

    /// Takes the next completion, if the device has written one.
    #[inline]
    pub fn poll(&mut self) -> Option<Completion> {
        let RawCompletionQueue { ring, entries, entry_bytes, record } = self.raw;
        let slot_end = ((self.consumed & (entries - 1)) as usize + 1) * entry_bytes as usize;
        // SAFETY: the CQE is the last 64 bytes of a slot of the ring.
        let cqe = unsafe { ring.add(slot_end - size_of::<Cqe>()) };
        // SAFETY: as above; volatile, since the device may be writing it.
        let op_own = unsafe { cqe.add(offset_of!(Cqe, op_own)).read_volatile() };
        let odd_lap = self.consumed & entries != 0;
        if op_own >> 4 == CqeOpcode::Invalid.into() || (op_own & 1 == 1) != odd_lap {
            return None;
        }
        // The owner bit vouches for the rest only if it is read first.
        doorbell::from_device();
        // SAFETY: the slot is ours until the record moves past it, and any bytes are a `Cqe`.
        let completion = unsafe { cqe.cast::<Cqe>().as_ref() }.parse();
        self.consumed = self.consumed.wrapping_add(1);
        // The slot must be read before the device may write it again. x86-64 keeps that order.
        if cfg!(target_arch = "x86_64") {
            doorbell::to_device()
        } else {
            doorbell::from_device()
        }
        // SAFETY: the promise made to `new`.
        unsafe { doorbell::write_record(record, self.consumed & 0xff_ffff) };
        Some(completion)
    }
}

/// Calls `poll` until it has an answer or the deadline has passed; at least once.
pub(super) fn spin<R>(deadline: Instant, mut poll: impl FnMut() -> Option<R>) -> Option<R> {
    // A UMR takes microseconds. If it takes longer, others may as well have the CPU.
    const SPINS_BEFORE_YIELDING: u32 = 1000;
    let mut spins = 0;
    loop {
        // A thread that was descheduled past the deadline still gets a last look.
        let late = spins > 0 && Instant::now() >= deadline;
        match poll() {
            None if !late && spins < SPINS_BEFORE_YIELDING => spins += 1,
            None if !late => std::thread::yield_now(),
            answer => return answer,
        }
    }
}
