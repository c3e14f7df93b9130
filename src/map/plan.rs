//! Choosing a format. Pure: it touches no device and no memory but the list.

use std::fmt;
use std::ops::Range;

use super::buffer::pieces;
use super::options::REMOTE;
use super::survey::{self, Survey};
use super::{Error, Format, Options};
use crate::mtt::{self, Extent, Ksms, Pages, Sge, Table};
use crate::umr::{self, Support};
use crate::wire::{Capabilities, Key, KeySpec, MAX_TABLE_BLOCKS, Mode};

/// A table of pages or slots may be this many times the size of the KLM list that it replaces:
/// the device finds an entry in it by a shift, but we must write it and the device must cache it.
const MAX_GROWTH: usize = 4;

/// How a list will be mapped, and why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Plan {
    /// The format.
    pub format: Format,
    /// Why that one.
    pub reason: Reason,
    /// The entries that name the list's memory, before padding and without a repeat block's
    /// header. 0 if there is no table.
    pub entries: usize,
    /// Log2 of the page or slot size, with MTT and KSM.
    pub page_shift: Option<u8>,
    /// The list's length in bytes.
    pub len: u64,
    /// The keys that it takes from the pool.
    pub keys: usize,
    /// The fragments, once adjacent ones are merged.
    pub fragments: usize,
}

/// Why the planner chose a format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "`Display` explains each")]
pub enum Reason {
    Forced,
    OneFragment,
    OneFragmentForPeer,
    RegularStride,
    PageShaped,
    Gaps,
    PagesUnsupported,
    PagesTooMany,
    NoPageKey,
    OutgrowsOneKey,
    NoGapSupport,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Forced => "the caller asked for it",
            Self::OneFragment => "one fragment inside a registered region needs no key of its own",
            Self::OneFragmentForPeer => "one fragment, under a key that reaches nothing else",
            Self::RegularStride => "equal fragments lie at a regular stride that fits 16 bits",
            Self::PageShaped => "the fragments fill whole pages",
            Self::Gaps => "the fragments have gaps that pages cannot express",
            Self::PagesUnsupported => "the fragments fill whole pages, but the device takes no KSM",
            Self::PagesTooMany => "a table of pages would be far larger, or would not fit a key",
            Self::NoPageKey => "the pool had no free key for a table of pages",
            Self::OutgrowsOneKey => "the list outgrows one key, so it goes under a key of keys",
            Self::NoGapSupport => "the device cannot map this list, and the caller allows a copy",
        })
    }
}

impl Plan {
    /// A KLM list, until something better is found.
    #[inline(always)]
    pub(super) fn klm(fragments: usize, len: u64) -> Self {
        let (format, reason) = (Format::Klm, Reason::Forced);
        Self { format, reason, entries: fragments, page_shift: None, len, keys: 1, fragments }
    }

    /// The same plan, if it is a KLM list under one key, in a form where the compiler sees that.
    #[inline(always)]
    pub(super) fn as_one_klm_key(self) -> Option<Self> {
        let one = self.format == Format::Klm && self.keys == 1;
        one.then(|| Self { reason: self.reason, ..Self::klm(self.fragments, self.len) })
    }

    #[inline]
    fn with(self, format: Format, reason: Reason, entries: usize) -> Self {
        let keys = usize::from(!matches!(format, Format::Direct | Format::Bounce));
        Self { format, reason, entries, keys, page_shift: None, ..self }
    }

    /// The key that a plan of one key needs.
    #[inline]
    pub(super) fn key_spec(&self) -> KeySpec {
        let entries = self.entries as u32;
        match (self.format, self.page_shift) {
            (Format::Mtt, _) => KeySpec::mtt(entries),
            (Format::Ksm, Some(shift)) => KeySpec::ksm(entries, shift),
            (Format::Repeat, _) => KeySpec::klm(entries + 1),
            _ => KeySpec::klm(entries),
        }
    }
}

/// One key of a key of keys.
#[derive(Clone, Debug)]
pub(super) enum Node {
    /// These fragments of the merged list.
    Leaf(Range<usize>),
    /// These entries of [`Planner::branches`].
    Branch(Range<usize>),
}

