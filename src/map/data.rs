//! Mapping on the caller's data QPs, in one doorbell with the sends.
#![allow(unsafe_code)]

use std::collections::VecDeque;

use super::ledger::{Job, Ledger, Source};
use super::slot::{Holder, Phase, Posted};
use super::{Error, Mapper, Mapping, Options, Refused, Scatter, Unmapping, Window};
use crate::mtt::Sge;
use crate::umr::{self, Batch, DataQueue, Token, Transfer};

/// A data QP that is attached to a [`Mapper`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct QpId {
    index: usize,
    queue: u64,
}

#[derive(Debug)]
pub(super) struct Attached {
    pub queue: DataQueue,
    /// The slots that have a request in the open batch.
    staged: Vec<usize>,
    /// The requests that have gone out, oldest first.
    sent: VecDeque<Sent>,
}

#[derive(Clone, Copy, Debug)]
struct Sent {
    slot: usize,
    token: Token,
    revokes: bool,
}

impl Mapper {
    /// Takes over the send side of a data QP, so that lists can be mapped on it.
    pub fn attach(&mut self, queue: DataQueue) -> Result<QpId, Refused<Box<DataQueue>>> {
        if !queue.serves(&self.ledger.nic) {
            return Err(Refused::new(umr::Error::Foreign("queue"), Box::new(queue)));
        }
        // A dead QP has no slots left, so a stack that reconnects does not make the list grow.
        let index = self.qps.iter().position(|qp| qp.queue.is_dead()).unwrap_or(self.qps.len());
        self.ledger.counters.queue.emergency_uses +=
            self.qps.get(index).map_or(0, |dead| dead.queue.emergency_uses());
        let id = QpId { index, queue: queue.id() };
        let (staged, sent) = Default::default();
        self.qps.splice(index..self.qps.len().min(index + 1), [Attached { queue, staged, sent }]);
        Ok(id)
    }

    /// An attached QP, for [`token_at`](DataQueue::token_at). Like every method that takes a
    /// [`QpId`], it refuses one that has died or is another mapper's.
    #[inline]
    pub fn data_queue(&self, qp: QpId) -> Result<&DataQueue, Error> {
        let queue = self.qps.get(qp.index).map(|it| &it.queue).filter(|it| it.id() == qp.queue);
        match queue {
            Some(queue) if queue.is_dead() => Err(umr::Error::Dead.into()),
            Some(queue) => Ok(queue),
            None => Err(umr::Error::Foreign("QP").into()),
        }
    }

    /// Opens a batch on a data QP.
    #[inline]
    pub fn batch(&mut self, qp: QpId) -> Result<MapBatch<'_>, Error> {
        let max_table_blocks = self.data_queue(qp)?.max_table_blocks();
        let starved = self.ledger.pool.is_starved();
        if starved {
            self.flush();
        }
        if starved || self.ledger.inbox.has_mail() {
            self.reap();
        }
        let Attached { queue, staged, sent } = &mut self.qps[qp.index];
        let ledger = &mut self.ledger;
        let open = Open { ledger, staged, sent, qp: qp.index, max_table_blocks };
        Ok(MapBatch { batch: queue.batch(), open })
    }

    /// Notes that a token's WQEs on a data QP, and all before them, have succeeded. Their
    /// mappings are ready now, and their unmappings can be reclaimed.
    ///
    /// # Safety
    ///
    /// As for [`DataQueue::completed`].
    pub unsafe fn completed(&mut self, qp: QpId, token: Token) -> Result<(), Error> {
        self.data_queue(qp)?;
        // SAFETY: the caller's promise.
        unsafe { self.qps[qp.index].queue.completed(token) }?;
        self.advance(qp.index);
        Ok(())
    }

    /// Notes that a data QP has stopped, and revokes on the dedicated queue every mapping that
    /// was made on it: an error on a QP does not revoke a key. They have failed; unmapping them
    /// gives their buffers back as usual.
    ///
    /// # Safety
    ///
    /// As for [`DataQueue::died`].
    pub unsafe fn died(&mut self, qp: QpId) -> Result<(), Error> {
        self.data_queue(qp)?;
        // A batch that was forgotten is still open.
        drop(self.batch(qp));
        // SAFETY: the caller's promise.
        unsafe { self.qps[qp.index].queue.died() };
        for index in 0..self.ledger.slots.len() {
            let slot = &mut self.ledger.slots[index];
            if slot.phase == Phase::Mapped && slot.qp == Some(qp.index) {
                self.mark_retired(index);
            }
        }
        self.overdue = true;
        self.advance(qp.index);
        Ok(())
    }

    /// Moves on the slots that waited for a data QP.
    fn advance(&mut self, qp: usize) {
        while let Some(&Sent { slot, token, revokes }) = self.qps[qp].sent.front()
            && self.qps[qp].queue.status(token).is_ready()
        {
            self.qps[qp].sent.pop_front();
            // After a peer's invalidation the slot may have moved on, to a request still pending.
            if self.settle(slot).is_pending() {
                continue;
            }
            if revokes {
                self.conclude(slot);
            } else if self.ledger.slots[slot].phase == Phase::Blocked {
                self.ledger.soil(slot);
            }
        }
        self.flush_if_due();
    }
}

