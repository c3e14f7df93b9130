//! The mapper, and mapping on its dedicated queue.

use std::ffi::{c_int, c_uint};
use std::task::Poll;

use mlx5_umr::device::sys::ibv_sge;
use mlx5_umr::map::{self, Mapping, QpId, Refused, Unmapping};
use mlx5_umr::umr::{self, QueueConfig};
use mlx5_umr::wire;

use crate::argument::{Rights, deadline, output, sges};
use crate::error::{Errno, Result, call};
use crate::handle::{self, Kind};
use crate::ids::Ids;
use crate::{Config, Nic};

/// A pool of keys with a queue of its own. It picks the format for each list, and tells when the
/// memory is out of every peer's reach again.
#[derive(Debug)]
pub struct Mapper {
    pub(crate) mapper: map::Mapper,
    pub(crate) mappings: Ids<Held>,
    pub(crate) qps: Ids<QpId>,
    pub(crate) nic: umr::Nic,
    pub(crate) config: QueueConfig,
}

impl Kind for Mapper {
    const NAME: &str = "mapper";
    const MARK: u32 = u32::from_be_bytes(*b"Umap");
}

/// What the id of a mapping stands for.
#[derive(Debug)]
pub(crate) enum Held {
    Mapped(Mapping),
    Unmapped(Unmapping),
}

impl Ids<Held> {
    /// Has `start` revoke a mapping, unless that has been done.
    #[inline(always)]
    pub(crate) fn unmap(
        &mut self,
        id: u64,
        start: impl FnOnce(Mapping) -> std::result::Result<Unmapping, Refused<Mapping>>,
    ) -> Result {
        self.update(id, |held| match held {
            Held::Mapped(mapping) => match start(mapping) {
                Ok(unmapping) => (Some(Held::Unmapped(unmapping)), Ok(())),
                Err(Refused { error, value }) => (Some(Held::Mapped(value)), Err(error.into())),
            },
            Held::Unmapped(_) => (Some(held), Ok(())),
        })
    }
}

/// A mapped list as one range: what goes to the peer, or into a work request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Window {
    /// The address of the first byte within `key`.
    pub addr: u64,
    /// Bytes.
    pub length: u64,
    /// The lkey and rkey.
    pub key: u32,
}

impl From<map::Window> for Window {
    #[inline(always)]
    fn from(window: map::Window) -> Self {
        Self { addr: window.addr, length: window.len, key: window.key.0 }
    }
}

/// Brings up a mapper and fills its pool. `config` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5_umr_mapper_create(
    nic: *const Nic,
    config: *const Config,
    mapper: *mut *mut Mapper,
) -> c_int {
    // SAFETY: the caller's promise.
    call(|| unsafe {
        handle::create(mapper, || {
            let (nic, config) = (Nic::get(nic)?, Config::read(config)?);
            Ok(Mapper {
                mapper: map::Mapper::new(nic, &config)?,
                mappings: Ids::new("mapping"),
                qps: Ids::new("QP"),
                nic: nic.clone(),
                config: config.queue,
            })
        })
    })
}

/// Creates whatever keys mapping this list needs and the pool lacks, by firmware commands.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5_umr_mapper_prepare(
    mapper: *mut Mapper,
    list: *const ibv_sge,
    count: usize,
    access: c_uint,
) -> c_int {
    // SAFETY: the caller's promise.
    call(|| unsafe {
        handle::with(mapper, |it| {
            Ok(it
                .mapper
                .prepare_raw(sges(list, count)?, Rights::of_mapping(access)?.direction())
                .map(drop)?)
        })
    })
}

/// Grows the pool where it has run dry since the last call, and trims it where keys have lain
/// idle. Call it now and then, outside the hot path.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5_umr_mapper_maintain(mapper: *mut Mapper) -> c_int {
    // SAFETY: the caller's promise.
    call(|| unsafe { handle::with(mapper, |it| Ok(it.mapper.maintain()?)) })
}

/// Destroys a mapper and its keys. It returns `EBUSY` while a mapping has not been reclaimed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5_umr_mapper_destroy(mapper: *mut Mapper) -> c_int {
    let release = |it: &mut Mapper| match it.mappings.len() {
        0 => Ok(()),
        n => Err(Errno::new(libc::EBUSY, format_args!("{n} of its mappings are not reclaimed"))),
    };
    // SAFETY: the caller's promise.
    call(|| unsafe { handle::destroy(mapper, release) }.map(drop))
}

