//! Getting a request into the ring whatever stands in its way: a table too large to go inline, a
//! full ring, or no staging.
#![allow(unsafe_code)]

use super::encoder::{HEADER_BLOCKS, within};
use super::sender::{Act, Post, Sender};
use super::staging::Lane;
use super::{Error, Request, Update};
use crate::mkey::{State, StateCell};
use crate::mtt::Table;
use crate::wire::Key;

/// Where a batch began, if it submits and waits when room runs out instead of refusing.
pub(super) type Stream = Option<u64>;

/// Appends a UMR with no table, which may take access away, and gives `key` its `new` state.
///
/// # Safety
///
/// As for the requests of a [`Batch`](super::Batch).
pub(super) unsafe fn change<Q: Post>(
    queue: &mut Q,
    stream: Stream,
    key: &StateCell,
    request: Request,
    new: State,
) -> Result<(), Error> {
    let old = key.get();
    let act = if new.is_live() { Act::Change } else { Act::Invalidate(old.key()) };
    let request = request.fence(queue.fence(act));
    await_ring(queue, stream, old.key(), HEADER_BLOCKS)?;
    queue.sender().encoder.push(request)?;
    // SAFETY: the caller's promise.
    unsafe { queue.sender().record(key, old, new) };
    Ok(())
}

/// Appends the UMRs that carry `update`, the last of which gives `key` its `new` state.
///
/// # Safety
///
/// As for the requests of a [`Batch`](super::Batch).
#[inline(always)]
pub(super) unsafe fn load<Q: Post, T: Table>(
    queue: &mut Q,
    stream: Stream,
    key: &StateCell,
    mut update: Update<T>,
    new: State,
) -> Result<(), Error> {
    let (old, blocks) = (key.get(), update.blocks_left());
    update.request =
        update.request.fence(queue.fence(if old.is_live() { Act::Change } else { Act::Register }));
    if blocks <= queue.sender().encoder.limits.inline_blocks {
        await_ring(queue, stream, old.key(), HEADER_BLOCKS + blocks)?;
        queue.sender().encoder.push_inline(update.request, update.table)?;
    } else if !queue.sender().push_at_once(&mut update)? {
        // SAFETY: the caller's promise.
        return unsafe { load_in_chunks(queue, stream, key, (update, new)) };
    }
    // SAFETY: the caller's promise.
    unsafe { queue.sender().record(key, old, new) };
    Ok(())
}

/// A stream submits each chunk as it is filled, and waits only when it has no room for the next.
#[inline(never)]
unsafe fn load_in_chunks<Q: Post, T: Table>(
    queue: &mut Q,
    stream: Stream,
    key: &StateCell,
    (mut update, new): (Update<T>, State),
) -> Result<(), Error> {
    let old = key.get();
    check_size(queue.sender(), &update.table, stream.is_some())?;
    let checkpoint = queue.sender().checkpoint();
    let mut lane = if stream.is_some() { Lane::Patient } else { Lane::Urgent };
    let error = loop {
        let sender = queue.sender();
        let step = match (sender.push_chunk(&mut update, &mut lane), stream) {
            (Ok(()), _) => {
                let last = update.blocks_left() == 0;
                // SAFETY: the caller's promise.
                unsafe { sender.record(key, old, if last { new } else { old }) };
                if last {
                    return Ok(());
                }
                stream.map_or(Ok(()), |_| queue.submit(true))
            }
            (Err(full @ Error::Full { .. }), Some(from)) => {
                let (own, block) = (sender.token(from).about(old.key()), lane != Lane::Patient);
                lane = if block { lane } else { Lane::Urgent };
                queue
                    .make_room(own, block)
                    .and_then(|may_have_room| may_have_room.then_some(()).ok_or(full))
            }
            (Err(error), _) => Err(error),
        };
        if let Err(error) = step {
            break error;
        }
    };
    Err(queue.sender().refuse(checkpoint, error))
}

/// In a stream, waits until the ring has room, if it ever will.
#[inline]
fn await_ring<Q: Post>(
    queue: &mut Q,
    stream: Stream,
    key: Key,
    blocks: usize,
) -> Result<(), Error> {
    while let Some(from) = stream.filter(|_| queue.sender().encoder.room() < blocks) {
        let own = queue.sender().token(from).about(key);
        if !queue.make_room(own, true)? {
            break;
        }
    }
    Ok(())
}

/// Checks that the staging can take `table`, with or without waiting between chunks.
#[inline]
pub(super) fn check_size(sender: &Sender, table: &impl Table, waits: bool) -> Result<(), Error> {
    let what = match sender.nic.support().offsets {
        true => "the number of entries that one batch must stage",
        false => "without table offsets, the number of entries that one WQE must carry",
    };
    let limit = sender.staging.max_table_blocks(waits).saturating_mul(table.mode().block_entries());
    within(what, table.entries(), limit)
}
