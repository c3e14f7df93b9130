//! A region that grows to 80 GiB in 4,096 steps, under an rkey that never changes. A card must be
//! able to pin it all.
//!
//! `cargo run --example growing_arena [DEVICE]`

mod common;

use anyhow::{Result, ensure};
use common::{check, deadline, mark};
use mlx5_umr::map::{Arena, Buffer, Direction};
use mlx5_umr::umr::Loopback;

const SLOT: u64 = 4 << 20;
const STEP: u64 = 20 << 20;
const STEPS: u64 = 4096;

fn main() -> Result<()> {
    let nic = common::open()?;
    let mut peer = Loopback::new(&nic, 8)?;
    let mut arena = Arena::new(&nic, (STEPS * STEP / SLOT) as u32, SLOT, Direction::PeerReads)?;
    let rkey = arena.rkey();
    let slots = |bytes| (0..bytes).step_by(SLOT as usize);

    for start in (0..STEPS).map(|step| step * STEP) {
        let mut segment = Buffer::new(&nic, STEP as usize)?;
        slots(STEP).for_each(|offset| mark(&mut segment, offset, start + offset));
        arena.append(segment)?;

        let window = arena.wait(deadline())?;
        ensure!((window.key, window.len) == (rkey, start + STEP));
        check(&mut peer, window, window.len - SLOT)?;
    }

    // No append has disturbed a slot before it.
    let window = arena.wait(deadline())?;
    slots(window.len).try_for_each(|position| check(&mut peer, window, position))?;
    println!("{} GiB in {STEPS} appends, all under rkey {rkey}", window.len >> 30);
    Ok(())
}
