//! Mapping on the caller's QPs, in one doorbell with the sends.

use std::ffi::{c_int, c_uint};

use mlx5_umr::device::sys::ibv_sge;
use mlx5_umr::map::MapBatch;

use crate::argument::{Rights, array, output, pointer, sges};
use crate::error::{Errno, Result, call};
use crate::ids::Ids;
use crate::mapper::Held;
use crate::{Mapper, QpAttr, Sends, Token, Window, handle};

/// Lets the mapper post on a QP of yours, and gives the id by which it knows that QP.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5_umr_mapper_attach(
    mapper: *mut Mapper,
    attr: *const QpAttr,
    qp: *mut u64,
) -> c_int {
    // SAFETY: the caller's promise.
    call(|| unsafe {
        handle::with(mapper, |it| {
            let id = output("qp", qp)?;
            let queue = QpAttr::borrow(attr, &it.nic, &it.config)?;
            id.write(it.qps.insert(it.mapper.attach(queue).map_err(|refused| refused.error)?)?);
            Ok(())
        })
    })
}

/// A list to map on a QP of yours, as for `mlx5_umr_map`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct MapRequest {
    /// The fragments.
    pub list: *const ibv_sge,
    /// Their number.
    pub count: usize,
    /// The key's rights, as `ibv_access_flags`.
    pub access: c_uint,
    /// Set by the post: the mapping's id.
    pub mapping: u64,
    /// Set by the post. Until the post has completed, it is good for that post's sends only, and
    /// for the peer that receives them.
    pub window: Window,
}

/// What goes to a QP of yours under one doorbell, in this order.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Batch {
    /// The lists to map.
    pub maps: *mut MapRequest,
    /// Their number.
    pub map_count: usize,
    /// The mappings to revoke, behind the QP's earlier RDMA reads.
    pub unmaps: *const u64,
    /// Their number.
    pub unmap_count: usize,
    /// As for `mlx5_umr_qp_post`.
    pub wr_id: u64,
    /// As for `mlx5_umr_qp_post`.
    pub sends: *const Sends,
}

/// Posts a batch on an attached QP. It never waits.
///
/// If it fails, no list is mapped and nothing is sent, but some of `unmaps` may have been unmapped
/// as by `mlx5_umr_unmap`; the same batch can be posted again. `EINPROGRESS` means that one of
/// `unmaps` has a request on another queue that has not ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5_umr_mapper_post(
    mapper: *mut Mapper,
    qp: u64,
    batch: *const Batch,
    token: *mut Token,
) -> c_int {
    // SAFETY: the caller's promise.
    call(|| unsafe {
        handle::with(mapper, |Mapper { mapper, mappings, qps, .. }| {
            let (token, work) = (output("token", token)?, pointer("batch", batch)?.read());
            let maps = array("batch->maps", work.maps, work.map_count)?.cast::<MapRequest>();
            let unmaps = array("batch->unmaps", work.unmaps, work.unmap_count)?.as_ref();
            let sends = Sends::read(work.sends)?;
            unmaps.iter().try_for_each(|&id| mappings.get(id).map(drop))?;

            let qp = *qps.get(qp)?;
            let (mut batch, mut mapped) = (mapper.batch(qp)?, 0);
            let post = || {
                batch.set_wr_id(work.wr_id);
                while mapped < work.map_count {
                    add_map(&mut batch, mappings, maps.add(mapped).as_ptr())?;
                    mapped += 1;
                }
                unmaps.iter().try_for_each(|&id| mappings.unmap(id, |live| batch.unmap(live)))?;
                token.write(Token::new(match sends {
                    None => batch.ring(),
                    Some((wrs, build)) => batch.ring_with(wrs, build),
                }?));
                Ok(())
            };
            post().map_err(|errno: Errno| {
                for index in 0..mapped {
                    let id = (&raw mut (*maps.add(index).as_ptr()).mapping).replace(0);
                    let _ours = mappings.update(id, |_dropped| (None, Ok(())));
                }
                // This frees the slots of the dropped mappings.
                mapper.reap();
                errno.unless_hopeless(|| {
                    let all = mapper.batch(qp).and_then(MapBatch::ring_unsignalled);
                    all.and_then(|all| Ok(mapper.data_queue(qp)?.status(all).is_ready()))
                        == Ok(true)
                })
            })
        })
    })
}

/// # Safety
///
/// `request` is as its description says. C need not initialise the results, so no reference is made.
#[inline(always)]
unsafe fn add_map(
    batch: &mut MapBatch<'_>,
    mappings: &mut Ids<Held>,
    request: *mut MapRequest,
) -> Result {
    // SAFETY: the caller's promise.
    unsafe {
        let list = sges((*request).list, (*request).count)?;
        let mapping = batch.map_raw(list, Rights::of_mapping((*request).access)?.direction())?;
        (*request).window = batch.window(&mapping).expect("this batch has mapped it").into();
        (*request).mapping = mappings.insert(Held::Mapped(mapping))?;
    }
    Ok(())
}

/// As `mlx5_umr_qp_completed`. The mappings of those posts are ready now, and those that they
/// unmapped can be reclaimed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5_umr_mapper_completed(
    mapper: *mut Mapper,
    qp: u64,
    token: *const Token,
) -> c_int {
    // SAFETY: the caller's promise.
    call(|| unsafe {
        handle::with(mapper, |it| Ok(it.mapper.completed(*it.qps.get(qp)?, Token::read(token)?)?))
    })
}

/// Forgets a QP, once nothing posted through the mapper can still run on it: all has completed, or
/// the QP gave an error, or it was reset or destroyed.
///
/// Every mapping that was made on the QP is revoked. Unmap and reclaim each as usual.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5_umr_mapper_detach(mapper: *mut Mapper, qp: u64) -> c_int {
    // SAFETY: the caller's promise.
    call(|| unsafe {
        handle::with(mapper, |it| {
            it.qps.update(qp, |qp| (None, it.mapper.died(qp).map_err(Errno::from)))
        })
    })
}
