//! Registered memory for tables that go by pointer, and the emergency buffer.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use super::{Error, QueueConfig, Staged};
use crate::device::{self, Device, PinnedMemory};
use crate::wire::{Access, BLOCK_BYTES, Block, DataSegment, MAX_TABLE_BLOCKS, TABLE_ALIGN};

/// Memory is lent in units of a table's alignment.
const UNIT_BLOCKS: usize = TABLE_ALIGN / BLOCK_BYTES;
/// Two units, so that one is filled while the device reads the other.
const EMERGENCY_BYTES: usize = 2 * TABLE_ALIGN;
/// What we settle for when the staging that was asked for cannot be had, as Linux does.
const SPARE_BYTES: usize = 64 << 10;
/// More than this only pins memory: the ring fills first.
const MAX_BYTES: usize = 1 << 30;

/// A chunk's memory, held until the ring's tail reaches `until`.
#[derive(Debug)]
struct Lease {
    units: Range<usize>,
    until: u64,
}

/// A circular buffer. WQEs complete in order, so leases end in the order in which they began.
#[derive(Debug)]
struct Buffer {
    memory: PinnedMemory,
    units: usize,
    leases: VecDeque<Lease>,
    /// Units that are known to be free, right after the newest lease.
    clear: Range<usize>,
}

impl Buffer {
    fn new(device: &Arc<dyn Device>, bytes: usize) -> Result<Self, device::Error> {
        let units = bytes.div_ceil(TABLE_ALIGN);
        let memory = PinnedMemory::new(device, units * TABLE_ALIGN, TABLE_ALIGN, Access::empty())?;
        Ok(Self { memory, units, leases: VecDeque::with_capacity(units), clear: 0..0 })
    }

    /// The first free run of at least `units`.
    fn free_run(&self, units: usize) -> Option<Range<usize>> {
        let runs = match (self.leases.front(), self.leases.back()) {
            (Some(oldest), Some(newest)) if newest.units.end > oldest.units.start => {
                [newest.units.end..self.units, 0..oldest.units.start]
            }
            (Some(oldest), Some(newest)) => [newest.units.end..oldest.units.start, 0..0],
            _ => [0..self.units, 0..0],
        };
        let [first, second] = runs;
        Some(if first.len() >= units { first } else { second }).filter(|run| run.len() >= units)
    }

    /// Finds room for a chunk, which then starts `clear`, and gives its size in blocks.
    fn find(&mut self, want: Want, tail: u64) -> Option<usize> {
        while self.leases.front().is_some_and(|lease| lease.until <= tail) {
            self.leases.pop_front();
        }
        let whole = self.free_run(want.blocks.div_ceil(UNIT_BLOCKS));
        if let Some(run) = whole.filter(|_| want.blocks <= want.max_chunk_blocks) {
            self.clear = run;
            return Some(want.blocks);
        }
        // Quarters keep the device busy while the next chunk is filled.
        let run = self.free_run(1).filter(|_| want.may_split)?;
        let units = run.len().min(self.units.div_ceil(4));
        self.clear = run;
        Some((units * UNIT_BLOCKS).min(want.blocks).min(want.max_chunk_blocks))
    }

    #[inline(always)]
    fn lend(&mut self, blocks: usize, until: u64) -> Staged<'_> {
        let unit = self.clear.start;
        self.clear.start += blocks.div_ceil(UNIT_BLOCKS);
        self.leases.push_back(Lease { units: unit..self.clear.start, until });
        let addr = self.memory.addr() + (unit * TABLE_ALIGN) as u64;
        // SAFETY: no WQE that may still run points to these blocks, and `self` stays borrowed.
        let blocks = unsafe { self.blocks(unit * UNIT_BLOCKS, blocks).as_mut() };
        Staged { blocks, addr, lkey: self.memory.key() }
    }

    #[inline(always)]
    fn blocks(&self, first: usize, count: usize) -> NonNull<[Block]> {
        assert!(first + count <= self.units * UNIT_BLOCKS);
        // SAFETY: within the memory, as just checked.
        let first = unsafe { self.memory.as_ptr().cast::<Block>().add(first) };
        NonNull::slice_from_raw_parts(first, count)
    }
}

#[derive(Clone, Copy)]
struct Want {
    blocks: usize,
    max_chunk_blocks: usize,
    may_split: bool,
}

/// Which buffers one update may use, and has used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Lane {
    /// Staging only, until the queue has looked for completions.
    Patient,
    /// Staging if there is any, else the emergency buffer.
    Urgent,
    /// The update has chunks in staging, which is worth waiting for.
    Staging,
    /// The update has had the emergency buffer.
    Emergency,
}

#[derive(Debug)]
pub(super) struct Staging {
    /// The staging proper, if it could be had, and last the emergency buffer.
    buffers: Vec<Buffer>,
    /// The size of the larger of them.
    capacity_blocks: usize,
    max_chunk_blocks: usize,
    may_split: bool,
    pub emergency_uses: u64,
}