/// Posts the UMRs that put `list` under one key, and gives the mapping's id, which is never 0.
///
/// `access` is `ibv_access_flags`, without atomics. The list is read during the call only. The
/// memory that it names may be accessed until `mlx5_umr_reclaim` has returned 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5_umr_map(
    mapper: *mut Mapper,
    list: *const ibv_sge,
    count: usize,
    access: c_uint,
    mapping: *mut u64,
) -> c_int {
    // SAFETY: the caller's promise.
    call(|| unsafe {
        handle::with(mapper, |it| {
            let id = output("mapping", mapping)?;
            let mapping =
                it.mapper.map_raw(sges(list, count)?, Rights::of_mapping(access)?.direction())?;
            id.write(it.mappings.insert(Held::Mapped(mapping))?);
            Ok(())
        })
    })
}

/// Gives a mapping's window, once the device can use it. With a `timeout_ms` of 0 it polls, and
/// may return `EINPROGRESS`; so it does for a mapping on a QP of yours.
///
/// A mapping that has failed must still be unmapped and reclaimed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5_umr_wait(
    mapper: *mut Mapper,
    mapping: u64,
    timeout_ms: u32,
    window: *mut Window,
) -> c_int {
    // SAFETY: the caller's promise.
    call(|| unsafe {
        handle::with(mapper, |it| {
            let window = output("window", window)?;
            let Held::Mapped(mapping) = it.mappings.get(mapping)? else {
                return Err(Errno::invalid("the mapping has been unmapped"));
            };
            window.write(Window::from(match it.mapper.poll(mapping) {
                Poll::Ready(outcome) => outcome?,
                Poll::Pending if timeout_ms == 0 => return Err(Errno::PENDING),
                Poll::Pending => it.mapper.wait(mapping, deadline(timeout_ms))?,
            }));
            Ok(())
        })
    })
}

/// Starts to revoke a mapping, unless that has been done. It never waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5_umr_unmap(mapper: *mut Mapper, mapping: u64) -> c_int {
    // SAFETY: the caller's promise.
    call(|| unsafe {
        handle::with(mapper, |it| it.mappings.unmap(mapping, |live| Ok(it.mapper.unmap(live))))
    })
}

/// As `mlx5_umr_unmap` but with no UMR, when you have seen the successful receive of a send that
/// invalidated `rkey`. Any other key than the mapping's is refused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5_umr_peer_invalidated(
    mapper: *mut Mapper,
    mapping: u64,
    rkey: u32,
) -> c_int {
    // SAFETY: the caller's promise.
    call(|| unsafe {
        handle::with(mapper, |it| {
            it.mappings.unmap(mapping, |live| it.mapper.peer_invalidated(live, wire::Key(rkey)))
        })
    })
}

/// Ends an unmapped mapping. 0 confirms that its key is dead, so its memory is yours again. With a
/// `timeout_ms` of 0 it polls, and may return `EINPROGRESS`; so it does while a request on a QP of
/// yours has not been reported complete.
///
/// `ENOTRECOVERABLE` ends the mapping too, but the device may reach its memory until the MRs are
/// deregistered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5_umr_reclaim(
    mapper: *mut Mapper,
    mapping: u64,
    timeout_ms: u32,
) -> c_int {
    let reclaim = |mapper: &mut map::Mapper, held| match held {
        Held::Mapped(_) => (Some(held), Err(Errno::invalid("the mapping has not been unmapped"))),
        Held::Unmapped(unmapping) => match mapper.reclaim(unmapping) {
            Ok(no_buffers) => {
                // Dropping the empty list would cost a call.
                std::mem::forget(no_buffers);
                (None, Ok(()))
            }
            Err(refused) => keep_trying(mapper, refused, timeout_ms),
        },
    };
    // SAFETY: the caller's promise.
    call(|| unsafe {
        handle::with(mapper, |it| it.mappings.update(mapping, |held| reclaim(&mut it.mapper, held)))
    })
}

#[inline(never)]
fn keep_trying(
    mapper: &mut map::Mapper,
    Refused { error, value }: Refused<Unmapping>,
    timeout_ms: u32,
) -> (Option<Held>, Result) {
    match error {
        map::Error::Pending if timeout_ms > 0 => {
            let outcome = mapper.reclaim_wait(value, deadline(timeout_ms));
            outcome.map_or_else(|refused| keep_trying(mapper, refused, 0), |_| (None, Ok(())))
        }
        map::Error::Quarantined => (None, Err(error.into())),
        _ => (Some(Held::Unmapped(value)), Err(error.into())),
    }
}
