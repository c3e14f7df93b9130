//! The mapper: its pool, and mapping on the dedicated queue.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::task::{Poll, ready};
use std::time::Instant;

use super::data::Attached;
use super::ledger::{Job, Ledger, Source};
use super::options::REMOTE;
use super::slot::{Holder, Keys, Phase, Posted};
use super::{Counters, Error, MapperConfig, Mapping, Options, Plan, Refused, Scatter, Window};
use crate::mkey::Mkey;
use crate::mtt::Sge;
use crate::umr::{self, Nic, Queue};
use crate::wire::{Access, KeySpec};

/// Puts scatter lists under keys, and holds their buffers for as long as the device can reach
/// them. One for each thread: it has its own queue and its own pool of keys, and takes no lock.
///
/// Once it has seen its working set, mapping, unmapping and polling allocate nothing and call
/// neither kernel nor firmware.
///
/// Dropping it destroys its keys and frees its buffers. It leaks those that the device may still
/// reach: where it will not destroy a key, or where a request on a data QP is not known to have
/// ended, so call [`completed`](Self::completed) or [`died`](Self::died) first.
///
/// # Panics
///
/// Every method that takes a [`Mapping`] or an [`Unmapping`](super::Unmapping) panics if another
/// mapper made it.
#[derive(Debug)]
pub struct Mapper {
    pub(super) queue: Queue,
    pub(super) qps: Vec<Attached>,
    pub(super) ledger: Ledger,
    pub(super) config: MapperConfig,
    /// The slots with an invalidation on the dedicated queue, oldest first.
    pub(super) revoking: VecDeque<usize>,
    /// Some dirty slot must not wait, even in lazy mode.
    pub(super) overdue: bool,
}

impl Mapper {
    /// Brings up a queue and fills the pool.
    pub fn new(nic: &Nic, config: &MapperConfig) -> Result<Self, Error> {
        let (queue, ledger) = (Queue::new(nic, &config.queue)?, Ledger::new(nic));
        let (qps, revoking) = Default::default();
        let mut mapper = Self { queue, qps, ledger, config: *config, revoking, overdue: false };
        let caps = nic.capabilities();
        if caps.indirect {
            let entries = config.key_entries.min(1 << caps.max_klm_entries.max(1).ilog2());
            mapper.reserve(KeySpec::klm(entries), config.keys)?;
        }
        Ok(mapper)
    }

    /// Adds `count` keys like `spec` to the pool, for good. Its entries are rounded up to a power
    /// of two, and whether peers may invalidate it goes by the mapper's own setting.
    pub fn reserve(&mut self, spec: KeySpec, count: usize) -> Result<(), Error> {
        let Ledger { pool, nic, .. } = &mut self.ledger;
        Ok(pool.grow(spec, count, true, key_maker(nic, &self.config))?)
    }

    /// Says how `list` would be mapped on the dedicated queue, and creates whatever keys that
    /// needs and the pool lacks. Like `reserve` and `maintain`, it is for outside the hot path.
    pub fn prepare(&mut self, list: &Scatter, options: impl Into<Options>) -> Result<Plan, Error> {
        self.prepare_for(list.fragments(), Some(list), options.into())
    }

    /// As [`prepare`](Self::prepare), for [`map_raw`](Self::map_raw).
    pub fn prepare_raw(
        &mut self,
        list: &[Sge],
        options: impl Into<Options>,
    ) -> Result<Plan, Error> {
        self.prepare_for(list, None, options.into())
    }

    fn prepare_for(
        &mut self,
        list: &[Sge],
        owner: Option<&Scatter>,
        options: Options,
    ) -> Result<Plan, Error> {
        let plan = self.ledger.plan(list, owner, options, self.queue.max_table_blocks())?;
        let mut needs = self.ledger.key_specs(&plan);
        // A large key can stand in for a small one, so the large are seen to first.
        needs.sort_by_key(|need| std::cmp::Reverse(need.entries));
        let Ledger { pool, nic, .. } = &mut self.ledger;
        for (need, count) in needs.iter().zip(1_usize..) {
            let lacking = count.saturating_sub(pool.available(need));
            pool.grow(*need, lacking, false, key_maker(nic, &self.config))?;
        }
        Ok(plan)
    }

    /// Grows the pool where it has run dry since the last call, and trims it where keys have
    /// lain idle. Call it now and then, outside the hot path.
    pub fn maintain(&mut self) -> Result<(), Error> {
        self.reap();
        let Ledger { pool, nic, .. } = &mut self.ledger;
        Ok(pool.upkeep(key_maker(nic, &self.config))?)
    }

