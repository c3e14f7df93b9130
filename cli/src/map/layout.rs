//! Puts a list's fragments into one sparse buffer, and finds the way back to their lines.

use anyhow::{Context, Result};
use mlx5_umr::map::{Buffer, Error, Scatter};
use mlx5_umr::mtt;
use mlx5_umr::umr::{self, Nic};
use mlx5_umr::wire::Klm;
use mlx5_umr_cli::list::Fragment;

use crate::BadInput;

/// The most that the lengths may add up to, and that the addresses may span.
const MAX_BYTES: u64 = 64 << 40;
/// The buffer keeps page sizes up to this.
const MAX_ALIGN_SHIFT: u32 = 32;

/// A list that is within the limits, and the buffer that it needs.
pub struct Layout {
    fragments: Vec<Fragment>,
    /// The list's address for the buffer's first byte. Nothing below it is allocated, so real
    /// virtual and physical addresses need no editing.
    base: u64,
    align: u64,
    span: u64,
}

impl Layout {
    /// `fragments` is not empty.
    pub fn new(fragments: Vec<Fragment>) -> Result<Self, BadInput> {
        let (mut first, mut last, mut total) = (u64::MAX, 0, 0_u64);
        for &Fragment { addr, len, line } in &fragments {
            (first, last) = (first.min(addr), last.max(addr + (len - 1)));
            total = total.saturating_add(len);
            let sizes =
                [("the lengths add up to", total), ("the addresses span", last - first + 1)];
            if let Some((what, bytes)) = sizes.into_iter().find(|&(_, bytes)| bytes > MAX_BYTES) {
                let limit = format!("the limit is {} TiB", MAX_BYTES >> 40);
                return Err(BadInput(format!("line {line}: {what} {bytes} bytes, but {limit}")));
            }
        }
        // No page is of use that is larger than the first to hold the whole list.
        let align = 1 << (u64::BITS - (first ^ last).leading_zeros()).clamp(12, MAX_ALIGN_SHIFT);
        let base = first - first % align;
        Ok(Self { fragments, base, align, span: last - base + 1 })
    }

    pub fn fragments(&self) -> usize {
        self.fragments.len()
    }

    /// Allocates the buffer, without touching it.
    pub fn scatter(&self, nic: &Nic) -> Result<Scatter> {
        let buffer = Buffer::aligned(nic, self.span as usize, self.align as usize)
            .with_context(|| format!("the list needs a buffer of {} bytes", self.span))?;
        let ranges =
            self.fragments.iter().map(|it| it.addr - self.base..it.addr - self.base + it.len);
        let mut scatter = Scatter::new();
        scatter.push_ranges(buffer, ranges).map_err(Error::from)?;
        Ok(scatter)
    }

    /// The line that gives this byte of the key.
    pub fn line_at(&self, offset: u64) -> usize {
        self.fragments[self.position(offset, |len| len)].line
    }

    /// The error, with the line that it speaks of and in the list's own addresses.
    pub fn explain(&self, error: Error) -> String {
        let Some(piece) = error.fragment() else { return error.to_string() };
        // The scatter list has split each fragment that is longer than a KLM.
        let index = self.position(piece as u64, |len| len.div_ceil(Klm::MAX_LEN.into()));
        let Fragment { addr, line, .. } = self.fragments[index];
        match (error, self.fragments[..index].last()) {
            (Error::Umr(umr::Error::Table(mtt::Error::Gap { page_bytes, .. })), Some(before)) => {
                let previous_end = before.addr + before.len;
                let gap = mtt::Error::Gap { index, addr, previous_end, page_bytes };
                format!("line {line}: {gap}")
            }
            _ => format!("line {line}: {error}"),
        }
    }

    /// The fragment that holds unit number `unit`, if `units` counts those in a length.
    fn position(&self, unit: u64, units: impl Fn(u64) -> u64) -> usize {
        let mut passed = 0;
        let holder = self.fragments.iter().position(|fragment| {
            passed += units(fragment.len);
            passed > unit
        });
        holder.unwrap_or(self.fragments.len() - 1)
    }
}
