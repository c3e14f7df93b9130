//! The functions that the headers define inline, and that so have no symbol.

use std::ffi::{c_int, c_void};
use std::ptr;

use crate::bindings::*;

/// Defines functions that call an operation which the provider stored in their first argument.
macro_rules! operations {
    ($($name:ident($object:ident: $object_type:ty $(, $arg:ident: $type:ty)*) $(-> $result:ty)?
        = $operation:expr;)*) => {$(
        #[doc = concat!("`", stringify!($name), "`, as its man page describes it.")]
        ///
        /// # Safety
        ///
        /// As in C: the pointers are valid, and the object was created with this operation.
        #[inline]
        pub unsafe fn $name($object: $object_type $(, $arg: $type)*) $(-> $result)? {
            // SAFETY: the caller's promise.
            unsafe {
                let operation = $operation.expect(concat!("no ", stringify!($name), " here"));
                operation($object $(, $arg)*)
            }
        }
    )*};
}

operations! {
    ibv_poll_cq(cq: *mut ibv_cq, entries: c_int, wc: *mut ibv_wc) -> c_int
        = (*(*cq).context).ops.poll_cq;
    ibv_post_send(qp: *mut ibv_qp, wr: *mut ibv_send_wr, bad: *mut *mut ibv_send_wr) -> c_int
        = (*(*qp).context).ops.post_send;
    ibv_post_recv(qp: *mut ibv_qp, wr: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr) -> c_int
        = (*(*qp).context).ops.post_recv;

    ibv_wr_start(qp: *mut ibv_qp_ex) = (*qp).wr_start;
    ibv_wr_complete(qp: *mut ibv_qp_ex) -> c_int = (*qp).wr_complete;
    ibv_wr_abort(qp: *mut ibv_qp_ex) = (*qp).wr_abort;
    ibv_wr_send(qp: *mut ibv_qp_ex) = (*qp).wr_send;
    ibv_wr_send_inv(qp: *mut ibv_qp_ex, rkey: u32) = (*qp).wr_send_inv;
    ibv_wr_rdma_read(qp: *mut ibv_qp_ex, rkey: u32, addr: u64) = (*qp).wr_rdma_read;
    ibv_wr_rdma_write(qp: *mut ibv_qp_ex, rkey: u32, addr: u64) = (*qp).wr_rdma_write;
    ibv_wr_local_inv(qp: *mut ibv_qp_ex, rkey: u32) = (*qp).wr_local_inv;
    ibv_wr_set_sge(qp: *mut ibv_qp_ex, lkey: u32, addr: u64, length: u32) = (*qp).wr_set_sge;

    mlx5dv_wr_raw_wqe(qp: *mut mlx5dv_qp_ex, wqe: *const c_void) = (*qp).wr_raw_wqe;
    mlx5dv_wr_mr_list(
        qp: *mut mlx5dv_qp_ex, key: *mut mlx5dv_mkey, access: u32, entries: u16, list: *mut ibv_sge
    ) = (*qp).wr_mr_list;
    mlx5dv_wr_mr_interleaved(
        qp: *mut mlx5dv_qp_ex, key: *mut mlx5dv_mkey, access: u32, repeat_count: u32, entries: u16,
        list: *mut mlx5dv_mr_interleaved
    ) = (*qp).wr_mr_interleaved;
}

/// The extended operation that lies `distance` bytes before the context, if there is one.
///
/// # Safety
///
/// The context is open, and `F` is the function pointer type of that operation.
unsafe fn extended<F: Copy>(context: *mut ibv_context, distance: u32) -> Option<F> {
    // SAFETY: a context that is marked as extended has its size in front of it, and that size,
    // which counts the context too, says how far the operations reach.
    unsafe {
        let reach = || context.byte_sub(VERBS_CONTEXT_SZ as usize).cast::<usize>().read();
        let present = (*context).abi_compat.addr() == usize::MAX
            && reach() >= size_of::<ibv_context>() + distance as usize;
        present.then(|| context.byte_sub(distance as usize).cast::<Option<F>>().read())?
    }
}

/// Calls an extended operation that makes an object from attributes.
///
/// # Safety
///
/// The pointers are valid, and the operation takes an `A` and makes a `T`.
unsafe fn allocate<A, T>(context: *mut ibv_context, distance: u32, attr: *mut A) -> *mut T {
    type Allocate<A, T> = unsafe extern "C" fn(*mut ibv_context, *mut A) -> *mut T;
    // SAFETY: the caller's promise. `errno` is this thread's own.
    unsafe {
        let Some(operation) = extended::<Allocate<A, T>>(context, distance) else {
            *libc::__errno_location() = libc::EOPNOTSUPP;
            return ptr::null_mut();
        };
        operation(context, attr)
    }
}

/// `ibv_alloc_td`, as its man page describes it.
///
/// # Safety
///
/// The pointers are valid.
pub unsafe fn ibv_alloc_td(context: *mut ibv_context, attr: *mut ibv_td_init_attr) -> *mut ibv_td {
    // SAFETY: the caller's promise, and the header's types.
    unsafe { allocate(context, VERBS_CONTEXT_ALLOC_TD, attr) }
}

/// `ibv_alloc_parent_domain`, as its man page describes it. `ibv_dealloc_pd` frees the result.
///
/// # Safety
///
/// The pointers are valid.
pub unsafe fn ibv_alloc_parent_domain(
    context: *mut ibv_context,
    attr: *mut ibv_parent_domain_init_attr,
) -> *mut ibv_pd {
    // SAFETY: the caller's promise, and the header's types.
    unsafe { allocate(context, VERBS_CONTEXT_ALLOC_PARENT_DOMAIN, attr) }
}

/// `ibv_dealloc_td`, as its man page describes it.
///
/// # Safety
///
/// The thread domain is valid, and is not used again if this succeeds.
pub unsafe extern "C" fn ibv_dealloc_td(td: *mut ibv_td) -> c_int {
    type Deallocate = unsafe extern "C" fn(*mut ibv_td) -> c_int;
    // SAFETY: the caller's promise, and the header's type.
    unsafe {
        extended::<Deallocate>((*td).context, VERBS_CONTEXT_DEALLOC_TD)
            .map_or(libc::EOPNOTSUPP, |operation| operation(td))
    }
}
