//! The way back: invalidation, and giving up the buffers only once it is confirmed.
//!
//! A slot goes from mapped through dirty and revoking to clean. If its invalidation fails twice,
//! or cannot be posted at all, its keys are destroyed instead; if that fails too, it is lost.
#![allow(unsafe_code)]

use std::time::Instant;

use super::slot::{Holder, Keys, Phase, Posted};
use super::{Error, Mapper, Mapping, Refused, Scatter, Unmapping};
use crate::umr::{self, Batch, Sends};
use crate::wire::Key;

impl Mapper {
    /// Starts to revoke a mapping. It never waits and never fails.
    ///
    /// The invalidation goes on the dedicated queue: at once, unless the mapper is lazy, the ring
    /// is full, or the mapping's UMR on a data QP has not completed.
    #[inline]
    pub fn unmap(&mut self, mapping: Mapping) -> Unmapping {
        let index = self.ledger.index(&mapping.0);
        self.ledger.slots[index].holder = Holder::Unmapping;
        if !self.revoke_at_once(index) {
            self.retire(index);
        }
        Unmapping(mapping.0)
    }

    /// The usual unmap, which has no need to queue up: strict, of one key, and with room.
    #[inline(always)]
    fn revoke_at_once(&mut self, index: usize) -> bool {
        let (slot, mut batch) = (&mut self.ledger.slots[index], self.queue.batch());
        let usual = self.config.lazy.is_none()
            && matches!((slot.phase, &slot.keys), (Phase::Mapped, Keys::One(_)))
            && matches!(slot.posted, Posted::Ended | Posted::Dedicated(_));
        let Some(Ok(token)) = (usual && slot.invalidate(&mut batch).is_ok()).then(|| batch.ring())
        else {
            return false;
        };
        slot.await_revocation(Posted::Dedicated(token));
        self.revoking.push_back(index);
        true
    }

    /// Ends a mapping that the peer has invalidated, with no UMR of our own. `rkey` is the key
    /// that the receive's completion names; any other than the mapping's is refused.
    ///
    /// # Safety
    ///
    /// The caller has seen a successful completion of a send with invalidate for `rkey`, on a QP
    /// of the mapper's PD, since this mapping was made.
    pub unsafe fn peer_invalidated(
        &mut self,
        mapping: Mapping,
        rkey: Key,
    ) -> Result<Unmapping, Refused<Mapping>> {
        let index = self.ledger.index(&mapping.0);
        let slot = &mut self.ledger.slots[index];
        if rkey != slot.window.key {
            let error = Error::WrongKey { invalidated: rkey, mapped: slot.window.key };
            return Err(Refused::new(error, mapping));
        }
        // The peer's invalidation proves that the registration has run, but nothing about the
        // keys below a key of keys, or about a later request.
        let ran = matches!(slot.posted, Posted::Ended | Posted::Data(..)) && slot.failure.is_none();
        let (Keys::One(key), Phase::Mapped, true) = (&mut slot.keys, slot.phase, ran) else {
            return Ok(self.unmap(mapping));
        };
        key.peer_invalidated();
        slot.holder = Holder::Unmapping;
        self.ledger.clean(index);
        Ok(Unmapping(mapping.0))
    }

    /// Gives the list back if the device has confirmed that its key is dead.
    ///
    /// Otherwise the error is [`Error::Pending`], or [`Error::Quarantined`] if it never will.
    #[inline(always)]
    pub fn reclaim(&mut self, unmapping: Unmapping) -> Result<Scatter, Refused<Unmapping>> {
        let index = self.ledger.index(&unmapping.0);
        if self.ledger.slots[index].phase != Phase::Clean {
            self.reap();
        }
        match self.ledger.slots[index].phase {
            Phase::Clean => {
                self.ledger.slots[index].ticket = Some(unmapping.0);
                Ok(self.ledger.vacate(index).unwrap_or_default())
            }
            Phase::Lost => Err(Refused::new(Error::Quarantined, unmapping)),
            _ => Err(Refused::new(Error::Pending, unmapping)),
        }
    }

