//! Keys.

use std::ffi::{c_int, c_uint};

use mlx5_umr::mkey::Mkey;
use mlx5_umr::wire::KeySpec;

use crate::Nic;
use crate::argument;
use crate::error::call;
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
