//! Partial updates: some entries of a loaded table, widened to whole blocks.

use core::fmt;
use core::ops::Range;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::{Error, MIN_PAGE_SHIFT, Sge, Table, entries_of, klm};
use crate::wire::{Block, Key, Klm, Ksm, Mode, Mtt, RepeatHeader};

/// An entry that a [`Patch`] can write: [`Mtt`], [`Klm`] or [`Ksm`].
pub trait Entry: Copy + Default + FromBytes + IntoBytes + Immutable + KnownLayout {
    /// The mode of the keys that hold such entries.
    const MODE: Mode;

    /// What takes this entry's place in a zap, so that touching it fails.
    fn zapped(self, hole: Key) -> Self;

    /// Applies the format's rules for one entry.
    fn check(&self, index: usize) -> Result<(), Error>;

    /// The entry's length where it, and not the key, says what that is; otherwise 0.
    fn own_len(&self) -> u64 {
        0
    }
}

impl Entry for Mtt {
    const MODE: Mode = Mode::Mtt;

    fn zapped(self, _: Key) -> Self {
        Self::default()
    }

    fn check(&self, index: usize) -> Result<(), Error> {
        let (addr, page_bytes) = (self.addr(), 1 << MIN_PAGE_SHIFT);
        if !addr.is_multiple_of(page_bytes) {
            return Err(Error::UnalignedPage { index, addr, page_bytes });
        }
        Ok(())
    }
}

impl Entry for Klm {
    const MODE: Mode = Mode::Klm;

    fn zapped(self, hole: Key) -> Self {
        Self::new(0, self.len.get(), hole)
    }

    fn check(&self, index: usize) -> Result<(), Error> {
        klm::check(index, &Sge::new(self.addr.get(), self.len.get(), Key(self.key.get())))
    }

    fn own_len(&self) -> u64 {
        self.len.get().into()
    }
}

impl Entry for Ksm {
    const MODE: Mode = Mode::Ksm;

    fn zapped(self, hole: Key) -> Self {
        Self(self.0.zapped(hole))
    }

    fn check(&self, index: usize) -> Result<(), Error> {
        if self.0.len.get() == 0 { Ok(()) } else { self.0.check(index) }
    }
}

#[derive(Clone, Copy, Debug)]
enum Change<'a, E> {
    Write(&'a [E]),
    Zap { hole: Key },
}

/// A change to some entries of a loaded table.
///
/// The device copies whole blocks, so the patch is widened to block boundaries and the neighbours
/// are written again as they are. They come from `current`, the caller's copy of the table, which
/// is asked only for indices below `table_entries`.
#[derive(Clone)]
pub struct Patch<'a, E, F> {
    change: Change<'a, E>,
    changed: Range<u64>,
    /// The entries that are sent: `changed` and its neighbours, without padding.
    sent: Range<u64>,
    current: F,
    next: u64,
    new_len: Option<u64>,
    /// The bytes that the changed entries held, and hold now.
    bytes: (u64, u64),
}

impl<'a, E: Entry, F: Fn(u64) -> E> Patch<'a, E, F> {
    /// Puts `entries` at index `first`. The table has `table_entries` afterwards.
    pub fn write(
        first: u64,
        entries: &'a [E],
        table_entries: u64,
        current: F,
    ) -> Result<Self, Error> {
        let changed = first..first.saturating_add(entries.len() as u64);
        Self::new(Change::Write(entries), changed, table_entries, current)
    }

    /// Makes the entries in `range`, and only those, unusable. MTTs become zero. KLMs and KSMs
    /// keep their lengths and name `hole`, a key that is never enabled or the device's null key.
    pub fn zap(
        range: Range<u64>,
        hole: Key,
        table_entries: u64,
        current: F,
    ) -> Result<Self, Error> {
        Self::new(Change::Zap { hole }, range, table_entries, current)
    }

    fn new(
        change: Change<'a, E>,
        changed: Range<u64>,
        table_entries: u64,
        current: F,
    ) -> Result<Self, Error> {
        if changed.end > table_entries {
            let (first, end) = (changed.start, changed.end);
            return Err(Error::OutsideTable { first, end, table_entries });
        }
        if changed.is_empty() {
            return Err(Error::Empty);
        }
        let block = E::MODE.block_entries() as u64;
        let end = changed.end.checked_next_multiple_of(block).unwrap_or(u64::MAX);
        let sent = changed.start / block * block..end.min(table_entries);
        Ok(Self { change, changed, next: sent.start, sent, current, new_len: None, bytes: (0, 0) })
    }

    /// Also gives the key a new length, as when entries are appended.
    #[must_use]
    pub fn resize(self, len_bytes: u64) -> Self {
        Self { new_len: Some(len_bytes), ..self }
    }

    /// Widens the patch back to the first entry, for a device that takes no offsets.
    #[must_use]
    pub fn widened_to_start(self) -> Self {
        Self { sent: 0..self.sent.end, next: 0, ..self }
    }

    /// The block of the key's table at which the patch starts.
    pub fn first_block(&self) -> u64 {
        self.sent.start / E::MODE.block_entries() as u64
    }

    /// The length given to [`resize`](Self::resize).
    pub fn new_len(&self) -> Option<u64> {
        self.new_len
    }

    fn entry(&mut self, index: u64) -> Result<E, Error> {
        if !self.changed.contains(&index) {
            return Ok(if index < self.sent.end { (self.current)(index) } else { E::default() });
        }
        let entries = match self.change {
            Change::Write(entries) => entries,
            Change::Zap { hole } => return Ok((self.current)(index).zapped(hole)),
        };
        let at = (index - self.changed.start) as usize;
        entries[at].check(at)?;
        if E::MODE == Mode::Klm && self.new_len.is_none() {
            self.bytes.0 += (self.current)(index).own_len();
            self.bytes.1 += entries[at].own_len();
        }
        Ok(entries[at])
    }
}

impl<E: Entry, F: Fn(u64) -> E> Table for Patch<'_, E, F> {
    fn mode(&self) -> Mode {
        E::MODE
    }

    fn entries(&self) -> usize {
        (self.sent.end - self.sent.start) as usize
    }

    fn start(&self) -> u64 {
        0
    }

    fn len_bytes(&self) -> u64 {
        self.new_len.unwrap_or(0)
    }

    fn fill(&mut self, out: &mut [Block]) -> Result<(), Error> {
        for slot in entries_of(out) {
            *slot = self.entry(self.next)?;
            if self.next == 0 && E::MODE == Mode::Klm && looks_like_header(slot) {
                return Err(Error::ReservedKey);
            }
            self.next = self.next.saturating_add(1);
        }
        match self.bytes {
            (old, new) if old != new && self.next >= self.changed.end => {
                Err(Error::LengthChanged { old, new })
            }
            _ => Ok(()),
        }
    }
}

/// A repeat block cannot be patched either, as its header would no longer hold.
fn looks_like_header(entry: &impl Entry) -> bool {
    Klm::ref_from_bytes(entry.as_bytes()).is_ok_and(|klm| klm.key == RepeatHeader::MARKER)
}

impl<E, F> fmt::Debug for Patch<'_, E, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Patch").field("changed", &self.changed).finish_non_exhaustive()
    }
}
