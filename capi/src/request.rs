//! The requests that change keys.

use std::ffi::c_uint;
use std::ptr;

use mlx5_umr::device::sys::{ibv_sge, mlx5dv_mr_interleaved};
use mlx5_umr::mtt::{Klms, Ksms, Repeat};
use mlx5_umr::umr::{Batch, Sends};
use mlx5_umr::wire::Mode;

use crate::argument::{MAX_ITEMS, Rights, array, sges};
use crate::error::{Errno, Result};
use crate::{Key, handle};

/// Makes a free key live over `list`, as `mlx5dv_wr_mr_list` does.
pub const MLX5_UMR_OP_LIST: u32 = 1;
/// Makes a free key live over `strands`, `repeat` times over, as `mlx5dv_wr_mr_interleaved` does.
/// The key needs one entry more than there are strands.
pub const MLX5_UMR_OP_INTERLEAVED: u32 = 2;
/// Makes a key free, whatever its state.
pub const MLX5_UMR_OP_INVALIDATE: u32 = 3;

/// One change to a key. Fields that its `op` does not use are not read.
///
/// A key stays on one queue until its request has ended. A request that failed on a dead queue has
/// ended only once `mlx5_umr_queue_destroy` has returned 0. The device and the key's holders may
/// access the memory that it names until an invalidation has ended or the key is destroyed.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Request {
    /// One of `MLX5_UMR_OP_*`.
    pub op: u32,
    /// The key's rights, as `ibv_access_flags`.
    pub access: c_uint,
    /// The key.
    pub key: *mut Key,
    /// The fragments. They are read during the post only.
    pub list: *const ibv_sge,
    /// The pattern. It is read during the post only.
    pub strands: *const mlx5dv_mr_interleaved,
    /// The number of fragments or strands.
    pub count: usize,
    /// The address that the key gives to its first byte.
    pub start: u64,
    /// How often the pattern repeats.
    pub repeat: u32,
    /// Set by the post: the key's new lkey and rkey. Each registration has a new tag.
    pub rkey: u32,
}

impl Default for Request {
    /// All zeros, as `{0}` is in C.
    fn default() -> Self {
        let (key, list, strands) = (ptr::null_mut(), ptr::null(), ptr::null());
        Self { op: 0, access: 0, key, list, strands, count: 0, start: 0, repeat: 0, rkey: 0 }
    }
}

/// Stands for the op of a batch that has more than one, or none.
pub(crate) const MIXED: u32 = 0;

/// Calls the copy of `$post` that is compiled for the batch's op, and for a request on its own.
///
/// One loop with the code of every op runs out of registers, and a call for each request would
/// cost a third as much as an invalidation.
macro_rules! specialised {
    ($post:ident($queue:ident, $requests:ident, $count:ident $(, $rest:ident)*)) => {{
        use $crate::request::*;
        let post = match (common_op($requests, $count), $count == 1) {
            (MLX5_UMR_OP_LIST, true) => $post::<MLX5_UMR_OP_LIST, true>,
            (MLX5_UMR_OP_LIST, false) => $post::<MLX5_UMR_OP_LIST, false>,
            (MLX5_UMR_OP_INVALIDATE, true) => $post::<MLX5_UMR_OP_INVALIDATE, true>,
            (MLX5_UMR_OP_INVALIDATE, false) => $post::<MLX5_UMR_OP_INVALIDATE, false>,
            _ => $post::<MIXED, false>,
        };
        post($queue, $requests, $count $(, $rest)*)
    }};
}
pub(crate) use specialised;

/// # Safety
///
/// As for [`add_requests`].
#[inline(always)]
pub(crate) unsafe fn common_op(requests: *const Request, count: usize) -> u32 {
    if count.wrapping_sub(1) >= MAX_ITEMS || requests.is_null() || !requests.is_aligned() {
        return MIXED;
    }
    // SAFETY: the caller's promise.
    let op = |index| unsafe { (*requests.add(index)).op };
    if (1..count).all(|index| op(index) == op(0)) { op(0) } else { MIXED }
}

/// Adds an array of requests to a batch.
///
/// # Safety
///
/// `requests` is null, or has `count` items that are as their description says. `OP` is
/// [`MIXED`] or what [`common_op`] said, and `ONE` is set only if `count` is 1.
#[inline(always)]
pub(crate) unsafe fn add_requests<const OP: u32, const ONE: bool>(
    batch: &mut Batch<'_, impl Sends>,
    requests: *mut Request,
    count: usize,
) -> Result {
    if OP == MIXED {
        array("requests", requests, count)?;
    }
    for index in 0..if ONE { 1 } else { count } {
        // SAFETY: the caller's promise. C need not initialise the fields that a request does not
        // use, so no reference to it is made.
        unsafe {
            let it = requests.add(index);
            let key = &mut handle::peek((*it).key)?.as_mut().0;
            let rkey = match if OP == MIXED { (*it).op } else { OP } {
                MLX5_UMR_OP_LIST => {
                    let list = sges((*it).list, (*it).count)?;
                    let access = Rights::of_key((*it).access)?.access();
                    if key.spec().mode == Mode::Klm {
                        batch.register(key, Klms::new(list).at((*it).start), access)?
                    } else {
                        let slots = Ksms::new(list, key.spec().page_shift)?.at((*it).start)?;
                        batch.register(key, slots, access)?
                    }
                }
                MLX5_UMR_OP_INTERLEAVED => {
                    let strands = array("strands", (*it).strands.cast(), (*it).count)?.as_ref();
                    let pattern = Repeat::new(strands, (*it).repeat).at((*it).start);
                    batch.register(key, pattern, Rights::of_key((*it).access)?.access())?
                }
                MLX5_UMR_OP_INVALIDATE => {
                    batch.invalidate(key)?;
                    continue;
                }
                op => return Err(unknown_op(index, op)),
            };
            (*it).rkey = rkey.0;
        }
    }
    Ok(())
}

#[cold]
fn unknown_op(index: usize, op: u32) -> Errno {
    Errno::invalid(format_args!("request {index} has op {op}, which is no MLX5_UMR_OP_*"))
}