impl Staging {
    /// `may_split` says whether the device takes table offsets.
    pub fn new(
        device: &Arc<dyn Device>,
        config: &QueueConfig,
        may_split: bool,
    ) -> Result<Self, Error> {
        let QueueConfig { staging_bytes, chunk_bytes, .. } = *config;
        super::encoder::within("the staging size in bytes", staging_bytes, MAX_BYTES)?;
        if chunk_bytes == 0 || !chunk_bytes.is_multiple_of(BLOCK_BYTES) {
            let value = chunk_bytes as u64;
            return Err(Error::Unaligned { what: "the chunk size", value, unit: BLOCK_BYTES });
        }
        let emergency = Buffer::new(device, EMERGENCY_BYTES)?;
        let spare = (staging_bytes > SPARE_BYTES).then_some(SPARE_BYTES);
        let mut sizes = (staging_bytes > 0).then_some(staging_bytes).into_iter().chain(spare);
        let staging = sizes.find_map(|bytes| Buffer::new(device, bytes).ok());
        let chunk_blocks = if may_split { chunk_bytes / BLOCK_BYTES } else { usize::MAX };
        Ok(Self {
            capacity_blocks: staging.as_ref().map_or(0, |it| it.units).max(emergency.units)
                * UNIT_BLOCKS,
            buffers: staging.into_iter().chain([emergency]).collect(),
            max_chunk_blocks: chunk_blocks.min(MAX_TABLE_BLOCKS),
            may_split,
            emergency_uses: 0,
        })
    }

    /// The largest table that can be sent, with or without waiting between chunks.
    #[inline]
    pub fn max_table_blocks(&self, may_wait: bool) -> usize {
        match (self.may_split, may_wait) {
            (true, true) => usize::MAX,
            (true, false) => self.capacity_blocks,
            (false, _) => self.capacity_blocks.min(self.max_chunk_blocks),
        }
    }

    /// As `lend`, for a whole table in one chunk of staging, if that takes no search.
    #[inline(always)]
    pub fn lend_at_once(&mut self, blocks: usize, tail: u64, until: u64) -> Option<Staged<'_>> {
        let [staging, _emergency] = &mut self.buffers[..] else { return None };
        // An idle buffer starts again, where the cache is warm.
        if staging.leases.back().is_none_or(|newest| newest.until <= tail) {
            staging.leases.clear();
            staging.clear = 0..staging.units;
        }
        let room = (staging.clear.end - staging.clear.start) * UNIT_BLOCKS;
        if blocks > room.min(self.max_chunk_blocks) {
            return None;
        }
        Some(staging.lend(blocks, until))
    }

    /// Lends memory for up to `blocks` of a table, until the ring's tail reaches `until`.
    pub fn lend(
        &mut self,
        blocks: usize,
        lane: &mut Lane,
        tail: u64,
        until: u64,
    ) -> Option<Staged<'_>> {
        let Self { max_chunk_blocks, may_split, .. } = *self;
        let want = Want { blocks, max_chunk_blocks, may_split };
        let (emergency, staging) = self.buffers.split_last_mut()?;
        if let [staging] = staging {
            if let Some(room) = staging.find(want, tail) {
                *lane = Lane::Staging;
                return Some(staging.lend(room, until));
            }
            if matches!(lane, Lane::Patient | Lane::Staging) {
                return None;
            }
        }
        let room = emergency.find(want, tail)?;
        self.emergency_uses += u64::from(*lane != Lane::Emergency);
        *lane = Lane::Emergency;
        Some(emergency.lend(room, until))
    }

    /// Ends the leases of WQEs that were taken back, now that the ring's head is `head`.
    pub fn rewind(&mut self, head: u64) {
        for buffer in &mut self.buffers {
            while buffer.leases.back().is_some_and(|lease| lease.until > head) {
                buffer.leases.pop_back();
                buffer.clear = 0..0;
            }
        }
    }

    /// The table that one of our WQEs points to.
    pub fn table(&self, pointer: &DataSegment) -> &[Block] {
        let ours = |buffer: &&Buffer| buffer.memory.key().0 == pointer.lkey.get();
        let buffer = self.buffers.iter().find(ours).expect("the WQE is ours");
        let first = (pointer.addr.get() - buffer.memory.addr()) as usize / BLOCK_BYTES;
        // SAFETY: the device only reads staging, and we write it only through `&mut self`.
        unsafe { buffer.blocks(first, pointer.byte_count.get() as usize / BLOCK_BYTES).as_ref() }
    }

    /// Leaks the buffers that WQEs past `tail` point to, since the device may yet read them.
    pub fn quarantine(&mut self, tail: u64) {
        let in_use = |buffer: &mut Buffer| buffer.leases.back().is_some_and(|it| it.until > tail);
        self.buffers.extract_if(.., in_use).for_each(std::mem::forget);
    }
}
