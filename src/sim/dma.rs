//! Moving bytes between pinned memory and the model.
#![allow(unsafe_code)]

use std::ptr;

use super::Violation;
use super::access::Accessor;
use super::card::Card;
use crate::wire::Key;

impl Card {
    /// Makes every check of an access, and touches nothing.
    pub fn check(&self, who: Accessor, key: Key, addr: u64, len: u64) -> Result<(), Violation> {
        self.keys.walk(who, self.max_depth(), (key, addr, len), &mut |_| {})
    }

    /// Fills `to` from memory. `who` asks for a right to read.
    pub fn read(&self, who: Accessor, key: Key, addr: u64, to: &mut [u8]) -> Result<(), Violation> {
        let mut done = 0;
        self.keys.walk(who, self.max_depth(), (key, addr, to.len() as u64), &mut |piece| {
            let host = piece.range();
            let to = &mut to[done..][..(host.end - host.start) as usize];
            let from = ptr::with_exposed_provenance::<u8>(host.start as usize);
            // SAFETY: a piece lies within a region, whose memory stays mapped while it is pinned.
            unsafe { ptr::copy(from, to.as_mut_ptr(), to.len()) };
            done += to.len();
        })
    }

    /// Copies `from` to memory. `who` asks for a right to write.
    pub fn write(&self, who: Accessor, key: Key, addr: u64, from: &[u8]) -> Result<(), Violation> {
        let mut done = 0;
        self.keys.walk(who, self.max_depth(), (key, addr, from.len() as u64), &mut |piece| {
            let host = piece.range();
            let from = &from[done..][..(host.end - host.start) as usize];
            let to = ptr::with_exposed_provenance_mut::<u8>(host.start as usize);
            // SAFETY: as in `read`, and the walk has found the region pinned for writing.
            unsafe { ptr::copy(from.as_ptr(), to, from.len()) };
            done += from.len();
        })
    }
}
