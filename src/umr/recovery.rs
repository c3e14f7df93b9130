//! Bringing the dedicated queue back after an error.
//!
//! The ring and the staging still hold every request that has not completed, so they are all the
//! record that a replay needs, and posting keeps no other. Each WQE goes back to its old position,
//! as itself or as a stand-in of its size, so that tokens and leases stay true.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::time::Instant;

use zerocopy::{FromBytes, IntoBytes};

use super::completions::spin;
use super::failures::Verdict;
use super::ring::WQE_BLOCKS;
use super::staging::Staging;
use super::{Error, Queue, Request};
use crate::wire::{
    Block, Completion, CqeOpcode, DataSegment, Fence, Key, Klm, Mode, Opcode, RepeatHeader,
    Syndrome, UmrFlags, UmrHeader,
};

/// After so many recoveries at one position, an invalidation that fails there is given up.
const MAX_ATTEMPTS: u8 = 3;
/// After so many, with nothing but NOPs left to fail, it is the device that is bad.
const MAX_RECOVERIES_IN_PLACE: u8 = 8;

/// What has happened since the ring's tail last moved.
#[derive(Debug, Default)]
pub(super) struct Stall {
    tail: u64,
    recoveries: u8,
    full_since: Option<Instant>,
}

/// A WQE that had not completed.
struct Outstanding {
    positions: Range<u64>,
    bytes: Vec<u8>,
}

impl Queue {
    /// Recovers from a CQE that is an error or makes no sense, or else shuts the queue down.
    #[cold]
    pub(super) fn recover(&mut self, completion: Completion) {
        let (suspects, verdict) = self.blame(completion);
        self.restart(suspects, verdict);
    }

    /// Called when a CQE is overdue and the ring has no room to ask for another. If the last one
    /// was lost, nothing but a reset can ever end the wait.
    #[cold]
    pub(super) fn watch_full_ring(&mut self) {
        let now = Instant::now();
        if now - *self.stall().full_since.get_or_insert(now) > self.timeout {
            let ring = &self.sender.encoder.ring;
            self.restart(ring.tail()..ring.head(), None);
        }
    }

    fn stall(&mut self) -> &mut Stall {
        let tail = self.sender.encoder.ring.tail();
        if self.stall.tail != tail {
            self.stall = Stall { tail, ..Stall::default() };
        }
        &mut self.stall
    }

    fn restart(&mut self, suspects: Range<u64>, verdict: Verdict) {
        let ring = &self.sender.encoder.ring;
        let mut scratch = [Block::ZERO; WQE_BLOCKS];
        let outstanding: Vec<_> = ring
            .wqes(ring.tail()..ring.head())
            .map(|at| Outstanding {
                positions: at..ring.after(at),
                bytes: ring.wqe(at, &mut scratch).to_vec(),
            })
            .collect();
        let stall = self.stall();
        (stall.recoveries, stall.full_since) = (stall.recoveries + 1, None);
        let replay = self.judge(outstanding, suspects, verdict);

        if self.stall.recoveries <= MAX_RECOVERIES_IN_PLACE && self.reset_and_replay(replay).is_ok()
        {
            self.stats.recoveries += 1;
        } else {
            // Whoever needs to know whether the QP is gone asks again.
            let _ = self.shut_down();
        }
    }

    /// The WQEs that may be at fault, and what to say of them.
    fn blame(&mut self, completion: Completion) -> (Range<u64>, Verdict) {
        let encoder = &mut self.sender.encoder;
        let ours =
            completion.opcode == CqeOpcode::RequesterError && completion.qpn == encoder.ring.qpn();
        let ring = &mut encoder.ring;
        match (ring.find(completion.wqe_counter).filter(|_| ours), completion.fault) {
            (Some(at), Some(fault)) if fault.syndrome != Syndrome::Flushed => {
                ring.release(at);
                (at..ring.after(at), Some(completion))
            }
            // The CQE that says why the QP stopped never came.
            (Some(at), _) => (ring.tail()..ring.after(at), None),
            (None, _) => (ring.tail()..ring.head(), None),
        }
    }