/// Maps, unmaps and transfers that go to a data QP under one doorbell, or not at all.
///
/// If the batch is dropped, the mappings that needed a UMR fail with [`Error::Aborted`], and its
/// unmappings go to the dedicated queue.
#[derive(Debug)]
#[must_use = "dropping a batch takes its requests back"]
pub struct MapBatch<'m> {
    /// Dropped first, so that the keys have their old states before the slots move on.
    pub(super) batch: Batch<'m, DataQueue>,
    pub(super) open: Open<'m>,
}

/// The mapper's side of an open batch.
#[derive(Debug)]
pub(super) struct Open<'m> {
    ledger: &'m mut Ledger,
    staged: &'m mut Vec<usize>,
    sent: &'m mut VecDeque<Sent>,
    qp: usize,
    max_table_blocks: usize,
}

impl MapBatch<'_> {
    /// As [`Mapper::map`], but it never waits. Until the UMR has completed, the key is good only
    /// for what follows it on this QP, so only this batch gives it: see [`window`](Self::window).
    #[inline]
    pub fn map(
        &mut self,
        mut list: Scatter,
        options: impl Into<Options>,
    ) -> Result<Mapping, Refused<Scatter>> {
        // SAFETY: the slot owns the list from here on.
        let mapped = unsafe { self.map_source(Source::Owned(&mut list), options.into()) };
        self.open.ledger.adopt(mapped, list)
    }

    /// As [`map`](Self::map), for memory that the caller keeps.
    ///
    /// # Safety
    ///
    /// As for [`Mapper::map_raw`].
    #[inline]
    pub unsafe fn map_raw(
        &mut self,
        list: &[Sge],
        options: impl Into<Options>,
    ) -> Result<Mapping, Error> {
        // SAFETY: the caller's promise.
        unsafe { self.map_source(Source::Raw(list), options.into()) }
    }

    unsafe fn map_source(
        &mut self,
        source: Source<'_>,
        options: Options,
    ) -> Result<Mapping, Error> {
        let Open { ledger, staged, qp, max_table_blocks, .. } = &mut self.open;
        let plan = ledger.plan(source.fragments(), source.owner(), options, *max_table_blocks)?;
        let plan = ledger.affordable(plan);
        let mut keys = ledger.take_keys(&plan).inspect_err(|_| ledger.counters.exhaustions += 1)?;
        // SAFETY: a slot gets the keys, and the caller's promise covers the memory.
        let window =
            unsafe { ledger.load(Job { source, plan, options }, &mut keys, &mut self.batch) }
                .inspect_err(|_| ledger.give_back(std::mem::take(&mut keys)))?;
        let posted = if plan.keys > 0 { Posted::Staged(*qp) } else { Posted::Ended };
        let mapping = ledger.issue(plan, options, keys, window, posted);
        ledger.slots[mapping.0.slot].qp = Some(*qp);
        staged.extend((plan.keys > 0).then_some(mapping.0.slot));
        Ok(mapping)
    }

    /// The address, length and key of a mapping of this batch, for its later requests; or of one
    /// that is known to be ready.
    #[inline]
    pub fn window(&self, mapping: &Mapping) -> Option<Window> {
        let slot = &self.open.ledger.slots[self.open.ledger.index(&mapping.0)];
        let ordered = match slot.posted {
            Posted::Ended => true,
            Posted::Staged(qp) => qp == self.open.qp,
            Posted::Dedicated(_) | Posted::Data(..) => false,
        };
        (ordered && slot.phase == Phase::Mapped && slot.failure.is_none()).then_some(slot.window)
    }

    /// As [`Mapper::unmap`], with the invalidation on this QP, behind its earlier RDMA reads.
    ///
    /// It is refused if the ring is full, or if the mapping has a request on another queue that
    /// is not known to have ended.
    pub fn unmap(&mut self, mapping: Mapping) -> Result<Unmapping, Refused<Mapping>> {
        let Open { ledger, staged, qp, .. } = &mut self.open;
        let index = ledger.index(&mapping.0);
        let slot = &mut ledger.slots[index];
        let in_batch = match slot.posted {
            _ if slot.phase != Phase::Mapped => false,
            Posted::Ended => false,
            Posted::Data(on, _) if on == *qp => false,
            Posted::Staged(on) if on == *qp => true,
            _ => return Err(Refused::new(Error::Pending, mapping)),
        };
        if slot.phase == Phase::Mapped {
            // With no key there is no WQE, but the buffers still wait for what is ahead of it.
            if let Err(error) = slot.invalidate(&mut self.batch) {
                return Err(Refused::new(error, mapping));
            }
            slot.phase = Phase::Revoking;
            // Until the doorbell, `posted` stays as it is, for the batch may be dropped.
            if !in_batch {
                staged.push(index);
            }
        }
        ledger.slots[index].holder = Holder::Unmapping;
        Ok(Unmapping(mapping.0))
    }

    /// Adds a send, a read or a write.
    ///
    /// # Safety
    ///
    /// As for [`Batch::transfer`].
    #[inline]
    pub unsafe fn transfer(&mut self, transfer: Transfer) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        Ok(unsafe { self.batch.transfer(transfer) }?)
    }

    /// Adds a WQE of the caller's own making.
    ///
    /// # Safety
    ///
    /// As for [`Batch::raw`].
    pub unsafe fn raw(&mut self, wqe: &[u8]) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        Ok(unsafe { self.batch.raw(wqe) }?)
    }

    /// As [`Batch::ring`]. The token is for [`Mapper::completed`].
    #[inline]
    pub fn ring(self) -> Result<Token, Error> {
        self.open.finish(self.batch.ring())
    }

    /// As [`Batch::ring_unsignalled`].
    #[inline]
    pub fn ring_unsignalled(self) -> Result<Token, Error> {
        self.open.finish(self.batch.ring_unsignalled())
    }
}

