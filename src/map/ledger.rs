//! From a list to posted UMRs: the plan, a slot, its keys and their tables. The same steps serve
//! the dedicated queue and a data QP.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use super::bounce::{self, Bounce};
use super::buffer::device_id;
use super::options::REMOTE;
use super::plan::Node;
use super::slot::{Holder, Inbox, Keys, Phase, Posted, Slot, Ticket};
use super::{Counters, Direction, Error, Format, Mapping, Options, Plan, Planner, Scatter, Window};
use crate::mkey::{Mkey, Pool};
use crate::mtt::{Extent, Klms, Ksms, Pages, Repeat, Sge, Strand, Table};
use crate::umr::{self, Batch, Nic, Sends};
use crate::wire::{Access, KeySpec};

/// A list to map: one that we will own, or one that the caller vouches for.
pub(super) enum Source<'a> {
    Owned(&'a mut Scatter),
    Raw(&'a [Sge]),
}

impl Source<'_> {
    #[inline]
    pub fn fragments(&self) -> &[Sge] {
        match self {
            Self::Owned(list) => list.fragments(),
            Self::Raw(list) => list,
        }
    }

    #[inline]
    pub fn owner(&self) -> Option<&Scatter> {
        match self {
            Self::Owned(list) => Some(list),
            Self::Raw(_) => None,
        }
    }
}

/// A list, and how it is to be mapped.
pub(super) struct Job<'a> {
    pub source: Source<'a>,
    pub plan: Plan,
    pub options: Options,
}

/// Everything of a mapper but its queues.
#[derive(Debug)]
pub(super) struct Ledger {
    pub nic: Nic,
    device_id: usize,
    pub slots: Vec<Slot>,
    pub vacant: Vec<usize>,
    pub pool: Pool,
    pub spare_nests: Vec<Keys>,
    pub planner: Planner,
    pub counters: Counters,
    pub inbox: Arc<Inbox>,
    /// The slots whose invalidations can be posted, their bytes, and since when the first waits.
    pub dirty: VecDeque<usize>,
    pub dirty_bytes: u64,
    pub dirty_since: Option<Instant>,
    /// The DMA addresses of the last list planned.
    dma: Vec<Extent>,
}

impl Ledger {
    pub fn new(nic: &Nic) -> Self {
        let planner = Planner::new(nic.capabilities(), nic.support());
        let (slots, vacant, pool, counters, inbox, dirty, dma) = Default::default();
        let (nic, dirty_bytes, dirty_since) = (nic.clone(), 0, None);
        Self {
            device_id: device_id(nic.device()),
            nic,
            slots,
            vacant,
            pool,
            spare_nests: Vec::new(),
            planner,
            counters,
            inbox,
            dirty,
            dirty_bytes,
            dirty_since,
            dma,
        }
    }

    /// The slot that a handle stands for.
    #[inline]
    #[track_caller]
    pub fn index(&self, ticket: &Ticket) -> usize {
        assert!(Arc::ptr_eq(&ticket.inbox, &self.inbox), "the mapping is another mapper's");
        ticket.slot
    }

    #[inline(always)]
    pub fn plan(
        &mut self,
        fragments: &[Sge],
        owner: Option<&Scatter>,
        mut options: Options,
        max_table_blocks: usize,
    ) -> Result<Plan, Error> {
        self.dma.clear();
        if let Some(list) = owner {
            list.check(self.device_id, options.direction.access())?;
            options.expose_region &= list.allows(options.direction.access() & REMOTE);
            if self.nic.support().mtt {
                list.dma_extents(&mut self.dma);
            }
        }
        self.planner.max_table_blocks = max_table_blocks;
        self.planner.plan(fragments, &self.dma, &options)
    }

    /// `plan`, or a KLM list if it wants a table of pages and the pool has no key for one.
    #[inline(always)]
    pub fn affordable(&mut self, plan: Plan) -> Plan {
        match self.planner.fallback(plan) {
            Some(klm) if !self.pool.has(&plan.key_spec()) => klm,
            _ => plan,
        }
    }

    /// The keys that the last plan takes, children first.
    pub fn key_specs(&self, plan: &Plan) -> Vec<KeySpec> {
        match plan.keys {
            0 => Vec::new(),
            1 => vec![plan.key_spec()],
            _ => self.planner.nodes.iter().map(Node::key_spec).collect(),
        }
    }

