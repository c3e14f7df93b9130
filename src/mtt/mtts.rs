//! MTT arrays from a list of pages.

use super::{Error, Table, kernel, page_bytes, page_count, share};
use crate::wire::{Block, Mode};

/// The DMA addresses of pages of one size, as MTTs.
#[derive(Clone, Copy, Debug)]
pub struct Mtts<'a> {
    pages: &'a [u64],
    shift: u8,
    start: u64,
    len_bytes: u64,
    written: usize,
}

impl<'a> Mtts<'a> {
    /// A key of `len_bytes` at `start`, which lies as far into the first page as its low bits
    /// say. `pages` are all the pages of `1 << shift` bytes that this range touches.
    #[inline]
    pub fn new(pages: &'a [u64], shift: u8, start: u64, len_bytes: u64) -> Result<Self, Error> {
        let needed = page_count(start, len_bytes, shift)?;
        if needed != pages.len() as u64 {
            return Err(Error::PageCount { needed, given: pages.len() });
        }
        Ok(Self { pages, shift, start, len_bytes, written: 0 })
    }
}

impl Table for Mtts<'_> {
    #[inline]
    fn mode(&self) -> Mode {
        Mode::Mtt
    }

    #[inline]
    fn entries(&self) -> usize {
        self.pages.len()
    }

    #[inline]
    fn start(&self) -> u64 {
        self.start
    }

    #[inline]
    fn len_bytes(&self) -> u64 {
        self.len_bytes
    }

    #[inline]
    fn page_shift(&self) -> Option<u8> {
        Some(self.shift)
    }

    #[inline(always)]
    fn fill(&mut self, out: &mut [Block]) -> Result<(), Error> {
        let rest = &self.pages[self.written..];
        let pages = &rest[..share(rest.len(), Mode::Mtt, out)];
        let page_bytes = page_bytes(self.shift, 63)?;
        if !kernel::mtts(pages, |&page| page, out).is_multiple_of(page_bytes) {
            let at = pages.iter().take_while(|page| page.is_multiple_of(page_bytes)).count();
            let (index, addr) = (self.written + at, pages[at]);
            return Err(Error::UnalignedPage { index, addr, page_bytes });
        }
        self.written += pages.len();
        Ok(())
    }
}
