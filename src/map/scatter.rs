//! A scatter list that owns its memory.

use std::ops::Range;

use super::buffer::pieces;
use super::survey::touch;
use super::{Buffer, Error, Refused};
use crate::mtt::{Extent, Sge};
use crate::umr;
use crate::wire::Access;

/// A list of fragments, with the [`Buffer`]s that they lie in.
///
/// Draining it keeps its capacity, so a list that is reused allocates nothing.
#[derive(Debug, Default)]
pub struct Scatter(Option<Box<List>>);

/// Boxed, since a list is moved several times for each mapping.
#[derive(Debug, Default)]
struct List {
    fragments: Vec<Sge>,
    parts: Vec<Part>,
    /// The one device of all the buffers, and the rights that some region lacks.
    device: Option<usize>,
    lacking: Access,
}

/// A buffer, and how many fragments lie in it.
#[derive(Debug)]
struct Part {
    buffer: Buffer,
    fragments: usize,
}

impl Scatter {
    /// An empty list.
    pub fn new() -> Self {
        Self::default()
    }

    #[inline]
    fn list(&self) -> &List {
        static EMPTY: List = List {
            fragments: Vec::new(),
            parts: Vec::new(),
            device: None,
            lacking: Access::empty(),
        };
        self.0.as_deref().unwrap_or(&EMPTY)
    }

    #[inline]
    fn list_mut(&mut self) -> &mut List {
        self.0.get_or_insert_default()
    }

    /// Appends a whole buffer.
    #[inline]
    pub fn push(&mut self, buffer: Buffer) {
        let list = self.list_mut();
        let before = list.fragments.len();
        list.fragments.extend(pieces(buffer.addr(), buffer.len(), buffer.lkey()));
        list.adopt(Part { buffer, fragments: list.fragments.len() - before });
    }

    /// Appends some byte ranges of a buffer, in any order. The list owns the rest of it too, but
    /// a peer gets at these ranges only.
    pub fn push_ranges(
        &mut self,
        buffer: Buffer,
        ranges: impl IntoIterator<Item = Range<u64>>,
    ) -> Result<(), Refused<Buffer>> {
        // The fragments must not outlast the buffer, even if the iterator panics.
        let mut list = self.0.take().unwrap_or_default();
        let (before, limit) = (list.fragments.len(), buffer.len());
        let outside = ranges.into_iter().find_map(|Range { start, end }| {
            if start > end || end > limit {
                return Some(Error::OutOfRange { start, end, limit });
            }
            list.fragments.extend(pieces(buffer.addr() + start, end - start, buffer.lkey()));
            None
        });
        let list = self.0.insert(list);
        if let Some(error) = outside {
            list.fragments.truncate(before);
            return Err(Refused::new(error, buffer));
        }
        list.adopt(Part { buffer, fragments: list.fragments.len() - before });
        Ok(())
    }

    /// The fragments, in order. A range longer than 2 GiB counts as several.
    #[inline]
    pub fn fragments(&self) -> &[Sge] {
        &self.list().fragments
    }

    /// The buffers, in order.
    pub fn buffers(&self) -> impl ExactSizeIterator<Item = &Buffer> {
        self.list().parts.iter().map(|part| &part.buffer)
    }

    /// The contents of the buffer with this index, unless there is none or it is foreign.
    pub fn bytes_mut(&mut self, index: usize) -> Option<&mut [u8]> {
        self.0.as_mut()?.parts.get_mut(index)?.buffer.bytes_mut()
    }

    /// Empties the list, and gives its buffers back in order.
    #[inline]
    pub fn drain(&mut self) -> impl ExactSizeIterator<Item = Buffer> {
        let list = self.list_mut();
        list.fragments.clear();
        list.parts.drain(..).map(|part| part.buffer)
    }

    /// Keeps the leading buffers that come to at most `max_entries` once adjacent fragments are
    /// merged, and appends the others to `remainder`.
    ///
    /// If the first buffer alone has more, nothing moves and the error says so.
    pub fn keep_prefix(&mut self, max_entries: usize, remainder: &mut Self) -> Result<(), Error> {
        let (mut entries, mut run) = (0, None);
        let (mut kept_parts, mut kept_fragments) = (0, 0);
        for (_, fragments) in self.by_buffer() {
            for fragment in fragments {
                let merged = run.and_then(|run| touch(run, *fragment));
                entries += usize::from(merged.is_none());
                run = merged.or(Some(*fragment));
            }
            if entries > max_entries {
                break;
            }
            (kept_parts, kept_fragments) = (kept_parts + 1, kept_fragments + fragments.len());
        }
        if kept_parts == 0 && entries > max_entries {
            let (what, limit) = ("the number of entries in the first buffer", max_entries as u64);
            return Err(umr::Error::Limit { what, value: entries as u64, limit }.into());
        }
        self.list_mut().move_tail(kept_parts, kept_fragments, remainder.list_mut());
        Ok(())
    }

