//! A paged KV cache: 18,880 blocks of 16 KiB under one rkey, and then 120,000, which is more than
//! one key holds. A card must be able to pin 2 GiB.
//!
//! `cargo run --example kv_cache [DEVICE]`

mod common;

use anyhow::Result;
use common::{check, deadline, mark};
use mlx5_umr::map::{Buffer, Direction, Mapper, Scatter};
use mlx5_umr::umr::Loopback;

const BLOCK: u64 = 16 << 10;
const CACHE_BLOCKS: u64 = 1 << 17;

fn main() -> Result<()> {
    let nic = common::open()?;
    let mut mapper = Mapper::new(&nic, &Default::default())?;
    let mut peer = Loopback::new(&nic, 8)?;

    // The cache is registered once. Its free list is in no order, as after long use.
    let mut cache = Buffer::new(&nic, (CACHE_BLOCKS * BLOCK) as usize)?;
    let mut free: Vec<Buffer> = (0..CACHE_BLOCKS).map(|_| cache.split_to(BLOCK)).collect();
    free.sort_by_key(|block| block.addr().wrapping_mul(0x9e37_79b9_7f4a_7c15));

    for count in [18_880, 120_000] {
        let mut list = Scatter::new();
        for (mut block, index) in free.drain(..count).zip(0..) {
            mark(&mut block, 0, index * BLOCK);
            list.push(block);
        }

        // Creates the keys that the pool lacks. A server does this at start-up.
        mapper.prepare(&list, Direction::PeerReads)?;
        let mapping = mapper.map(list, Direction::PeerReads)?;
        let window = mapper.wait(&mapping, deadline())?;
        (0..count as u64).try_for_each(|index| check(&mut peer, window, index * BLOCK))?;

        let plan = mapper.plan_of(&mapping);
        println!("{count} blocks under rkey {}, as {}: {}", window.key, plan.format, plan.reason);
        let unmapping = mapper.unmap(mapping);
        free.extend(mapper.reclaim_wait(unmapping, deadline())?.drain());
    }
    Ok(())
}
