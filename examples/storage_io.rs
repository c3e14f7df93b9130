//! NVMe-oF or iSER: a read of 1 MiB into 257 fragments with gaps. The UMR goes on the data QP,
//! unsignalled, ahead of the send that gives the target the rkey. One doorbell covers both.
//!
//! `cargo run --example storage_io [DEVICE]`

mod common;

use anyhow::{Context, Result, ensure};
use common::{bytes, connection::Connection, deadline};
use mlx5_umr::map::{Buffer, Direction, Mapper, Scatter};
use mlx5_umr::mtt::Sge;
use mlx5_umr::umr::{DataQueue, Loopback, Transfer};
use mlx5_umr::wire::Key;

fn main() -> Result<()> {
    let mut connection = Connection::open()?;
    let nic = connection.nic.clone();
    let mut mapper = Mapper::new(&nic, &Default::default())?;
    // SAFETY: the QP is new, outlives the mapper, and is posted to in no other way.
    let queue = unsafe { DataQueue::from_ring(&nic, connection.send, 0, &Default::default()) }?;
    let qp = mapper.attach(queue)?;
    let mut command = Buffer::new(&nic, 12)?;

    // No page list could express these: 256 fragments of uneven length, and the rest.
    let lens = (0..256).map(|i| 4096 - i).chain([32_640]);
    let ranges = lens.zip(0..).map(|(len, i)| i * 8193..i * 8193 + len);
    let mut list = Scatter::new();
    list.push_ranges(Buffer::new(&nic, 261 * 8192)?, ranges.clone())?;

    let mut batch = mapper.batch(qp)?;
    let io = batch.map(list, Direction::PeerWrites)?;
    let window = batch.window(&io).context("the batch knows its own mappings")?;
    bytes(&mut command)[..8].copy_from_slice(&window.addr.to_le_bytes());
    bytes(&mut command)[8..].copy_from_slice(&window.key.0.to_le_bytes());
    // SAFETY: the command stays as it is until the send has completed.
    unsafe { batch.transfer(Transfer::send(Sge::new(command.addr(), 12, command.lkey()))) }?;
    let token = batch.ring()?;

    let cqe = connection.completion()?;
    ensure!(mapper.data_queue(qp)?.token_at(cqe).is_some(), "the CQE is not of this batch");
    // SAFETY: the only signalled WQE, the send, has succeeded.
    unsafe { mapper.completed(qp, token) }?;

    // The target writes to the address and the rkey that it received.
    let message = connection.received()?;
    let addr = u64::from_le_bytes(message[..8].try_into()?);
    let rkey = Key(u32::from_le_bytes(message[8..].try_into()?));
    let data: Vec<u8> = (0..1 << 18).flat_map(u32::to_le_bytes).collect();
    let mut target = Loopback::new(&nic, 64 << 10)?;
    target.write(rkey, addr, &data)?;

    // The I/O ends only when the target can no longer write.
    let (plan, unmapping) = (mapper.plan_of(&io), mapper.unmap(io));
    let mut list = mapper.reclaim_wait(unmapping, deadline())?;
    ensure!(target.write(rkey, addr, b"late").is_err(), "the old rkey still works");
    let memory = list.bytes_mut(0).context("the memory is ours")?;
    let arrived = ranges.flat_map(|range| &memory[range.start as usize..range.end as usize]);
    ensure!(arrived.eq(&data), "the data is not in the fragments");

    println!("{} bytes into {} fragments, as {}", plan.len, plan.fragments, plan.format);
    Ok(())
}