    pub(super) fn append(&mut self, other: &mut Self) {
        other.list_mut().move_tail(0, 0, self.list_mut());
    }

    /// Each buffer with its fragments.
    pub(super) fn by_buffer(&self) -> impl Iterator<Item = (&Buffer, &[Sge])> {
        let mut rest = self.list().fragments.as_slice();
        self.list().parts.iter().map(move |part| {
            let fragments;
            (fragments, rest) = rest.split_at(part.fragments);
            (&part.buffer, fragments)
        })
    }

    /// Calls `visit` with the contents of each fragment. False if one is foreign.
    pub(super) fn visit_mut(&mut self, mut visit: impl FnMut(&mut [u8])) -> bool {
        let list = self.list_mut();
        let mut fragments = list.fragments.iter();
        list.parts.iter_mut().all(|part| {
            let base = part.buffer.addr();
            part.buffer.bytes_mut().is_some_and(|bytes| {
                for sge in fragments.by_ref().take(part.fragments) {
                    visit(&mut bytes[(sge.addr - base) as usize..][..sge.len as usize]);
                }
                true
            })
        })
    }

    /// Lists the fragments' DMA addresses, or none if any is unknown.
    pub(super) fn dma_extents(&self, out: &mut Vec<Extent>) {
        for (buffer, fragments) in self.by_buffer() {
            let Some(base) = buffer.dma_addr() else { return out.clear() };
            let extent =
                |sge: &Sge| Extent { addr: base + (sge.addr - buffer.addr()), len: sge.len.into() };
            out.extend(fragments.iter().map(extent));
        }
    }

    /// Whether every region has these rights.
    #[inline]
    pub(super) fn allows(&self, access: Access) -> bool {
        !self.list().lacking.intersects(access)
    }

    /// Checks that a key of this device with `access` can work over these buffers.
    #[inline]
    pub(super) fn check(&self, device: usize, access: Access) -> Result<(), Error> {
        if self.list().parts.is_empty() {
            return Ok(());
        }
        if self.list().device != Some(device) {
            return Err(umr::Error::Foreign("buffer").into());
        }
        if !self.allows(access & Access::LOCAL_WRITE) {
            return Err(READ_ONLY);
        }
        Ok(())
    }
}

impl List {
    #[inline]
    fn adopt(&mut self, part: Part) {
        self.parts.push(part);
        self.account_for(self.parts.len() - 1);
    }

    /// Adds a buffer to what is known of those before it.
    #[inline]
    fn account_for(&mut self, index: usize) {
        let buffer = &self.parts[index].buffer;
        let device = Some(buffer.device_id());
        if index == 0 {
            (self.device, self.lacking) = (device, Access::empty());
        }
        self.device = self.device.filter(|_| self.device == device);
        self.lacking |= !buffer.access();
    }

    fn move_tail(&mut self, first_part: usize, first_fragment: usize, to: &mut Self) {
        to.fragments.extend(self.fragments.drain(first_fragment..));
        self.parts.drain(first_part..).for_each(|part| to.adopt(part));
        (0..self.parts.len()).for_each(|index| self.account_for(index));
    }
}

pub(super) const READ_ONLY: Error =
    Error::Unfit("a buffer's region lacks the right to write locally, which this direction needs");

impl From<Buffer> for Scatter {
    fn from(buffer: Buffer) -> Self {
        Self::from_iter([buffer])
    }
}

impl FromIterator<Buffer> for Scatter {
    fn from_iter<I: IntoIterator<Item = Buffer>>(buffers: I) -> Self {
        let mut list = Self::new();
        list.extend(buffers);
        list
    }
}

impl Extend<Buffer> for Scatter {
    fn extend<I: IntoIterator<Item = Buffer>>(&mut self, buffers: I) {
        buffers.into_iter().for_each(|buffer| self.push(buffer));
    }
}
