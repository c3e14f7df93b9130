//! What a UMR costs beside a registration. Reported, never judged.

use std::ptr::NonNull;
use std::time::{Duration, Instant};

use anyhow::Result;
use mlx5_umr::map::{Direction, Format, Mapper, Options};
use mlx5_umr::umr::Nic;
use mlx5_umr::wire::{Access, Mode};

use crate::data::{self, deadline, small_mapper};
use crate::harness::{KLMS, Suite};

const ROUNDS: usize = 101;

pub fn add(suite: &mut Suite) {
    for pages in [1, 16, 256] {
        suite.observe(format!("latency/pages-{pages}"), &[KLMS], move |it| measure(&it.nic, pages));
    }
}

/// The medians of: scattered pages mapped and unmapped, each until the device has confirmed it;
/// and as many contiguous pages, already in memory, registered and deregistered.
fn measure(nic: &Nic, pages: usize) -> Result<String> {
    let (mut mapper, device) = (Mapper::new(nic, &small_mapper())?, nic.device());
    let pieces = data::pieces(nic, Mode::Ksm, pages, 0);
    let (mut list, len) = (data::list(nic, 0, &pieces)?, data::total(&pieces) as usize);
    let options = Options::new(Direction::PeerReads).format(Format::Klm);
    let mut times: [Vec<Duration>; 4] = Default::default();
    for _ in 0..ROUNDS {
        let (deadline, start) = (deadline(), Instant::now());
        let mapping = mapper.map(list, options)?;
        mapper.wait(&mapping, deadline)?;
        let mapped = Instant::now();
        list = data::unmap(&mut mapper, mapping)?;
        let unmapped = Instant::now();

        let memory = NonNull::from(&data::memory(&mut list)[..len]);
        // SAFETY: the device may only read the memory, and nobody is told the key.
        let key = unsafe { device.pin(memory, Access::REMOTE_READ) }?.key;
        let pinned = Instant::now();
        // SAFETY: the region is ours.
        unsafe { device.unpin(key) }?;
        let laps = [mapped - start, unmapped - mapped, pinned - unmapped, pinned.elapsed()];
        times.iter_mut().zip(laps).for_each(|(times, lap)| times.push(lap));
    }
    let [map, unmap, pin, unpin] = times.map(|mut times| *times.select_nth_unstable(ROUNDS / 2).1);
    Ok(format!("map {map:.1?}, unmap {unmap:.1?}; ibv_reg_mr {pin:.1?}, ibv_dereg_mr {unpin:.1?}"))
}