impl Node {
    pub fn key_spec(&self) -> KeySpec {
        let (Self::Leaf(range) | Self::Branch(range)) = self;
        KeySpec::klm(range.len() as u32)
    }
}

/// Chooses formats for one device, in time linear in the list.
///
/// It merges adjacent fragments and judges the merged list, taking the first of these that the
/// list and the device allow: no registration, a repeat block, MTT, KSM, KLM, a key of keys, a
/// bounce copy. It keeps its working memory from one plan to the next.
#[derive(Debug)]
pub struct Planner {
    pub(super) caps: Capabilities,
    support: Support,
    /// The most entries in a KLM or KSM key.
    key_entries: usize,
    /// The largest table that the queue in question takes.
    pub(super) max_table_blocks: usize,
    /// The last list, if merging changed it.
    merged: Vec<Sge>,
    /// The last key of keys, children first. An entry of a branch has a node's index as its key.
    pub(super) nodes: Vec<Node>,
    pub(super) branches: Vec<Sge>,
}

impl Planner {
    /// A planner for a device with these capabilities, and a queue with the default staging.
    pub fn new(caps: &Capabilities, support: Support) -> Self {
        let max_table_blocks = if support.offsets { usize::MAX } else { MAX_TABLE_BLOCKS };
        let (merged, nodes, branches) = Default::default();
        // Pools round capacities up to powers of two.
        let max_shift = if caps.extended_offset { 31 } else { 16 };
        let key_entries = 1 << caps.max_klm_entries.max(1).ilog2().min(max_shift);
        Self { caps: *caps, support, key_entries, max_table_blocks, merged, nodes, branches }
    }

    /// Plans `list`. `dma` has the same fragments by their DMA addresses, or is empty.
    #[inline(always)]
    pub fn plan(&mut self, list: &[Sge], dma: &[Extent], options: &Options) -> Result<Plan, Error> {
        self.merged.clear();
        let shape = Survey::of(list)?;
        // Most lists need no merging and no more than one key, and leave the format to us.
        let usual = !shape.touching
            && options.format.is_none()
            && options.base.is_none()
            && self.caps.indirect
            && dma.is_empty()
            && list.len() <= self.max_entries(Mode::Klm);
        if usual {
            return Ok(self.choose(
                Plan::klm(list.len(), shape.len_bytes),
                list,
                &[],
                shape,
                options,
            ));
        }
        self.plan_with_care(list, dma, (shape, *options))
    }

    #[inline(never)]
    fn plan_with_care(
        &mut self,
        list: &[Sge],
        dma: &[Extent],
        (mut shape, options): (Survey, Options),
    ) -> Result<Plan, Error> {
        if shape.touching {
            survey::merge(list, &mut self.merged);
            shape = Survey::of(&self.merged)?;
        }
        let (len, start) = (shape.len_bytes, options.base.unwrap_or(0));
        start.checked_add(len - 1).ok_or(mtt::Error::KeyOverflow { start, len })?;
        let klm = Plan::klm(self.merged(list).len(), len);
        let plan = match options.format {
            Some(format) => Plan {
                reason: Reason::Forced,
                ..self.force(format, klm, list, dma, shape, &options)?
            },
            None if self.caps.indirect => self.choose(klm, self.merged(list), dma, shape, &options),
            None => self.choose_without_klms(klm, dma, &options)?,
        };
        if plan.format == Format::Klm && plan.fragments > self.max_entries(Mode::Klm) {
            return self.nest(plan, list);
        }
        Ok(plan)
    }

    /// The list that the last plan is of.
    #[inline]
    pub(super) fn merged<'a>(&'a self, list: &'a [Sge]) -> &'a [Sge] {
        if self.merged.is_empty() { list } else { &self.merged }
    }

    /// The KLM plan of one key that can stand in for a table of pages.
    #[inline(always)]
    pub(super) fn fallback(&self, plan: Plan) -> Option<Plan> {
        let possible = plan.reason == Reason::PageShaped
            && self.caps.indirect
            && plan.fragments <= self.max_entries(Mode::Klm);
        possible.then(|| plan.with(Format::Klm, Reason::NoPageKey, plan.fragments))
    }