    /// Flushes, and waits until the list can be given back or the deadline has passed. It does
    /// not wait for a data QP, whose completions only the caller sees.
    pub fn reclaim_wait(
        &mut self,
        unmapping: Unmapping,
        deadline: Instant,
    ) -> Result<Scatter, Refused<Unmapping>> {
        let index = self.ledger.index(&unmapping.0);
        loop {
            self.flush();
            let slot = &self.ledger.slots[index];
            let token = match (slot.phase, slot.posted) {
                (Phase::Clean | Phase::Lost, _) | (_, Posted::Staged(_) | Posted::Data(..)) => {
                    break;
                }
                (Phase::Revoking, Posted::Dedicated(token)) => token,
                _ => self.queue.everything(),
            };
            if let Err(timeout @ umr::Error::Timeout) = self.queue.wait(token, deadline) {
                return Err(Refused::new(timeout, unmapping));
            }
            self.reap();
            if Instant::now() > deadline {
                break;
            }
        }
        self.reclaim(unmapping)
    }

    /// Collects completions, returns dead keys to the pool, revokes dropped mappings and posts
    /// the invalidations that are due. It waits only if the queue has to recover from an error.
    pub fn reap(&mut self) {
        self.queue.reap();
        while let Some(&index) = self.revoking.front()
            && self.settle(index).is_ready()
        {
            self.revoking.pop_front();
            self.conclude(index);
        }
        if self.ledger.inbox.has_mail() {
            self.adopt_orphans();
        }
        self.flush_if_due();
    }

    /// Posts the invalidations that wait, under one doorbell, as far as the ring has room. The
    /// rest follow at the next [`reap`](Self::reap).
    pub fn flush(&mut self) {
        if self.queue.is_dead() {
            return self.destroy_dirty();
        }
        let (ledger, first) = (&mut self.ledger, self.revoking.len());
        let mut batch = self.queue.batch();
        while let Some(&index) = ledger.dirty.front() {
            if ledger.slots[index].invalidate(&mut batch).is_err() {
                self.overdue = true;
                break;
            }
            ledger.dirty.pop_front();
            ledger.dirty_bytes = ledger.dirty_bytes.saturating_sub(ledger.slots[index].plan.len);
            self.revoking.push_back(index);
        }
        let Ok(token) = batch.ring() else { unreachable!("a doorbell cannot fail") };
        for &index in self.revoking.range(first..) {
            let slot = &mut ledger.slots[index];
            // Another mapping's failure in this batch is not this one's.
            let token =
                if let Keys::One(key) = &slot.keys { token.about(key.key()) } else { token };
            slot.await_revocation(Posted::Dedicated(token));
        }
        if ledger.dirty.is_empty() {
            (ledger.dirty_since, self.overdue) = (None, false);
        } else if self.revoking.len() == first && self.queue.is_idle() {
            self.destroy_dirty_front();
        }
    }

    #[inline]
    pub(super) fn flush_if_due(&mut self) {
        let ledger = &mut self.ledger;
        if ledger.dirty.is_empty() {
            return;
        }
        let due = self.config.lazy.is_none_or(|lazy| {
            self.overdue
                || ledger.dirty.len() >= lazy.max_count
                || ledger.dirty_bytes >= lazy.max_bytes
                || ledger.dirty_since.get_or_insert_with(Instant::now).elapsed() >= lazy.max_age
        });
        if due {
            self.flush();
        }
    }

    /// Sends a mapped slot on its way to clean.
    pub(super) fn retire(&mut self, index: usize) {
        self.mark_retired(index);
        self.flush_if_due();
    }

    #[inline]
    pub(super) fn mark_retired(&mut self, index: usize) {
        let slot = &mut self.ledger.slots[index];
        match (slot.phase, slot.posted) {
            // An invalidation on another queue could overtake the registration.
            (Phase::Mapped, Posted::Staged(_) | Posted::Data(..)) => {
                if self.settle(index).is_ready() {
                    self.ledger.soil(index);
                } else {
                    self.ledger.slots[index].phase = Phase::Blocked;
                }
            }
            (Phase::Mapped, _) => self.ledger.soil_or_finish(index),
            _ => {}
        }
    }

    #[cold]
    fn adopt_orphans(&mut self) {
        while let Some(index) = self.ledger.inbox.pop() {
            let slot = &mut self.ledger.slots[index];
            // Nobody chose to leave a dropped mapping's rkey working.
            self.overdue |= slot.holder == Holder::Mapping;
            slot.holder = Holder::Nobody;
            if slot.phase == Phase::Clean {
                self.ledger.free(index);
            } else {
                self.mark_retired(index);
            }
        }
    }