#[cfg(feature = "mlx5dv")]
impl MapBatch<'_> {
    /// As [`Batch::set_wr_id`].
    pub fn set_wr_id(&mut self, wr_id: u64) {
        self.batch.set_wr_id(wr_id);
    }

    /// As [`Batch::ring_with`].
    ///
    /// # Safety
    ///
    /// As there.
    pub unsafe fn ring_with(
        self,
        requests: &[umr::VerbsRequest],
        build: impl FnMut(usize, *mut crate::device::sys::ibv_qp_ex),
    ) -> Result<Token, Error> {
        // SAFETY: the caller's promise.
        self.open.finish(unsafe { self.batch.ring_with(requests, build) })
    }
}

impl Open<'_> {
    #[inline]
    pub(super) fn finish(self, rung: Result<Token, umr::Error>) -> Result<Token, Error> {
        let token = rung?;
        for index in self.staged.drain(..) {
            let slot = &mut self.ledger.slots[index];
            slot.posted = Posted::Data(self.qp, token);
            let revokes = slot.phase == Phase::Revoking;
            if revokes {
                slot.await_revocation(slot.posted);
            }
            self.sent.push_back(Sent { slot: index, token, revokes });
        }
        Ok(token)
    }
}

impl Drop for Open<'_> {
    #[inline]
    fn drop(&mut self) {
        for index in self.staged.drain(..) {
            let slot = &mut self.ledger.slots[index];
            match (slot.posted, slot.phase) {
                // The device never heard of these keys, and the batch has restored their states.
                (Posted::Staged(_), Phase::Mapped) => {
                    slot.posted = Posted::Ended;
                    slot.fail(Error::Aborted);
                    slot.keys.drain(&mut self.ledger.spare_nests, |key| self.ledger.pool.give(key));
                }
                (Posted::Staged(_), _) => self.ledger.clean(index),
                // Only its invalidation was in the batch.
                (Posted::Ended, _) => self.ledger.soil_or_finish(index),
                _ => slot.phase = Phase::Blocked,
            }
        }
    }
}