    /// Posts the UMRs that put `list` under one key. [`poll`](Self::poll) or
    /// [`wait`](Self::wait) gives that key once the device can use it.
    ///
    /// A list that fits inside a WQE never waits: a full queue refuses it. A longer one waits if
    /// the ring, or the staging and the emergency buffer, are full.
    #[inline]
    pub fn map(
        &mut self,
        mut list: Scatter,
        options: impl Into<Options>,
    ) -> Result<Mapping, Refused<Scatter>> {
        // SAFETY: the slot owns the list from here on.
        let mapped = unsafe { self.map_source(Source::Owned(&mut list), options.into()) };
        self.ledger.adopt(mapped, list)
    }

    /// As [`map`](Self::map), for memory that the caller keeps: `ibv_sge`s as they are.
    ///
    /// # Safety
    ///
    /// Every fragment lies in a region of the mapper's PD. The device and the peer may access
    /// it, as the direction says, until [`reclaim`](Self::reclaim) has succeeded.
    #[inline]
    pub unsafe fn map_raw(
        &mut self,
        list: &[Sge],
        options: impl Into<Options>,
    ) -> Result<Mapping, Error> {
        // SAFETY: the caller's promise.
        unsafe { self.map_source(Source::Raw(list), options.into()) }
    }

    #[inline(always)]
    unsafe fn map_source(
        &mut self,
        source: Source<'_>,
        options: Options,
    ) -> Result<Mapping, Error> {
        let max_blocks = self.queue.max_table_blocks();
        let plan = self.ledger.plan(source.fragments(), source.owner(), options, max_blocks)?;
        let plan = self.ledger.affordable(plan);
        // A KLM list under one key is so common that it gets a copy of the code to itself.
        if let Some(plan) = plan.as_one_klm_key()
            && !self.needs_reaping()
            && let Ok(keys) = self.ledger.take_keys(&plan)
        {
            // SAFETY: the caller's promise.
            return unsafe { self.post(Job { source, plan, options }, keys) };
        }
        // SAFETY: the caller's promise.
        unsafe { self.take_and_post(Job { source, plan, options }) }
    }

    #[inline(always)]
    fn needs_reaping(&self) -> bool {
        self.queue.is_crowded() || self.ledger.inbox.has_mail()
    }

    #[inline(never)]
    unsafe fn take_and_post(&mut self, job: Job<'_>) -> Result<Mapping, Error> {
        if self.needs_reaping() {
            self.reap();
        }
        let keys = self.ledger.take_keys(&job.plan).or_else(|_| {
            self.flush();
            self.reap();
            self.ledger.take_keys(&job.plan).inspect_err(|_| self.ledger.counters.exhaustions += 1)
        })?;
        // SAFETY: the caller's promise.
        unsafe { self.post(job, keys) }
    }

    #[inline(always)]
    unsafe fn post(&mut self, job: Job<'_>, mut keys: Keys) -> Result<Mapping, Error> {
        let Job { plan, options, .. } = job;
        let inline = plan.keys == 1 && self.queue.is_inline(&plan.key_spec());
        let before = self.queue.everything();
        let mut batch = self.queue.open(!inline);
        // SAFETY: a slot gets the keys if the device hears of them, and the caller's promise
        // covers the memory.
        let loaded = unsafe { self.ledger.load(job, &mut keys, &mut batch) };
        match loaded.and_then(|window| Ok((window, batch.ring()?))) {
            Ok((window, token)) => {
                let posted = if plan.keys > 0 { Posted::Dedicated(token) } else { Posted::Ended };
                Ok(self.ledger.issue(plan, options, keys, window, posted))
            }
            Err(error) => {
                self.discard((plan, options, keys), self.queue.everything() != before);
                Err(error)
            }
        }
    }

    /// Ends a load that failed. The WQE that opens the list to a peer is the last, so the caller
    /// can have it back; but keys that the device has heard of must be invalidated.
    #[cold]
    fn discard(&mut self, (plan, options, keys): (Plan, Options, Keys), posted: bool) {
        if posted {
            let (index, _) = self.ledger.enter(plan, options, keys, Posted::Ended);
            self.retire(index);
        } else {
            self.ledger.give_back(keys);
        }
    }

    /// Gives the mapping's address, length and key, once the device can use them.
    ///
    /// A mapping that has failed still holds its buffers: unmap it.
    #[inline(always)]
    pub fn poll(&mut self, mapping: &Mapping) -> Poll<Result<Window, Error>> {
        let index = self.ledger.index(&mapping.0);
        let slot = &mut self.ledger.slots[index];
        if let Posted::Dedicated(token) = slot.posted {
            ready!(self.queue.poll(token).map(|outcome| slot.end(outcome)));
        } else {
            ready!(self.settle(index));
        }
        let slot = &self.ledger.slots[index];
        Poll::Ready(match (slot.phase, &slot.failure) {
            (Phase::Mapped, None) => Ok(slot.window),
            (Phase::Mapped, Some(failure)) => Err(**failure),
            // Only the death of its QP revokes a mapping that has a handle.
            _ => Err(umr::Error::Dead.into()),
        })
    }

