//! What one pass over a list tells the planner, and merging.

use crate::mtt::{self, Folded, Klms, Sge, Table};
use crate::wire::Klm;

/// The shape of a list that is not empty.
#[derive(Clone, Copy, Debug)]
pub(super) struct Survey {
    pub len_bytes: u64,
    /// The OR of all lengths but the last: a slot size must divide it.
    pub inner_lens: u32,
    /// Some fragment starts where the one before it ends.
    pub touching: bool,
}

impl Survey {
    /// Also checks each fragment.
    #[inline(always)]
    pub fn of(list: &[Sge]) -> Result<Self, mtt::Error> {
        let last = list.last().ok_or(mtt::Error::Empty)?;
        let Folded { sum, lens, marks, touching } = mtt::fold(list);
        let last_len = u64::from(last.len);
        if (marks | last_len.wrapping_sub(1) | last.addr | (lens | last_len) << 32) >> 63 != 0 {
            check(list)?;
        }
        let len_bytes = sum + u64::from(last.len);
        Ok(Self { len_bytes, inner_lens: lens as u32, touching })
    }
}

#[cold]
fn check(list: &[Sge]) -> Result<u64, mtt::Error> {
    Klms::new(list).check()
}

/// Two fragments as one, if they touch within one key and fit an entry.
#[inline]
pub(super) fn touch(first: Sge, second: Sge) -> Option<Sge> {
    let len = first.len.checked_add(second.len).filter(|len| *len <= Klm::MAX_LEN)?;
    let touches = first.addr.wrapping_add(first.len.into()) == second.addr;
    (touches && first.lkey == second.lkey).then_some(Sge { len, ..first })
}

pub(super) fn merge(list: &[Sge], out: &mut Vec<Sge>) {
    out.reserve(list.len());
    let Some((&(mut run), rest)) = list.split_first() else { return };
    for &fragment in rest {
        run = touch(run, fragment).unwrap_or_else(|| {
            out.push(run);
            fragment
        });
    }
    out.push(run);
}

/// The list's stride, or the index of the first fragment that breaks the pattern.
#[inline(always)]
pub(super) fn stride(list: &[Sge]) -> Result<u64, usize> {
    let first = list[0];
    let Some(second) = list.get(1) else { return Ok(first.len.into()) };
    if second.len != first.len {
        return Err(1);
    }
    let stride =
        second.addr.checked_sub(first.addr).filter(|it| *it >= first.len.into()).ok_or(1_usize)?;
    let regular = |pair: &[Sge]| {
        pair[0].addr.checked_add(stride).is_some_and(|addr| pair[1] == Sge { addr, ..first })
    };
    list.windows(2).position(|pair| !regular(pair)).map_or(Ok(stride), |at| Err(at + 1))
}
