//! Repeat blocks: a pattern of strided pieces, however long, in a few entries.

use zerocopy::transmute;

use super::{Error, Table, entries_of, fragment_end};
use crate::wire::{Block, Key, Mode, RepeatEntry, RepeatHeader};

/// Pieces of `len` bytes with `skip` bytes between them. It has the layout of
/// `mlx5dv_mr_interleaved`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Strand {
    /// The first piece's address within `lkey`.
    pub addr: u64,
    /// Bytes in a piece.
    pub len: u32,
    /// Bytes between two pieces. With `len` it may come to at most 65,535.
    pub skip: u32,
    /// The key that holds the pieces.
    pub lkey: Key,
}

impl Strand {
    #[inline]
    fn stride(&self) -> u64 {
        u64::from(self.len) + u64::from(self.skip)
    }
}

/// A repeat block: one piece of each strand in turn, `count` times over.
#[derive(Clone, Copy, Debug)]
pub struct Repeat<'a> {
    strands: &'a [Strand],
    count: u32,
    start: u64,
    /// The slots written, the header included.
    written: usize,
    cycle_bytes: u64,
}

impl<'a> Repeat<'a> {
    /// The pattern, in a key that starts at address 0.
    #[inline]
    pub fn new(strands: &'a [Strand], count: u32) -> Self {
        Self { strands, count, start: 0, written: 0, cycle_bytes: 0 }
    }

    /// Moves the key's first byte to `start`.
    #[inline]
    #[must_use]
    pub fn at(self, start: u64) -> Self {
        Self { start, ..self }
    }
}

impl Table for Repeat<'_> {
    #[inline]
    fn mode(&self) -> Mode {
        Mode::Klm
    }

    #[inline]
    fn entries(&self) -> usize {
        self.strands.len() + 1
    }

    #[inline]
    fn start(&self) -> u64 {
        self.start
    }

    #[inline]
    fn len_bytes(&self) -> u64 {
        self.cycle_bytes * u64::from(self.count)
    }

    #[inline(always)]
    fn fill(&mut self, out: &mut [Block]) -> Result<(), Error> {
        let Some(last) = out.last_mut() else { return Ok(()) };
        *last = Block::ZERO;
        let slots = entries_of::<RepeatEntry>(out);
        let (header, slots) = slots.split_at_mut(usize::from(self.written == 0));
        let (now, later) = {
            let rest = &self.strands[self.written.saturating_sub(1)..];
            rest.split_at(rest.len().min(slots.len()))
        };

        // Strides have 16 bits and counts 32, so only an address whose top 16 bits are all set
        // can overflow.
        let (mut sum, mut wide, mut addrs) = (0, 0, 0);
        for (strand, slot) in now.iter().zip(slots.iter_mut()) {
            *slot = RepeatEntry {
                stride: (strand.stride() as u16).into(),
                len: (strand.len as u16).into(),
                key: strand.lkey.0.into(),
                addr: strand.addr.into(),
            };
            sum += u64::from(strand.len);
            wide |= strand.stride() | u64::from(strand.len).wrapping_sub(1);
            addrs |= strand.addr;
        }
        let odd_shape = self.strands.len().wrapping_sub(1) >= u16::MAX.into() || self.count == 0;
        if wide > u16::MAX.into() || addrs >> 48 == 0xffff || odd_shape {
            check(self.strands, self.count)?;
        }

        self.written += header.len() + slots.len();
        if let [header] = header {
            self.cycle_bytes = sum + later.iter().map(|strand| u64::from(strand.len)).sum::<u64>();
            *header = transmute!(RepeatHeader {
                cycle_bytes: (self.cycle_bytes as u32).into(),
                marker: RepeatHeader::MARKER.into(),
                repeat_count: self.count.into(),
                reserved: 0.into(),
                entries: (self.strands.len() as u16).into(),
            });
        }
        Ok(())
    }
}

#[cold]
fn check(strands: &[Strand], count: u32) -> Result<(), Error> {
    if strands.is_empty() || count == 0 {
        return Err(Error::Empty);
    }
    if strands.len() > u16::MAX.into() {
        return Err(Error::Strands { strands: strands.len() });
    }
    strands.iter().enumerate().try_for_each(|(index, strand)| {
        if strand.stride() > u16::MAX.into() {
            return Err(Error::Stride { index, stride: strand.stride() });
        }
        fragment_end(index, strand.addr, strand.len.into())?;
        let span = strand.stride() * u64::from(count - 1) + u64::from(strand.len);
        fragment_end(index, strand.addr, span).map(drop)
    })
}