    /// Polls until the mapping is ready or the deadline has passed. On a data QP, where only the
    /// caller can see the completion, it does not wait: the error is [`Error::Pending`].
    pub fn wait(&mut self, mapping: &Mapping, deadline: Instant) -> Result<Window, Error> {
        if let Posted::Dedicated(token) = self.ledger.slots[self.ledger.index(&mapping.0)].posted
            && let Err(timeout @ umr::Error::Timeout) = self.queue.wait(token, deadline)
        {
            return Err(timeout.into());
        }
        match self.poll(mapping) {
            Poll::Ready(outcome) => outcome,
            Poll::Pending => Err(Error::Pending),
        }
    }

    /// How a mapping was made, and why.
    pub fn plan_of(&self, mapping: &Mapping) -> Plan {
        self.ledger.slots[self.ledger.index(&mapping.0)].plan
    }

    /// A mapping's list, for reading, unless a peer has ever been allowed to write it.
    pub fn contents(&self, mapping: &Mapping) -> Option<&Scatter> {
        let slot = &self.ledger.slots[self.ledger.index(&mapping.0)];
        slot.list.as_ref().filter(|_| {
            !slot.exposed.contains(Access::REMOTE_WRITE) && !matches!(slot.keys, Keys::Bounce(_))
        })
    }

    /// The contents of a mapping's buffer with this index, unless a peer has ever had any right
    /// to it. This is how a long-lived [`Source`](super::Direction::Source) gets new data.
    pub fn bytes_mut(&mut self, mapping: &Mapping, buffer: usize) -> Option<&mut [u8]> {
        let index = self.ledger.index(&mapping.0);
        let slot = &mut self.ledger.slots[index];
        let ours = !slot.exposed.intersects(REMOTE) && !matches!(slot.keys, Keys::Bounce(_));
        slot.list.as_mut().filter(|_| ours)?.bytes_mut(buffer)
    }

    /// What the mapper has done, and what it held at the last [`reap`](Self::reap).
    pub fn counters(&self) -> Counters {
        let mut counters = Counters { queue: self.queue.stats(), ..self.ledger.counters };
        counters.queue.emergency_uses += self.ledger.counters.queue.emergency_uses;
        counters.queue.emergency_uses +=
            self.qps.iter().map(|qp| qp.queue.emergency_uses()).sum::<u64>();
        for slot in &self.ledger.slots {
            let bytes = match (slot.phase, slot.holder) {
                (Phase::Vacant | Phase::Mapped | Phase::Clean, _) => continue,
                (Phase::Lost, _) | (_, Holder::Nobody) => &mut counters.quarantined_bytes,
                _ => &mut counters.dirty_bytes,
            };
            *bytes = bytes.saturating_add(slot.plan.len);
        }
        counters
    }

    /// Notes how a slot's latest request ended, if it has.
    #[inline(always)]
    pub(super) fn settle(&mut self, index: usize) -> Poll<()> {
        let slot = &mut self.ledger.slots[index];
        let status = if let Posted::Dedicated(token) = slot.posted {
            self.queue.status(token)
        } else if let Posted::Data(qp, token) = slot.posted {
            self.qps[qp].queue.status(token)
        } else {
            return if let Posted::Ended = slot.posted { Poll::Ready(()) } else { Poll::Pending };
        };
        status.map(|outcome| slot.end(outcome))
    }
}

impl Ledger {
    /// Gives a new mapping's slot its list, or else the list back to the caller.
    #[inline(always)]
    pub(super) fn adopt(
        &mut self,
        mapped: Result<Mapping, Error>,
        list: Scatter,
    ) -> Result<Mapping, Refused<Scatter>> {
        match mapped {
            Ok(mapping) => {
                // A vacant slot has no list, so there is nothing to drop.
                std::mem::forget(self.slots[mapping.0.slot].list.replace(list));
                Ok(mapping)
            }
            Err(error) => Err(Refused::new(error, list)),
        }
    }
}

fn key_maker(nic: &Nic, config: &MapperConfig) -> impl Fn(KeySpec) -> Result<Mkey, umr::Error> {
    |spec| nic.create_key(KeySpec { remote_invalidate: config.remote_invalidation, ..spec })
}
