//! Keys, and the requests that change them.

use std::ffi::{c_int, c_uint};
use std::ptr;

use mlx5_umr::device::sys::{ibv_sge, mlx5dv_mr_interleaved};
use mlx5_umr::mkey::Mkey;
use mlx5_umr::mtt::{Klms, Ksms, Repeat};
use mlx5_umr::umr;
use mlx5_umr::wire::{KeySpec, Mode};

use crate::Nic;
use crate::argument::{self, access, array, sges};
use crate::error::{Errno, Result, call};
use crate::handle::{self, Kind};

/// A memory key that requests point at one list after another.
#[derive(Debug)]
pub struct Key(pub(crate) Mkey);

impl Kind for Key {
    const NAME: &str = "key";
    const MARK: u32 = u32::from_be_bytes(*b"Ukey");
}

/// For `mlx5_umr_key_create`: a peer may invalidate the key by a send with invalidate.
pub const MLX5_UMR_KEY_REMOTE_INVALIDATE: c_uint = 1;

/// Creates a free key with room for `entries`, by a firmware command.
///
/// With a `slot_shift` of 0 it takes fragments of any length (KLM). With 12 to 31 it is a KSM key:
/// each fragment fills one slot of `1 << slot_shift` bytes, and only the last may be shorter.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5_umr_key_create(
    nic: *const Nic,
    entries: u32,
    slot_shift: u8,
    flags: c_uint,
    key: *mut *mut Key,
) -> c_int {
    // SAFETY: the caller's promise.
    call(|| unsafe {
        handle::create(key, || {
            let flags = argument::flags("flags", flags, MLX5_UMR_KEY_REMOTE_INVALIDATE)?;
            let spec = match slot_shift {
                0 => KeySpec::klm(entries),
                _ => KeySpec::ksm(entries, slot_shift),
            };
            Ok(Key(Nic::get(nic)?.create_key(KeySpec { remote_invalidate: flags != 0, ..spec })?))
        })
    })
}

/// Notes that a peer's send with invalidate has made the key free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5_umr_key_peer_invalidated(key: *mut Key) -> c_int {
    // SAFETY: the caller's promise.
    call(|| unsafe { handle::peek(key).map(|mut key| key.as_mut().0.peer_invalidated()) })
}

/// Destroys a key whose requests have all ended. 0 confirms that nothing reaches memory through it
/// any more. If the device refuses, the handle is gone all the same.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5_umr_key_destroy(key: *mut Key) -> c_int {
    // SAFETY: the caller's promise.
    call(|| Ok(unsafe { handle::destroy(key, |_| Ok(())) }?.0.destroy()?))
}

/// Makes a free key live over `list`, as `mlx5dv_wr_mr_list` does.
pub const MLX5_UMR_OP_LIST: u32 = 1;
/// Makes a free key live over `strands`, `repeat` times over, as `mlx5dv_wr_mr_interleaved` does.
/// The key needs one entry more than there are strands.
pub const MLX5_UMR_OP_INTERLEAVED: u32 = 2;
/// Makes a key free, whatever its state.
pub const MLX5_UMR_OP_INVALIDATE: u32 = 3;

/// One change to a key. Fields that its `op` does not use are not read.
///
/// A key stays on one queue until its request has ended. The device and the key's holders may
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

/// Adds an array of requests to a batch.
///
/// # Safety
///
/// `requests` is null, or has `count` items that are as their description says.
#[inline(always)]
pub(crate) unsafe fn add_requests<Q: umr::Sends>(
    batch: &mut umr::Batch<'_, Q>,
    requests: *mut Request,
    count: usize,
) -> Result {
    let first = array("requests", requests, count)?.cast::<Request>().as_ptr();
    for index in 0..count {
        // SAFETY: the caller's promise. C need not initialise the fields that a request does not
        // use, so no reference to it is made.
        unsafe {
            let it = first.add(index);
            let key = &mut handle::peek((*it).key)?.as_mut().0;
            let rkey = match (*it).op {
                MLX5_UMR_OP_LIST => {
                    let (list, access) = (sges((*it).list, (*it).count)?, access((*it).access)?);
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
                    batch.register(key, pattern, access((*it).access)?)?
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
    Errno::invalid(format_args!("request {index} has op {op}, not an MLX5_UMR_OP_*"))
}