    /// Takes the keys for the last plan from the pool: all or none.
    #[inline(always)]
    pub fn take_keys(&mut self, plan: &Plan) -> Result<Keys, Error> {
        let take = |pool: &mut Pool, need: KeySpec| {
            pool.take(&need).ok_or(Error::Exhausted { mode: need.mode, entries: need.entries })
        };
        match plan.keys {
            0 => Ok(Keys::None),
            1 => take(&mut self.pool, plan.key_spec()).map(Keys::One),
            _ => {
                let mut nest = match self.spare_nests.pop() {
                    Some(Keys::Nested(nest)) => nest,
                    _ => Box::default(),
                };
                let taken = self.planner.nodes.iter().try_for_each(|node| {
                    take(&mut self.pool, node.key_spec()).map(|key| nest.0.push(key))
                });
                let keys = Keys::Nested(nest);
                if let Err(error) = taken {
                    self.give_back(keys);
                    return Err(error);
                }
                Ok(keys)
            }
        }
    }

    /// Returns keys that are free to the pool.
    pub fn give_back(&mut self, mut keys: Keys) {
        keys.drain(&mut self.spare_nests, |key| self.pool.give(key));
    }

    /// Adds the UMRs for the last plan to `batch`: all of them or, unless the batch has had to
    /// submit some, none.
    ///
    /// # Safety
    ///
    /// `keys` are kept until their requests have ended, and the list's memory until they are free.
    #[inline(always)]
    pub unsafe fn load<Q: Sends>(
        &mut self,
        job: Job<'_>,
        keys: &mut Keys,
        batch: &mut Batch<'_, Q>,
    ) -> Result<Window, Error> {
        let Job { source, plan, options: Options { direction, base, .. } } = job;
        let (access, fragments) = (direction.access(), self.planner.merged(source.fragments()));
        let (addr, key) = match keys {
            Keys::One(key) => {
                let tables = Tables { planner: &self.planner, fragments, dma: &self.dma, base };
                // SAFETY: the caller's promise.
                (unsafe { tables.put(&plan, batch, key, Some(access)) }?, key.key())
            }
            Keys::Nested(nest) => {
                let keys = &mut nest.0;
                let (planner, start) = (&mut self.planner, base.unwrap_or(0));
                // SAFETY: the caller's promise.
                batch.whole_or_nothing(|batch| unsafe {
                    load_nested(planner, source.fragments(), keys, start, access, batch)
                })?;
                (start, keys[keys.len() - 1].key())
            }
            _ if plan.format == Format::Direct => (fragments[0].addr, fragments[0].lkey),
            _ => {
                let Source::Owned(list) = source else { return Err(bounce::FOREIGN) };
                let bounce = Bounce::new(&self.nic, list, plan.len, access)?;
                let Window { addr, key, .. } = bounce.window();
                *keys = Keys::Bounce(Box::new(bounce));
                (addr, key)
            }
        };
        Ok(Window { addr, len: plan.len, key })
    }

    /// Gives `keys` a slot, as a mapping that nobody holds yet.
    #[inline(always)]
    pub fn enter(
        &mut self,
        plan: Plan,
        options: Options,
        keys: Keys,
        posted: Posted,
    ) -> (usize, &mut Slot) {
        let index = self.vacant.pop().unwrap_or_else(|| self.add_slot());
        let slot = &mut self.slots[index];
        (slot.plan, slot.options, slot.exposed) = (plan, options, options.direction.access());
        (slot.phase, slot.holder, slot.posted) = (Phase::Mapped, Holder::Nobody, posted);
        (slot.retried, slot.qp) = (false, None);
        // A vacant slot has no keys, so there is nothing to drop.
        std::mem::forget(std::mem::replace(&mut slot.keys, keys));
        (index, slot)
    }

    #[cold]
    fn add_slot(&mut self) -> usize {
        self.slots.push(Slot {
            phase: Phase::Vacant,
            holder: Holder::Nobody,
            posted: Posted::Ended,
            failure: None,
            retried: false,
            qp: None,
            exposed: Access::empty(),
            window: Window::default(),
            plan: Plan::klm(0, 0),
            options: Direction::Source.into(),
            keys: Keys::None,
            list: None,
            displaced: None,
            ticket: None,
        });
        self.vacant.reserve(self.slots.len());
        self.dirty.reserve(self.slots.len() - self.dirty.len());
        self.slots.len() - 1
    }

    /// Adds the UMRs that point a slot's one key at the last list planned, and returns the key's
    /// new first address.
    ///
    /// # Safety
    ///
    /// As for `load`.
    pub unsafe fn reload<Q: Sends>(
        &mut self,
        index: usize,
        plan: &Plan,
        list: &[Sge],
        batch: &mut Batch<'_, Q>,
    ) -> Result<u64, umr::Error> {
        let (slot, fragments) = (&mut self.slots[index], self.planner.merged(list));
        let tables =
            Tables { planner: &self.planner, fragments, dma: &self.dma, base: slot.options.base };
        // SAFETY: as in `load`.
        unsafe { tables.put(plan, batch, &mut slot.keys.pooled()[0], None) }
    }

