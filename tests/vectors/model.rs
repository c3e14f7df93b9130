//! Puts libmlx5's requests to the software ConnectX.

use std::ops::Range;

use mlx5_umr::device::Device;
use mlx5_umr::mtt::{Klms, Repeat};
use mlx5_umr::sim::{Config, Sim};
use mlx5_umr::umr::{Error, Nic, Queue, QueueConfig};
use mlx5_umr::wire::{Access, Key, KeySpec, Opcode, Wqe};
use zerocopy::IntoBytes;

use crate::libmlx5::{Layout, caps};
use crate::wqes::STALE;

fn card() -> Sim {
    Sim::new(Config { capabilities: caps(), ..Config::default() })
}

/// Runs a recorded WQE, with junk in its unwritten bytes. Only the numbers that the device gives
/// out are changed: those of the QP, the WQE and the target key.
pub fn must_accept(recorded: &[u8], unwritten: impl Iterator<Item = Range<usize>>, entries: u32) {
    let sim = card();
    let key = sim.create_key(&KeySpec::klm(entries.max(1))).unwrap();
    let queue = sim.create_queue(16).unwrap().send;
    let ctrl = Wqe::parse(recorded).unwrap().ctrl;

    let mut wqe = recorded.to_vec();
    wqe[1..3].fill(0);
    wqe[4..7].copy_from_slice(&queue.qpn.to_be_bytes()[1..]);
    wqe[12..15].copy_from_slice(&key.0.to_be_bytes()[..3]);
    unwritten.for_each(|range| wqe[range].fill(STALE.0[0]));
    // SAFETY: the queue is ours, and the model reads it only inside our own calls.
    unsafe {
        (*queue.ring.as_ptr()).as_mut_bytes()[..wqe.len()].copy_from_slice(&wqe);
        queue.record.write_volatile((ctrl.blocks() as u32).to_be());
        queue.register.write_volatile(u64::from_ne_bytes(*wqe.first_chunk().unwrap()));
    }
    assert_eq!((sim.step(u64::MAX), sim.violations()), (1, vec![]), "the model's verdict");

    if ctrl.opcode() == Opcode::Umr {
        let asked = Wqe::parse(recorded).unwrap().umr().unwrap().header.mkc;
        let got = sim.key(key).unwrap();
        assert_eq!((got.free, got.tag, got.len), (asked.is_free(), asked.tag(), asked.len.get()));
        assert_eq!(got.table, recorded[128..]);
    }
}

/// Registers `layout` in a key of this many entries, through a queue.
pub fn register(entries: u32, layout: &Layout) -> Result<Key, Error> {
    let nic = Nic::new(card().device())?;
    let mut key = nic.create_key(KeySpec::klm(entries))?;
    let mut queue = Queue::new(&nic, &QueueConfig::default())?;
    let mut batch = queue.batch();
    // SAFETY: the batch is never rung.
    unsafe {
        match layout {
            Layout::None => batch.register(&mut key, Klms::new(&[]), Access::empty()),
            Layout::List(list) => batch.register(&mut key, Klms::new(list), Access::empty()),
            Layout::Interleaved(strands, count) => {
                batch.register(&mut key, Repeat::new(strands, *count), Access::empty())
            }
        }
    }
}
