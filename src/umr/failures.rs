//! The queue's memory of WQEs that did not end well.

use std::collections::BTreeMap;

use super::{Error, Token};
use crate::wire::{Completion, Key};

/// Twice the largest ring, so that no token is forgotten in the recovery that fails it.
const REMEMBERED: usize = 1 << 16;

/// The CQE that doomed a WQE, or `None` if we cannot tell whether it ran.
pub(super) type Verdict = Option<Completion>;

#[derive(Debug, Default)]
pub(super) struct Failures {
    by_position: BTreeMap<u64, (Key, Verdict)>,
    /// Failures before this position are forgotten.
    horizon: u64,
    /// There is no failure from this position on.
    end: u64,
}

impl Failures {
    pub fn note(&mut self, position: u64, key: Key, verdict: Verdict) {
        self.by_position.entry(position).or_insert((key, verdict));
        self.end = self.end.max(position + 1);
        if self.by_position.len() > REMEMBERED {
            self.horizon = self.by_position.pop_first().map_or(0, |(oldest, _)| oldest + 1);
        }
    }

    /// The first failure among a token's requests.
    #[inline]
    pub fn check(&self, token: Token) -> Result<(), Error> {
        if token.from >= self.end { Ok(()) } else { self.search(token) }
    }

    #[cold]
    fn search(&self, token: Token) -> Result<(), Error> {
        let mut failures = self.by_position.range(token.from..token.to).map(|(_, it)| *it);
        match failures.find(|(key, _)| token.key_index.is_none_or(|index| index == key.index())) {
            Some((key, Some(completion))) => Err(Error::Failed { key, completion }),
            None if token.from >= self.horizon => Ok(()),
            _ => Err(Error::Unknown),
        }
    }
}