    /// Acts on an invalidation that has ended.
    #[inline(always)]
    pub(super) fn conclude(&mut self, index: usize) {
        let slot = &mut self.ledger.slots[index];
        if slot.failure.is_none() && !matches!(slot.keys, Keys::Bounce(_)) {
            self.ledger.clean(index);
        } else if slot.keys.pooled().is_empty() {
            self.ledger.soil_or_finish(index);
        } else if std::mem::replace(&mut slot.retried, true) {
            self.destroy_keys(index);
        } else {
            self.ledger.soil(index);
            self.overdue = true;
        }
    }

    #[cold]
    fn destroy_dirty(&mut self) {
        while !self.ledger.dirty.is_empty() {
            self.destroy_dirty_front();
        }
    }

    /// For a slot whose invalidations will never have room.
    #[cold]
    fn destroy_dirty_front(&mut self) {
        let ledger = &mut self.ledger;
        let Some(index) = ledger.dirty.pop_front() else { return };
        ledger.dirty_bytes = ledger.dirty_bytes.saturating_sub(ledger.slots[index].plan.len);
        self.destroy_keys(index);
    }

    /// The last resort, for a slot of which no WQE is outstanding on a queue that lives.
    #[cold]
    fn destroy_keys(&mut self, index: usize) {
        // A WQE that outlived its key would change the next key to get that index.
        let safe = !self.queue.is_dead() || self.queue.shut_down().is_ok();
        let (slot, mut gone) = (&mut self.ledger.slots[index], safe);
        slot.keys.drain(&mut self.ledger.spare_nests, |key| {
            self.ledger.pool.write_off(&key);
            if safe { gone &= key.destroy().is_ok() } else { std::mem::forget(key) }
        });
        if gone { self.ledger.clean(index) } else { slot.phase = Phase::Lost }
    }
}

impl super::slot::Slot {
    /// From here on, a failure is the invalidation's.
    #[inline(always)]
    pub(super) fn await_revocation(&mut self, posted: Posted) {
        (self.phase, self.posted, self.failure) = (Phase::Revoking, posted, None);
    }

    /// Adds an invalidation of every key to `batch`, the one that the peer has first; or none.
    #[inline(always)]
    pub(super) fn invalidate<Q: Sends>(
        &mut self,
        batch: &mut Batch<'_, Q>,
    ) -> Result<(), umr::Error> {
        // SAFETY: a slot keeps its keys until their requests have ended.
        unsafe {
            match self.keys.pooled() {
                [key] => batch.invalidate(key),
                keys => batch.whole_or_nothing(|batch| {
                    keys.iter_mut().rev().try_for_each(|key| batch.invalidate(key))
                }),
            }
        }
    }
}

impl super::ledger::Ledger {
    /// Queues a slot's invalidation, or ends it now if it has no key of ours.
    pub(super) fn soil_or_finish(&mut self, index: usize) {
        let slot = &mut self.slots[index];
        if !slot.keys.pooled().is_empty() {
            return self.soil(index);
        }
        match (std::mem::take(&mut slot.keys), &mut slot.list) {
            (Keys::Bounce(bounce), Some(list)) => match bounce.finish(list) {
                Ok(()) => self.clean(index),
                Err(_) => slot.phase = Phase::Lost,
            },
            _ => self.clean(index),
        }
    }
}

impl Drop for Mapper {
    fn drop(&mut self) {
        // From here `destroy_keys` knows whether the dedicated QP is really gone.
        let _ = self.queue.shut_down();
        for index in 0..self.ledger.slots.len() {
            let on_data_qp = self.settle(index).is_pending();
            let slot = &mut self.ledger.slots[index];
            // No list is freed until every slot is judged: a foreign owner's drop may panic.
            slot.holder = Holder::Mapping;
            if on_data_qp {
                std::mem::forget(std::mem::take(&mut slot.keys));
                slot.phase = Phase::Lost;
            } else if !slot.keys.pooled().is_empty() {
                self.destroy_keys(index);
            }
            let slot = &mut self.ledger.slots[index];
            if slot.phase == Phase::Lost {
                std::mem::forget((slot.list.take(), slot.displaced.take()));
            }
        }
    }
}