    /// Enters and counts a mapping that has been loaded, and makes its handle.
    #[inline(always)]
    pub fn issue(
        &mut self,
        plan: Plan,
        options: Options,
        keys: Keys,
        window: Window,
        posted: Posted,
    ) -> Mapping {
        self.counters.formats[plan.format as usize] += 1;
        self.counters.nested += u64::from(plan.keys > 1);
        self.counters.tag_wraps += u64::from(plan.keys > 0 && window.key.tag() == 0);
        let (index, slot) = self.enter(plan, options, keys, posted);
        (slot.holder, slot.window) = (Holder::Mapping, window);
        let ticket = slot.ticket.take();
        Mapping(
            ticket.unwrap_or_else(|| Box::new(Ticket { slot: index, inbox: self.inbox.clone() })),
        )
    }

    /// Queues a slot's invalidation.
    #[inline]
    pub fn soil(&mut self, index: usize) {
        self.slots[index].phase = Phase::Dirty;
        self.dirty.push_back(index);
        self.dirty_bytes = self.dirty_bytes.saturating_add(self.slots[index].plan.len);
    }

    /// Notes that nothing reaches a slot's buffers, and that its keys, if it has any, are free.
    #[inline(always)]
    pub fn clean(&mut self, index: usize) {
        let slot = &mut self.slots[index];
        slot.keys.drain(&mut self.spare_nests, |key| self.pool.give(key));
        (slot.phase, slot.posted) = (Phase::Clean, Posted::Ended);
        if slot.holder == Holder::Nobody {
            self.free(index);
        }
    }

    /// Empties a clean slot that nobody waits for, and frees its buffers.
    #[cold]
    pub fn free(&mut self, index: usize) {
        self.vacate(index);
    }

    /// Empties a clean slot, and returns its list.
    #[inline(always)]
    pub fn vacate(&mut self, index: usize) -> Option<Scatter> {
        let slot = &mut self.slots[index];
        slot.phase = Phase::Vacant;
        self.vacant.push(index);
        if slot.failure.is_some() || slot.displaced.is_some() {
            slot.forget_failure();
        }
        slot.list.take()
    }
}

/// What the tables of a plan are made from.
struct Tables<'a> {
    planner: &'a Planner,
    fragments: &'a [Sge],
    dma: &'a [Extent],
    base: Option<u64>,
}

impl Tables<'_> {
    /// Registers `key` with `access`, or without it replaces the key's table. Returns the key's
    /// first address.
    #[inline(always)]
    unsafe fn put<Q: Sends>(
        &self,
        plan: &Plan,
        batch: &mut Batch<'_, Q>,
        key: &mut Mkey,
        access: Option<Access>,
    ) -> Result<u64, umr::Error> {
        macro_rules! put {
            ($table:expr) => {{
                let table = $table;
                // SAFETY: the caller's promise.
                unsafe {
                    match access {
                        Some(access) => batch.register(key, table, access).map(drop),
                        None => batch.replace(key, table),
                    }
                }
                .map(|()| table.start())
            }};
        }
        let (list, start) = (self.fragments, self.base.unwrap_or(0));
        match plan.format {
            Format::Mtt => put!(Pages::best(self.dma, self.base, &self.planner.caps)?),
            Format::Ksm => put!(Ksms::spanning(list, key.spec().page_shift)?.at(start)?),
            Format::Repeat => {
                let Sge { addr, len, lkey } = list[0];
                let skip = list.get(1).map_or(0, |second| (second.addr - addr) as u32 - len);
                let strand = [Strand { addr, len, skip, lkey }];
                put!(Repeat::new(&strand, list.len() as u32).at(start))
            }
            _ => put!(Klms::new(list).at(start)),
        }
    }
}

/// Registers the keys of the planner's last key of keys, children first. Only the last has
/// remote rights.
#[cold]
unsafe fn load_nested<Q: Sends>(
    planner: &mut Planner,
    list: &[Sge],
    keys: &mut [Mkey],
    start: u64,
    access: Access,
    batch: &mut Batch<'_, Q>,
) -> Result<(), umr::Error> {
    for index in 0..keys.len() {
        let entries = match planner.nodes[index].clone() {
            Node::Leaf(range) => &planner.merged(list)[range],
            Node::Branch(range) => {
                let entries = &mut planner.branches[range];
                entries.iter_mut().for_each(|sge| sge.lkey = keys[sge.lkey.0 as usize].key());
                entries
            }
        };
        let (start, access) =
            if index + 1 == keys.len() { (start, access) } else { (0, access - REMOTE) };
        // SAFETY: the caller's promise.
        unsafe { batch.register(&mut keys[index], Klms::new(entries).at(start), access) }?;
    }
    Ok(())
}
