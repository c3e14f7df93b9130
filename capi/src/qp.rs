//! UMRs on the caller's QP, ahead of the sends that use them.

use std::ffi::{c_int, c_uint, c_void};
use std::mem::offset_of;

use mlx5_umr::device::sys::{ibv_qp, ibv_qp_ex};
use mlx5_umr::umr::{self, DataQueue, QueueConfig, VerbsRequest};

use crate::argument::{array, output, pointer};
use crate::error::{Errno, Result, call};
use crate::handle::{self, Kind};
use crate::request::{add_requests, specialised};
use crate::{Config, Nic, Request, Token};

/// An RC QP of yours, in the device's PD.
///
/// Create it by `mlx5dv_create_qp`, with `MLX5DV_QP_EX_WITH_RAW_WQE`,
/// `MLX5DV_QP_EX_WITH_MR_LIST` and `MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE`. Its CQ stays
/// yours: we never poll it.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct QpAttr {
    /// The QP.
    pub qp: *mut ibv_qp,
    /// The `max_send_wr` that creating the QP granted.
    pub max_send_wr: u32,
    /// How many of those are for what goes through us, sends included. Keep your other requests
    /// within the rest.
    pub credits: u32,
}

impl QpAttr {
    /// # Safety
    ///
    /// `attr` is null or is as its description says.
    pub(crate) unsafe fn borrow(
        attr: *const Self,
        nic: &umr::Nic,
        config: &QueueConfig,
    ) -> Result<DataQueue> {
        // SAFETY: the caller's promise.
        let Self { qp, max_send_wr, credits } = unsafe { pointer("attr", attr)?.read() };
        let qp = pointer("attr->qp", qp)?.as_ptr();
        if credits == 0 {
            return Err(Errno::invalid("`attr->credits` is 0, so nothing could be posted"));
        }
        // SAFETY: the caller's promise.
        Ok(unsafe { DataQueue::from_verbs(nic, qp, max_send_wr, credits, config) }?)
    }
}

/// What `ibv_qp_ex` needs set before one of your work requests is built.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Wr {
    /// For `wr_id`.
    pub wr_id: u64,
    /// For `wr_flags`. We add the fence.
    pub wr_flags: c_uint,
}

const _: () = assert!(size_of::<Wr>() == size_of::<VerbsRequest>());
const _: () = assert!(offset_of!(Wr, wr_flags) == offset_of!(VerbsRequest, wr_flags));

/// Your own work requests, which follow the UMRs under the same doorbell.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Sends {
    /// One for each work request.
    pub wrs: *const Wr,
    /// Their number. With 0 the UMRs go alone, unsignalled.
    pub count: usize,
    /// Makes work request `index` by `ibv_wr_send`, `ibv_wr_set_sge` and the like: exactly one,
    /// and with no `ibv_wr_start` or `ibv_wr_complete`. The post has set the keys by then. It must
    /// return, and must not throw.
    pub build: Option<unsafe extern "C" fn(arg: *mut c_void, index: usize, qp: *mut ibv_qp_ex)>,
    /// For `build`.
    pub arg: *mut c_void,
}

/// Work requests, and what builds each.
type Tail<'a, Build> = (&'a [VerbsRequest], Build);

impl Sends {
    /// The work requests and their builder, unless `sends` is null.
    ///
    /// # Safety
    ///
    /// `sends` is null or is as its description says.
    #[inline(always)]
    pub(crate) unsafe fn read<'a>(
        sends: *const Self,
    ) -> Result<Option<Tail<'a, impl FnMut(usize, *mut ibv_qp_ex)>>> {
        if sends.is_null() {
            return Ok(None);
        }
        // SAFETY: the caller's promise.
        let Self { wrs, count, build, arg } = unsafe { pointer("sends", sends)?.read() };
        // SAFETY: the caller's promise, and the two types have one layout.
        let wrs = unsafe { array("sends->wrs", wrs.cast(), count)?.as_ref() };
        if build.is_none() && count > 0 {
            return Err(Errno::invalid("`sends->build` is null"));
        }
        // SAFETY: the caller's promise.
        let build = move |index, qp| build.map_or((), |build| unsafe { build(arg, index, qp) });
        Ok(Some((wrs, build)))
    }
}

/// The send side of a QP of yours, for requests on keys.
#[derive(Debug)]
pub struct Qp(DataQueue);

impl Kind for Qp {
    const NAME: &str = "qp";
    const MARK: u32 = u32::from_be_bytes(*b"Udqp");
}

/// Starts to post on a QP of yours. Of `config`, which may be null, only the staging applies.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5_umr_qp_attach(
    nic: *const Nic,
    attr: *const QpAttr,
    config: *const Config,
    qp: *mut *mut Qp,
) -> c_int {
    // SAFETY: the caller's promise.
    call(|| unsafe {
        handle::create(qp, || {
            QpAttr::borrow(attr, Nic::get(nic)?, &Config::read(config)?.queue).map(Qp)
        })
    })
}

/// Posts all the requests and your `sends` behind them under one doorbell, or nothing. It never
/// waits: after `EAGAIN`, report a completion and post again.
///
/// With null `sends` the post ends in a completion. Completions of ours carry `wr_id`, and have the
/// opcode `IBV_WC_DRIVER2`. With `sends` only a failed one of ours has a completion.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5_umr_qp_post(
    qp: *mut Qp,
    requests: *mut Request,
    count: usize,
    wr_id: u64,
    sends: *const Sends,
    token: *mut Token,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { specialised!(post(qp, requests, count, wr_id, sends, token)) }
}

#[inline(never)]
unsafe extern "C" fn post<const OP: u32, const ONE: bool>(
    qp: *mut Qp,
    requests: *mut Request,
    count: usize,
    wr_id: u64,
    sends: *const Sends,
    token: *mut Token,
) -> c_int {
    // SAFETY: the caller's promise.
    call(|| unsafe {
        handle::with(qp, |Qp(queue)| {
            let (token, sends) = (output("token", token)?, Sends::read(sends)?);
            let mut batch = queue.batch();
            batch.set_wr_id(wr_id);
            if let Err(errno) = add_requests::<OP, ONE>(&mut batch, requests, count) {
                drop(batch);
                return Err(errno.unless_hopeless(|| {
                    // An empty batch posts nothing, and its token covers all before it.
                    queue.batch().ring_unsignalled().is_ok_and(|all| queue.status(all).is_ready())
                }));
            }
            token.write(Token::new(match sends {
                None => batch.ring(),
                Some((wrs, build)) => batch.ring_with(wrs, build),
            }?));
            Ok(())
        })
    })
}

/// Reports that you have seen a successful completion of the last work request of a token, or of a
/// later one. That frees the room of that post and of all before it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5_umr_qp_completed(qp: *mut Qp, token: *const Token) -> c_int {
    // SAFETY: the caller's promise.
    call(|| unsafe { handle::with(qp, |qp| Ok(qp.0.completed(Token::read(token)?)?)) })
}

/// Gives up the handle, once nothing posted through it can still run: all has completed, or the QP
/// gave an error, or it was reset or destroyed. This revokes no key.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5_umr_qp_detach(qp: *mut Qp) -> c_int {
    // SAFETY: the caller's promise.
    call(|| unsafe { handle::destroy(qp, |_| Ok(())).map(|mut qp| qp.0.died()) })
}
