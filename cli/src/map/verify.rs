//! Checks that a key shows the bytes of its list, touching only the memory that is compared.

use std::ops::Range;

use mlx5_umr::map::Scatter;

/// The most that one RDMA read moves.
pub const READ_BYTES: usize = 256 << 10;
/// A list of up to this length is compared whole.
const WHOLE_BYTES: u64 = 256 << 20;
/// How much is compared at each end of a longer list's fragments.
const END_BYTES: usize = 64;

/// The parts of a list that are compared.
pub struct Samples {
    /// Each fragment's place in the buffer.
    fragments: Vec<Range<usize>>,
    end_bytes: usize,
}

impl Samples {
    /// For a list within one buffer.
    pub fn of(list: &Scatter) -> Self {
        let base = list.buffers().next().map_or(0, |buffer| buffer.addr());
        let starts = list.fragments().iter().map(|sge| ((sge.addr - base) as usize, sge.len));
        Self::new(starts.map(|(start, len)| start..start + len as usize).collect())
    }

    fn new(fragments: Vec<Range<usize>>) -> Self {
        let whole = fragments.iter().map(|range| range.len() as u64).sum::<u64>() <= WHOLE_BYTES;
        Self { fragments, end_bytes: if whole { usize::MAX } else { END_BYTES } }
    }

    /// Each part's offset in the key and its place in the buffer, in the key's order.
    fn parts(&self) -> impl Iterator<Item = (u64, Range<usize>)> {
        let mut key_len = 0;
        self.fragments.iter().flat_map(move |&Range { start, end }| {
            let key_start = key_len;
            key_len += (end - start) as u64;
            let head_end = start.saturating_add(self.end_bytes).min(end);
            let tail_start = end.saturating_sub(self.end_bytes).max(head_end);
            [start..head_end, tail_start..end].into_iter().flat_map(move |part| {
                part.clone().step_by(READ_BYTES).map(move |at| {
                    (key_start + (at - start) as u64, at..part.end.min(at + READ_BYTES))
                })
            })
        })
    }

    /// How many bytes are compared.
    pub fn bytes(&self) -> u64 {
        self.parts().map(|(_, part)| part.len() as u64).sum()
    }

    /// Gives each compared byte a value that depends on its place alone, so that fragments may
    /// overlap or repeat, while one that is misplaced shows other values.
    pub fn fill(&self, buffer: &mut [u8]) {
        for at in self.parts().flat_map(|(_, part)| part) {
            buffer[at] = pattern(at);
        }
    }

    /// The offset in the key of the first byte that differs from `buffer`, if any does. `read`
    /// fetches bytes from an offset in the key.
    pub fn compare<E>(
        &self,
        buffer: &[u8],
        mut read: impl FnMut(u64, &mut [u8]) -> Result<(), E>,
    ) -> Result<Option<u64>, E> {
        let (mut expected, mut seen) = (Vec::new(), vec![0; READ_BYTES]);
        let mut parts = self.parts().peekable();
        while let Some(&(start, _)) = parts.peek() {
            // Parts that touch within the key go in one read, which then crosses entries.
            expected.clear();
            while let Some((_, part)) = parts.next_if(|(offset, part)| {
                *offset == start + expected.len() as u64
                    && expected.len() + part.len() <= READ_BYTES
            }) {
                expected.extend_from_slice(&buffer[part]);
            }
            let seen = &mut seen[..expected.len()];
            read(start, seen)?;
            if *seen != *expected {
                let same = seen.iter().zip(&expected).take_while(|(a, b)| a == b).count();
                return Ok(Some(start + same as u64));
            }
        }
        Ok(None)
    }
}

/// A hash of the place. It is odd, so memory that was never touched never matches.
fn pattern(at: usize) -> u8 {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let mixed = (at as u64).wrapping_mul(ODD);
    ((mixed ^ mixed >> 32).wrapping_mul(ODD) >> 56) as u8 | 1
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Compares `list` with a key that really maps `mapped`.
    fn mismatch(list: &[Range<usize>], mapped: &[Range<usize>], end_bytes: usize) -> Option<u64> {
        let samples = Samples { end_bytes, ..Samples::new(list.to_vec()) };
        let mut buffer = vec![0; 1 << 20];
        samples.fill(&mut buffer);
        let key: Vec<u8> = mapped.iter().flat_map(|range| buffer[range.clone()].to_vec()).collect();
        let read = |offset, out: &mut [u8]| {
            out.copy_from_slice(&key[offset as usize..][..out.len()]);
            Ok::<_, ()>(())
        };
        samples.compare(&buffer, read).unwrap()
    }

    #[test]
    fn a_wrong_key_is_caught_and_a_right_one_passes() {
        let list = [0..600_000, 4096..8192, 8192..12288, 4096..8192, 700_000..700_100];
        for end_bytes in [usize::MAX, END_BYTES] {
            assert_eq!(mismatch(&list, &list, end_bytes), None);
            let mut swapped = list.clone();
            swapped.swap(1, 2);
            assert_eq!(mismatch(&list, &swapped, end_bytes), Some(600_000));
            for (shift, at) in [(1, 4), (4096, 4), (1 << 16, 2)] {
                let mut moved = list.clone();
                moved[at] = moved[at].start + shift..moved[at].end + shift;
                let offset = list[..at].iter().map(|range| range.len() as u64).sum();
                assert_eq!(mismatch(&list, &moved, end_bytes), Some(offset));
            }
        }
    }

    #[test]
    fn only_the_ends_are_compared_above_the_threshold() {
        let whole = WHOLE_BYTES as usize;
        assert_eq!(Samples::new(vec![0..whole - 100, 0..100]).bytes(), WHOLE_BYTES);
        assert_eq!(Samples::new(vec![0..whole, 0..100]).bytes(), 2 * END_BYTES as u64 + 100);
    }
}
