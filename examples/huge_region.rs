//! 1 TiB under one rkey, from 512 regions of 2 GiB that 16 threads register. A card must be able
//! to pin it all, and UMR makes that no faster.
//!
//! `cargo run --example huge_region [DEVICE]`

mod common;

use std::thread;

use anyhow::{Result, ensure};
use common::{check, deadline, mark};
use mlx5_umr::map::{Buffer, Direction, Mapper, Options, Scatter};
use mlx5_umr::umr::Loopback;

const PART: u64 = 2 << 30;
const THREADS: usize = 16;
const PARTS_A_THREAD: usize = 32;
/// The address at which the peer sees the first byte.
const BASE: u64 = 0x7000_0000_0000;

fn main() -> Result<()> {
    let nic = common::open()?;
    let mut mapper = Mapper::new(&nic, &Default::default())?;
    let mut peer = Loopback::new(&nic, 8)?;

    let register = || [(); PARTS_A_THREAD].map(|()| Buffer::new(&nic, PART as usize));
    let parts = thread::scope(|scope| {
        [(); THREADS].map(|()| scope.spawn(register)).map(|it| it.join().expect("no panic"))
    });
    let mut list = Scatter::new();
    for (part, index) in parts.into_iter().flatten().zip(0..) {
        let mut part = part?;
        [0, PART - 8].into_iter().for_each(|at| mark(&mut part, at, index * PART + at));
        list.push(part);
    }

    let options = Options::new(Direction::PeerReads).base(BASE);
    let plan = mapper.prepare(&list, options)?;
    let mapping = mapper.map(list, options)?;
    let window = mapper.wait(&mapping, deadline())?;
    ensure!((window.addr, window.len) == (BASE, 1 << 40));
    for start in (0..window.len).step_by(PART as usize) {
        check(&mut peer, window, start)?;
        check(&mut peer, window, start + PART - 8)?;
    }
    println!("1 TiB under rkey {}, as {} entries of {}", window.key, plan.entries, plan.format);

    let unmapping = mapper.unmap(mapping);
    mapper.reclaim_wait(unmapping, deadline())?;
    Ok(())
}