    /// Notes which WQEs fail, and says what takes the place of each.
    fn judge(
        &mut self,
        outstanding: Vec<Outstanding>,
        suspects: Range<u64>,
        verdict: Verdict,
    ) -> Vec<(Replay, u64)> {
        let mut doomed = HashMap::new();
        let mut freed = HashSet::new();
        let giving_up = verdict.is_some() && self.stall.recoveries >= MAX_ATTEMPTS;
        let judge = |Outstanding { positions, bytes }| {
            let is_umr = |(header, _): &(&UmrHeader, _)| header.ctrl.opcode() == Opcode::Umr;
            let Some((header, body)) = UmrHeader::ref_from_prefix(&bytes).ok().filter(is_umr)
            else {
                return (Replay::Nothing, positions.end);
            };
            let (key, suspect) = (header.target(), suspects.contains(&positions.start));
            let doom = |key: Key| doomed.get(&key.index()).copied();
            let mut below = keys_named(header, body, &self.sender.staging);
            let Some(verdict) =
                suspect.then_some(verdict).or_else(|| doom(key)).or_else(|| below.find_map(doom))
            else {
                drop(below);
                return (Replay::Same(bytes), positions.end);
            };
            doomed.insert(key.index(), verdict);
            self.failures.note(positions.start, key, verdict);
            // The key's contents are undefined now, so it must not stay live. But to repeat an
            // invalidation that is the very fault could go on for ever.
            let hopeless = suspect && giving_up && header.mkc.is_free();
            let free_it = !hopeless && freed.insert(key.index());
            (if free_it { Replay::Invalidate(key) } else { Replay::Nothing }, positions.end)
        };
        outstanding.into_iter().map(judge).collect()
    }

    /// Waits for the flush of one more WQE, as Linux does: a reset may drop CQEs that are still
    /// on their way, or let them arrive late among those of the replay.
    fn drain(&mut self) {
        let marker = self.sender.encoder.index();
        self.post_marker(0);
        spin(Instant::now() + self.timeout, || {
            self.qp.poll().filter(|completion| completion.wqe_counter == marker)
        });
    }

    fn reset_and_replay(&mut self, wqes: Vec<(Replay, u64)>) -> Result<(), Error> {
        self.drain();
        self.qp.reset(&mut self.sender.encoder)?;
        let encoder = &mut self.sender.encoder;
        encoder.ring.set_reserve(0);
        for (wqe, end) in wqes {
            match wqe {
                Replay::Same(bytes) => encoder.push_raw(&bytes)?,
                Replay::Invalidate(key) => {
                    encoder.push(Request::invalidate(key).fence(Fence::Small))?
                }
                Replay::Nothing => {}
            }
            while encoder.ring.head() < end {
                encoder.push_nop()?;
            }
        }
        encoder.ring.set_reserve(super::queue::RESERVE);
        self.signalled = 0;
        self.ring(true);
        Ok(())
    }
}

enum Replay {
    Same(Vec<u8>),
    Invalidate(Key),
    Nothing,
}

/// The keys that the entries of a UMR's table name.
fn keys_named<'a>(
    header: &UmrHeader,
    body: &'a [u8],
    staging: &'a Staging,
) -> impl Iterator<Item = Key> + use<'a> {
    let table = match DataSegment::ref_from_bytes(body) {
        _ if header.mkc.mode() == Some(Mode::Mtt) => &[],
        Ok(pointer) if !header.umr.flags().contains(UmrFlags::INLINE) => {
            staging.table(pointer).as_bytes()
        }
        _ => body,
    };
    // KSMs and the entries of a repeat block have their keys where KLMs do.
    let entries = <[Klm]>::ref_from_bytes(table).unwrap_or_default();
    let real = |entry: &&Klm| **entry != Klm::default() && entry.key != RepeatHeader::MARKER;
    entries.iter().filter(real).map(|entry| Key(entry.key.get()))
}
