//! Parts of a 512³ grid of `f64`, each as one range, with no packing. A card must be able to pin
//! 1 GiB.
//!
//! The hardware's stride has 16 bits, and libmlx5 cuts a face's 2 MiB to 0. The planner uses a
//! repeat block where the stride fits, and a list where it does not.
//!
//! `cargo run --example strided [DEVICE]`

mod common;

use anyhow::{Context, Result};
use common::{check, deadline, mark};
use mlx5_umr::map::{Buffer, Direction, Mapper, Scatter};
use mlx5_umr::umr::Loopback;

const SIDE: u64 = 512;
const ROW: u64 = SIDE * size_of::<f64>() as u64;
const PLANE: u64 = SIDE * ROW;

fn main() -> Result<()> {
    let nic = common::open()?;
    let mut mapper = Mapper::new(&nic, &Default::default())?;
    let mut peer = Loopback::new(&nic, 8)?;
    let mut grid = Buffer::new(&nic, (SIDE * PLANE) as usize)?;

    for (name, block, stride) in [("a face", ROW, PLANE), ("32 columns of a plane", 256, ROW)] {
        // Both ends of every block: their offsets in the grid, and their positions in the key.
        let ends =
            (0..SIDE).flat_map(|i| [0, block - 8].map(|at| (i * stride + at, i * block + at)));
        ends.clone().for_each(|(offset, position)| mark(&mut grid, offset, position));

        let mut list = Scatter::new();
        list.push_ranges(grid, (0..SIDE).map(|i| i * stride..i * stride + block))?;
        let plan = mapper.prepare(&list, Direction::PeerReads)?;
        let mapping = mapper.map(list, Direction::PeerReads)?;
        let window = mapper.wait(&mapping, deadline())?;
        ends.into_iter().try_for_each(|(_, position)| check(&mut peer, window, position))?;
        println!("{name}, at a stride of {stride} bytes, as {}: {}", plan.format, plan.reason);

        let unmapping = mapper.unmap(mapping);
        grid = mapper.reclaim_wait(unmapping, deadline())?.drain().next().context("no grid")?;
    }
    Ok(())
}
