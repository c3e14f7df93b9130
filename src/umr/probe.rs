//! Trying the features that have no precedent in user space.
//!
//! Each trial loads a table of four quarters, each of which repeats one page of our own memory,
//! and reads both ends of every quarter back. Success is never taken from a CQE alone: a device
//! might accept an offset and ignore it.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Instant;

use super::{Batch, Error, Loopback, Nic, Queue, QueueConfig, Support, Transfer};
use crate::device::{Device, PinnedMemory};
use crate::mkey::Mkey;
use crate::mtt::{Entry, Klms, Ksms, Mtts, Patch, Sge};
use crate::wire::{Access, BLOCK_BYTES, Completion, Key, KeySpec, Klm, Ksm, Mode, Mtt, Syndrome};

/// Too many to go inline, and few enough for the emergency buffer.
const ENTRIES: usize = 128;
/// The page that each quarter starts with.
const PAGES: [usize; 4] = [2, 0, 3, 1];

pub(super) fn run(device: &Arc<dyn Device>) -> Result<Support, Error> {
    let caps = device.capabilities();
    let passes = |mode, feature| match Trial::new(device, mode, feature)?.run() {
        // Nobody has tried these from user space, so a stall is as likely a "no" as an error is.
        // A card that is really dead will not create the next trial, or the caller's queue.
        Err(Error::Failed { .. } | Error::Unsupported(_)) => Ok(false),
        Err(Error::Timeout | Error::Unknown | Error::Dead) => Ok(false),
        outcome => outcome.map(|()| true),
    };
    if caps.indirect {
        Trial::new(device, Mode::Klm, Feature::Load)?.run().map_err(blame_route)?;
    }
    let mut modes = Vec::from_iter(caps.indirect.then_some(Mode::Klm));
    for (mode, exists) in [
        (Mode::Ksm, caps.indirect && caps.ksm),
        (Mode::Mtt, caps.privileged && caps.modify_page_size),
    ] {
        if exists && passes(mode, Feature::Load)? {
            modes.push(mode);
        }
    }
    let in_all = |feature, modes: &[Mode]| {
        let any = !modes.is_empty();
        modes.iter().try_fold(any, |all, &mode| Ok::<_, Error>(all && passes(mode, feature)?))
    };
    let indirect_modes = modes.strip_suffix(&[Mode::Mtt]).unwrap_or(&modes);
    Ok(Support {
        offsets: in_all(Feature::Offsets, &modes)?,
        ksm: modes.contains(&Mode::Ksm),
        mtt: modes.contains(&Mode::Mtt),
        holes: in_all(Feature::Holes, indirect_modes)?,
    })
}

