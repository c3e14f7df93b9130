//! Loading a free key by pointer, from the caller's list to the last doorbell.

use std::hint::black_box;

use mlx5_umr::mtt::{Extent, Klms, Ksms, Mtts, Pages, Sge, Table};
use mlx5_umr::sim::Config;
use mlx5_umr::umr::{Queue, QueueConfig};
use mlx5_umr::wire::{Block, KeySpec};

use crate::floor;
use crate::post::ACCESS;
use crate::report::{Report, Side, timed};
use crate::rig::{Rig, fragments, scatter, soon};

/// Small tables go several to a round, so that reading the clock does not count.
fn tables_per_round(entries: usize) -> usize {
    (4096 / entries).clamp(1, 32)
}

/// `table` makes the table that starts so many entries into the input.
fn case<T: Table>(
    report: &mut Report,
    rig: &Rig,
    name: &str,
    spec: KeySpec,
    table: impl Fn(usize) -> T,
) {
    let (case, count) =
        (format!("{name}_{}", spec.entries), tables_per_round(spec.entries as usize));
    if !report.wants(&case) {
        return;
    }
    let mut keys: Vec<_> = (0..count).map(|_| rig.nic.create_key(spec).unwrap()).collect();
    let mut queue = Queue::new(&rig.nic, &QueueConfig::default()).unwrap();
    let mut shift = 0;
    let ours = Box::new(|| {
        let time = timed(|| {
            for key in &mut keys {
                shift = (shift + 1) % SHIFTS;
                // SAFETY: the keys outlive the queue, and no data moves through them.
                let _ = queue
                    .post(|batch| unsafe { batch.register(key, table(shift), ACCESS) })
                    .unwrap();
            }
        });
        // SAFETY: as above.
        let _ = queue
            .post(|batch| keys.iter_mut().try_for_each(|key| unsafe { batch.invalidate(key) }));
        rig.run();
        queue.wait(queue.everything(), soon()).unwrap();
        time
    });
    report.case(&case, count, ours, None, floor::tables(spec.blocks() as usize, count));
}

/// The input starts at each of so many entries in turn, and so at every alignment.
const SHIFTS: usize = 8;

pub fn run(report: &mut Report) {
    let rig = Rig::in_process(Config::privileged());
    for entries in [257, 1000, 18_880, 65_536, 262_144] {
        let pages: Vec<_> = (0..entries + SHIFTS).map(|page| scatter(page) << 12).collect();
        let table =
            |at| Mtts::new(&pages[at..at + entries], 12, 0, (entries as u64) << 12).unwrap();
        case(report, &rig, "mtt/pages", KeySpec::mtt(entries as u32), table);
    }
    for entries in [53, 257, 1000, 4096, 18_880, 65_532] {
        let list = fragments(entries + SHIFTS);
        case(report, &rig, "table/klm", KeySpec::klm(entries as u32), |at| {
            Klms::new(&list[at..at + entries])
        });
        let list: Vec<_> = list.iter().map(|sge| Sge { len: 1 << 14, ..*sge }).collect();
        let table = |at| Ksms::new(&list[at..at + entries], 14).unwrap();
        case(report, &rig, "table/ksm", KeySpec::ksm(entries as u32, 14), table);
    }
    for (name, pages_each) in [("sg_to_mtt/256x1", 1), ("sg_to_mtt/256x3", 3)] {
        if report.wants(name) {
            let floor = floor::tables(256 * pages_each / 8, 1);
            report.case(name, 256, scatter_list_to_mtts(&rig, pages_each), None, floor);
        }
    }
}

fn scatter_list_to_mtts(rig: &Rig, pages_each: usize) -> Side<'_> {
    let extent = |index| Extent { addr: scatter(index) << 12, len: (pages_each as u64) << 12 };
    let list: Vec<_> = (0..256 + SHIFTS).map(extent).collect();
    let mut out = vec![Block::ZERO; 256 * pages_each / 8];
    Box::new(move || {
        timed(|| (0..SHIFTS).for_each(|at| sg_to_mtt(rig, &list[at..at + 256], &mut out)))
            / SHIFTS as u32
    })
}

/// A function of its own, so that callgrind can count its instructions.
#[inline(never)]
fn sg_to_mtt(rig: &Rig, list: &[Extent], out: &mut [Block]) {
    Pages::best(list, None, rig.nic.capabilities()).unwrap().fill(out).unwrap();
    black_box(out);
}
