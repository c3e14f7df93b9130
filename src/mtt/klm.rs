//! KLM lists: one entry a fragment, with any gaps between them.

use super::kernel::{self, Lengths};
use super::{Consumed, Error, Sge, Table, entries_of, fragment_end, share};
use crate::wire::{Block, Klm, Mode, RepeatHeader};

/// A list of fragments as KLMs, as with Linux's `IB_MR_TYPE_SG_GAPS`.
///
/// Each fragment has 1 to 2^31 bytes. Nothing is merged.
#[derive(Clone, Copy, Debug)]
pub struct Klms<'a> {
    list: &'a [Sge],
    start: u64,
    /// Bytes left out of the first fragment.
    skip: u32,
    written: usize,
    len_bytes: u64,
}

impl<'a> Klms<'a> {
    /// The whole list, in a key that starts at address 0.
    #[inline]
    pub fn new(list: &'a [Sge]) -> Self {
        Self { list, start: 0, skip: 0, written: 0, len_bytes: 0 }
    }

    /// As much of the list as fits `max_entries`, from `offset` bytes into its first fragment.
    /// As in Linux, the key starts at the address of that byte.
    pub fn prefix(
        list: &'a [Sge],
        offset: u64,
        max_entries: usize,
    ) -> Result<(Self, Consumed), Error> {
        let list = &list[..list.len().min(max_entries)];
        let first = list.first().ok_or(Error::Empty)?;
        check(0, first)?;
        if offset >= u64::from(first.len) {
            return Err(Error::Offset { offset, len: first.len.into() });
        }
        let table = Self { start: first.addr + offset, skip: offset as u32, ..Self::new(list) };
        Ok((table, Consumed { fragments: list.len(), offset: 0 }))
    }

    /// Moves the key's first byte to `start`.
    #[inline]
    #[must_use]
    pub fn at(self, start: u64) -> Self {
        Self { start, ..self }
    }

    /// Writes the next fragments into the blocks that they need.
    #[inline(always)]
    fn write(&mut self, list: &[Sge], out: &mut [Block]) -> Result<(), Error> {
        if self.written == 0 && list.first().is_some_and(|it| it.lkey.0 == RepeatHeader::MARKER) {
            return Err(Error::ReservedKey);
        }
        match kernel::klms(list, Lengths { min: 1, span: Klm::MAX_LEN - 1 }, out) {
            0 => return Err(first_fault(self.written, list)),
            sum => self.len_bytes += sum,
        }
        if self.written == 0 && self.skip != 0 {
            let Sge { addr, len, lkey } = list[0];
            entries_of(out)[0] = Klm::new(addr + u64::from(self.skip), len - self.skip, lkey);
            self.len_bytes -= u64::from(self.skip);
        }
        self.written += list.len();
        Ok(())
    }
}

impl Table for Klms<'_> {
    #[inline]
    fn mode(&self) -> Mode {
        Mode::Klm
    }

    #[inline]
    fn entries(&self) -> usize {
        self.list.len()
    }

    #[inline]
    fn start(&self) -> u64 {
        self.start
    }

    #[inline]
    fn len_bytes(&self) -> u64 {
        self.len_bytes
    }

    #[inline(always)]
    fn fill(&mut self, out: &mut [Block]) -> Result<(), Error> {
        let rest = &self.list[self.written..];
        match &rest[..share(rest.len(), Mode::Klm, out)] {
            [] => Ok(()),
            some => self.write(some, out),
        }
    }

    #[inline(always)]
    fn fill_whole(mut self, out: &mut [Block]) -> Result<u64, Error> {
        self.write(self.list, out).map(|()| self.len_bytes)
    }
}

/// Applies the rules for one KLM.
pub(super) fn check(index: usize, sge: &Sge) -> Result<(), Error> {
    if sge.len > Klm::MAX_LEN {
        return Err(Error::TooLong { index, len: sge.len.into(), limit: Klm::MAX_LEN.into() });
    }
    fragment_end(index, sge.addr, sge.len.into()).map(drop)
}

#[cold]
fn first_fault(first: usize, list: &[Sge]) -> Error {
    let fault = list.iter().zip(first..).find_map(|(sge, index)| check(index, sge).err());
    fault.unwrap_or(Error::Empty)
}