    /// Chooses for a merged list, on a device that has KLMs.
    #[inline(always)]
    fn choose(
        &self,
        klm: Plan,
        list: &[Sge],
        dma: &[Extent],
        shape: Survey,
        options: &Options,
    ) -> Plan {
        if let Ok(direct) = direct(klm, options) {
            return direct;
        }
        if klm.fragments > 1
            && let Ok(repeat) = repeat(klm, list)
            && self.caps.repeat_blocks
        {
            return repeat;
        }
        let modest = |plan: &Plan, mode: Mode| {
            plan.entries.div_ceil(mode.block_entries()) <= MAX_GROWTH * klm.fragments.div_ceil(4)
        };
        if !dma.is_empty()
            && let Ok(mtt) = self.mtt(klm, dma, options)
            && modest(&mtt, Mode::Mtt)
        {
            return mtt;
        }
        let reason = match self.ksm(klm, shape, options) {
            _ if klm.fragments == 1 => Reason::OneFragmentForPeer,
            None => Reason::Gaps,
            Some(_) if !self.support.ksm => Reason::PagesUnsupported,
            Some(ksm) if modest(&ksm, Mode::Ksm) && self.fits(&ksm, Mode::Ksm).is_ok() => {
                return ksm;
            }
            Some(_) => Reason::PagesTooMany,
        };
        Plan { reason, ..klm }
    }

    #[cold]
    fn choose_without_klms(
        &self,
        klm: Plan,
        dma: &[Extent],
        options: &Options,
    ) -> Result<Plan, Error> {
        match direct(klm, options).or_else(|_| self.mtt(klm, dma, options)) {
            Ok(plan) => Ok(plan),
            Err(_) if options.allow_bounce => bounce(klm, options),
            Err(_) => Err(Error::NeedsBounce),
        }
    }

    fn force(
        &mut self,
        format: Format,
        klm: Plan,
        list: &[Sge],
        dma: &[Extent],
        shape: Survey,
        options: &Options,
    ) -> Result<Plan, Error> {
        match format {
            Format::Direct => direct(klm, options),
            Format::Bounce => bounce(klm, options),
            Format::Mtt => self.mtt(klm, dma, options),
            Format::Klm => Ok(self.support.check(Mode::Klm, &self.caps).map(|()| klm)?),
            Format::Repeat if !self.caps.repeat_blocks => {
                Err(umr::Error::Unsupported("repeat blocks").into())
            }
            Format::Repeat => {
                self.support.check(Mode::Klm, &self.caps)?;
                // Merging may have hidden the pattern, and errors count the caller's fragments.
                repeat(klm, self.merged(list)).or_else(|_| {
                    self.merged.clear();
                    repeat(klm, list)
                })
            }
            Format::Ksm => {
                self.support.check(Mode::Ksm, &self.caps)?;
                let ksm = self.ksm(klm, shape, options);
                let ksm =
                    ksm.ok_or_else(|| why_no_slots(list, self.caps.min_page_shift, options))?;
                self.fits(&ksm, Mode::Ksm).map(|()| ksm)
            }
        }
    }

    fn mtt(&self, klm: Plan, dma: &[Extent], options: &Options) -> Result<Plan, Error> {
        self.support.check(Mode::Mtt, &self.caps)?;
        if dma.is_empty() {
            return Err(Error::Unfit(
                "MTTs need DMA addresses, which foreign memory does not have",
            ));
        }
        let pages = Pages::best(dma, options.base, &self.caps)?;
        let plan = klm.with(Format::Mtt, Reason::PageShaped, pages.entries());
        self.fits(&plan, Mode::Mtt)?;
        Ok(Plan { page_shift: pages.page_shift(), ..plan })
    }

    /// The plan with the largest slots that the list's shape allows, if there is one.
    #[inline(always)]
    fn ksm(&self, klm: Plan, shape: Survey, options: &Options) -> Option<Plan> {
        let min_shift = self.caps.min_page_shift;
        let bounds = u64::from(shape.inner_lens) | options.base.unwrap_or(0);
        if bounds.trailing_zeros() < min_shift.into() {
            return None;
        }
        let holding_all = klm.len.next_power_of_two().clamp(1 << min_shift, 1 << Ksms::MAX_SHIFT);
        let shift = (bounds | holding_all).trailing_zeros() as u8;
        let slots = ((klm.len - 1) >> shift) as usize + 1;
        Some(Plan { page_shift: Some(shift), ..klm.with(Format::Ksm, Reason::PageShaped, slots) })
    }