/// A UMR needs no working path, but the read that checks it does.
fn blame_route(error: Error) -> Error {
    match error {
        Error::Failed { completion: Completion { fault: Some(fault), .. }, .. }
            if fault.syndrome == Syndrome::TransportRetries =>
        {
            Error::Unsupported("loopback reads by this port and GID: choose others")
        }
        error => error,
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Feature {
    /// A whole table in one WQE.
    Load,
    /// A table in chunks, and then a patch to the live key.
    Offsets,
    /// A zap that leaves its neighbours working.
    Holes,
}

struct Trial {
    queue: Queue,
    peer: Loopback,
    /// The key under test, and one that is never enabled.
    keys: Option<(Mkey, Mkey)>,
    memory: ManuallyDrop<PinnedMemory>,
    mode: Mode,
    feature: Feature,
    shift: u8,
    /// The entries in a quarter of the table.
    quarter: usize,
    config: QueueConfig,
}

impl Trial {
    fn new(device: &Arc<dyn Device>, mode: Mode, feature: Feature) -> Result<Self, Error> {
        let offsets = feature == Feature::Offsets;
        let nic = Nic::assuming(device, Support { offsets, ksm: true, mtt: true, holes: true });
        let shift = nic.capabilities().min_page_shift;
        let memory = PinnedMemory::new(device, PAGES.len() << shift, 1 << shift, Access::empty())?;
        // SAFETY: the device only reads this memory, and has no WQE to do so yet.
        let bytes = unsafe { memory.as_ptr().as_mut() };
        for (page, bytes) in bytes.chunks_mut(1 << shift).enumerate() {
            bytes[..8].copy_from_slice(&mark(page));
        }
        let chunk_bytes = 8 * BLOCK_BYTES;
        let config =
            QueueConfig { ring_blocks: 32, staging_bytes: 0, chunk_bytes, ..<_>::default() };
        let (queue, peer) = (Queue::new(&nic, &config)?, Loopback::new(&nic, 8)?);
        let limit = if mode == Mode::Mtt { u32::MAX } else { nic.capabilities().max_klm_entries };
        let quarter = (limit as usize).clamp(4, ENTRIES) / 4;
        let page_shift = if mode == Mode::Klm { 0 } else { shift };
        let key = nic.create_key(KeySpec { mode, page_shift, ..KeySpec::klm(4 * quarter as u32) });
        // Firmware that has a kind of key may still refuse it to this process.
        let keys = match key {
            Err(Error::Device(_)) if mode != Mode::Klm && feature == Feature::Load => None,
            key => Some((key?, Mkey::new(device, KeySpec::klm(1))?)),
        };
        let memory = ManuallyDrop::new(memory);
        Ok(Self { queue, peer, keys, memory, mode, feature, shift, quarter, config })
    }

    fn run(mut self) -> Result<(), Error> {
        let (addr, lkey, shift) = (self.memory.addr(), self.memory.key(), self.shift);
        let sge = move |page: usize| Sge::new(addr + (page << shift) as u64, 1 << shift, lkey);
        let klm = move |page| Klm::new(sge(page).addr, sge(page).len, lkey);
        let list: Vec<_> = (0..4 * self.quarter).map(|at| sge(PAGES[at / self.quarter])).collect();
        let access = Access::REMOTE_READ;
        match self.mode {
            Mode::Klm => {
                // SAFETY: see `post`.
                self.post(|b, key, _| unsafe { b.register(key, Klms::new(&list), access) })?;
                self.go_on(klm)
            }
            Mode::Ksm => {
                // SAFETY: see `post`.
                self.post(|b, key, _| unsafe {
                    b.register(key, Ksms::new(&list, shift)?, access)
                })?;
                self.go_on(|page| Ksm(klm(page)))
            }
            Mode::Mtt => {
                let base = self.memory.dma_addr().filter(|base| base.is_multiple_of(1 << shift));
                let base = base.ok_or(Error::Unsupported("DMA addresses"))?;
                let pages = Vec::from_iter(list.iter().map(|sge| base + (sge.addr - addr)));
                let table = Mtts::new(&pages, shift, 0, (pages.len() << shift) as u64)?;
                // SAFETY: see `post`. If the addresses are wrong, the device only reads them.
                self.post(|b, key, _| unsafe { b.register(key, table, access) })?;
                self.go_on(|page| Mtt::new(base + (page << shift) as u64))
            }
        }
    }

    /// Checks the loaded key, and then tries the feature on its third quarter.
    fn go_on<E: Entry>(&mut self, entry: impl Fn(usize) -> E) -> Result<(), Error> {
        let mut pages = PAGES.map(Some);
        self.expect(pages)?;
        let quarter = self.quarter;
        let current = |index: u64| entry(PAGES[index as usize / quarter]);
        let (third, entries) = (2 * quarter as u64, 4 * quarter as u64);
        let new = vec![entry(PAGES[0]); quarter];
        pages[2] = match self.feature {
            Feature::Load => return Ok(()),
            Feature::Offsets => pages[0],
            Feature::Holes => None,
        };
        self.post(|b, key, hole| {
            let patch = match pages[2] {
                Some(_) => Patch::write(third, &new, entries, current),
                None => Patch::zap(third..third + quarter as u64, hole, entries, current),
            };
            // SAFETY: see `post`; `current` is what was registered.
            unsafe { b.update(key, patch?) }
        })?;
        self.expect(pages)
    }

    /// Posts and waits. The keys outlive the QP, and the memory is only ever read.
    fn post<R>(
        &mut self,
        add: impl FnOnce(&mut Batch<'_, Queue>, &mut Mkey, Key) -> Result<R, Error>,
    ) -> Result<(), Error> {
        let (key, hole) = self.keys.as_mut().ok_or(Error::Unsupported("this kind of key"))?;
        let token = self.queue.post(|batch| add(batch, key, hole.key()))?;
        self.queue.wait(token, Instant::now() + self.config.timeout)
    }

    /// Checks that each quarter shows its page, or is a hole.
    fn expect(&mut self, pages: [Option<usize>; 4]) -> Result<(), Error> {
        let key = self.keys.as_ref().map_or(Key(0), |(key, _)| key.key());
        for (quarter, page) in pages.into_iter().enumerate() {
            let ends = [0, self.quarter - 1]
                .map(|end| ((quarter * self.quarter + end) << self.shift) as u64);
            let Some(page) = page else {
                self.expect_hole(key, ends[0])?;
                continue;
            };
            for addr in ends {
                let mut seen = [0; 8];
                self.peer.read(key, addr, &mut seen)?;
                if seen != mark(page) {
                    return Err(Error::Unsupported("UMRs: a key maps other bytes"));
                }
            }
        }
        Ok(())
    }

    /// Touches the hole as the source of a write. As a peer's target it would fail too, but with
    /// a line in the kernel's log and an asynchronous event on what may be the caller's context.
    fn expect_hole(&mut self, key: Key, addr: u64) -> Result<(), Error> {
        let (device, access) =
            (self.queue.sender.nic.device(), Access::LOCAL_WRITE | Access::REMOTE_WRITE);
        let sink = PinnedMemory::new(device, 8, 1, access)?;
        let mut write = |from| {
            self.peer.run(key, Transfer::write(Sge::new(from, 8, key), sink.addr(), sink.key()))
        };
        write(0)?;
        match write(addr) {
            Err(Error::Failed { .. }) => Ok(()),
            outcome => outcome.and(Err(Error::Unsupported("holes"))),
        }
    }
}

impl Drop for Trial {
    fn drop(&mut self) {
        let keys = self.keys.take();
        if keys.is_none_or(|(key, hole)| self.queue.dismantle(key, hole).is_ok()) {
            // SAFETY: no key reaches it, and it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.memory) };
        }
    }
}

fn mark(page: usize) -> [u8; 8] {
    (0x756d_725f_7072_6f00 + page as u64).to_be_bytes()
}
