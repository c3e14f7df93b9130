//! The queue's memory of WQEs that did not end well.

use std::collections::VecDeque;
use std::ops::Range;

use super::{Error, Token};
use crate::wire::{Completion, Key};

/// Twice the largest ring, so that no token is forgotten in the recovery that fails it.
const REMEMBERED: usize = 1 << 16;

/// The CQE that doomed a WQE, or `None` if we cannot tell whether it ran.
pub(super) type Verdict = Option<Completion>;

#[derive(Debug, Default)]
pub(super) struct Failures {
    /// By position. All its memory is taken at the first failure, so that it never grows.
    noted: VecDeque<(u64, Key, Verdict)>,
    /// Failures before this position are forgotten.
    horizon: u64,
    /// There is no failure from this position on.
    end: u64,
}

impl Failures {
    /// Notes a failure. A stand-in that fails in its turn leaves the first verdict as it is.
    pub fn note(&mut self, position: u64, key: Key, verdict: Verdict) {
        let Err(index) = self.noted.binary_search_by_key(&position, |noted| noted.0) else {
            return;
        };
        self.noted.reserve_exact(REMEMBERED + 1 - self.noted.len());
        self.noted.insert(index, (position, key, verdict));
        self.end = self.end.max(position + 1);
        if self.noted.len() > REMEMBERED {
            self.horizon = self.noted.pop_front().map_or(0, |(oldest, ..)| oldest + 1);
        }
    }

    /// The first failure among a token's requests.
    #[inline]
    pub fn check(&self, token: Token) -> Result<(), Error> {
        if token.from >= self.end {
            Ok(())
        } else {
            self.search(token.from..token.to, token.key_index)
        }
    }

    #[cold]
    fn search(&self, positions: Range<u64>, key_index: Option<u32>) -> Result<(), Error> {
        let [first, end] = [positions.start, positions.end]
            .map(|at| self.noted.partition_point(|noted| noted.0 < at));
        let mut failures = self.noted.range(first..end).map(|&(_, key, verdict)| (key, verdict));
        match failures.find(|(key, _)| key_index.is_none_or(|index| index == key.index())) {
            Some((key, Some(completion))) => Err(Error::Failed { key, completion }),
            None if positions.start >= self.horizon => Ok(()),
            _ => Err(Error::Unknown),
        }
    }
}