    /// The most entries that one key can be given.
    #[inline]
    fn max_entries(&self, mode: Mode) -> usize {
        let per_key = match (mode, self.caps.extended_offset) {
            (Mode::Mtt, true) => 1 << 31,
            (Mode::Mtt, false) => u16::MAX.into(),
            _ => self.key_entries,
        };
        (self.max_table_blocks.min(per_key) * mode.block_entries()).min(per_key)
    }

    #[inline]
    fn fits(&self, plan: &Plan, mode: Mode) -> Result<(), Error> {
        let (what, limit) = ("the number of entries in one key", self.max_entries(mode));
        Ok(umr::within(what, plan.entries, limit)?)
    }

    /// Lays out a key of keys, level by level.
    #[cold]
    fn nest(&mut self, plan: Plan, list: &[Sge]) -> Result<Plan, Error> {
        let (key_entries, depth) = (self.max_entries(Mode::Klm), self.caps.max_indirection);
        let leaves = if self.merged.is_empty() { list } else { &self.merged };
        self.nodes.clear();
        self.branches.clear();
        let mut level = 0..leaves.len();
        for height in 0..depth {
            let next_level = self.branches.len();
            for first in level.clone().step_by(key_entries) {
                let range = first..level.end.min(first + key_entries);
                let entries = if height == 0 { leaves } else { &self.branches };
                let len = entries[range.clone()].iter().map(|sge| u64::from(sge.len)).sum();
                self.branches.extend(pieces(0, len, Key(self.nodes.len() as u32)));
                self.nodes.push(if height == 0 { Node::Leaf(range) } else { Node::Branch(range) });
            }
            if level.len() <= key_entries {
                return Ok(Plan { reason: Reason::OutgrowsOneKey, keys: self.nodes.len(), ..plan });
            }
            level = next_level..self.branches.len();
        }
        Err(Error::TooMany { fragments: plan.fragments, key_entries, depth })
    }
}

#[inline(always)]
fn direct(klm: Plan, options: &Options) -> Result<Plan, Error> {
    let for_peer = options.direction.access().intersects(REMOTE);
    if klm.fragments > 1 || options.base.is_some() || (for_peer && !options.expose_region) {
        return Err(Error::Unfit(
            "only one fragment at its own address needs no key, and for a peer only with \
             `expose_region` and a region that has the rights",
        ));
    }
    Ok(klm.with(Format::Direct, Reason::OneFragment, 0))
}

fn bounce(klm: Plan, options: &Options) -> Result<Plan, Error> {
    if options.base.is_some() {
        return Err(Error::Unfit("a bounce copy has an address of its own, and takes no base"));
    }
    Ok(klm.with(Format::Bounce, Reason::NoGapSupport, 0))
}

#[inline(always)]
fn repeat(klm: Plan, list: &[Sge]) -> Result<Plan, Error> {
    let stride = survey::stride(list).map_err(|index| Error::Irregular { index })?;
    if stride > u16::MAX.into() {
        return Err(mtt::Error::Stride { index: list.len().min(2) - 1, stride }.into());
    }
    umr::within("a repeat block's count", list.len(), u32::MAX as usize)?;
    Ok(klm.with(Format::Repeat, Reason::RegularStride, 1))
}

/// Names the first of the caller's fragments that ends a run inside a slot.
#[cold]
fn why_no_slots(list: &[Sge], min_shift: u8, options: &Options) -> mtt::Error {
    let (slot_bytes, mut run) = (1 << min_shift, list[0]);
    for (index, next) in list[1..].iter().enumerate() {
        let merged = survey::touch(run, *next);
        if merged.is_none() && !u64::from(run.len).is_multiple_of(slot_bytes) {
            return mtt::Error::Slot { index, len: run.len.into(), slot_bytes };
        }
        run = merged.unwrap_or(*next);
    }
    mtt::Error::UnalignedStart {
        start: options.base.unwrap_or(0),
        offset: 0,
        page_bytes: slot_bytes,
    }
}
