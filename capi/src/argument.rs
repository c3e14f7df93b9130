//! Checking what C passes: pointers, arrays, flags and timeouts.

use std::ffi::c_uint;
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::time::{Duration, Instant};

use mlx5_umr::device::sys::ibv_sge;
use mlx5_umr::map::Direction;
use mlx5_umr::mtt::Sge;
use mlx5_umr::wire::Access;

use crate::error::{Errno, Result};

#[inline(always)]
pub(crate) fn pointer<T>(name: &str, pointer: *const T) -> Result<NonNull<T>> {
    #[cold]
    fn refusal(name: &str, address: usize, align: usize) -> Errno {
        match address {
            0 => Errno::invalid(format_args!("`{name}` is null")),
            _ => Errno::invalid(format_args!("`{name}` is {address:#x}, not aligned to {align}")),
        }
    }
    let good = NonNull::new(pointer.cast_mut()).filter(|it| it.is_aligned());
    good.ok_or_else(|| refusal(name, pointer.addr(), align_of::<T>()))
}

/// A place for a result.
///
/// # Safety
///
/// `place` is null or may be written.
#[inline(always)]
pub(crate) unsafe fn output<'a, T>(name: &str, place: *mut T) -> Result<&'a mut MaybeUninit<T>> {
    // SAFETY: the caller's promise.
    Ok(unsafe { pointer(name, place)?.cast().as_mut() })
}

/// An array, which may be null if it is empty.
#[inline(always)]
pub(crate) fn array<T>(name: &str, first: *const T, count: usize) -> Result<NonNull<[T]>> {
    #[cold]
    fn refusal(name: &str, count: usize, limit: usize) -> Errno {
        Errno::invalid(format_args!("`{name}` has {count} items, and an array at most {limit}"))
    }
    let limit = isize::MAX as usize / size_of::<T>();
    let first = match count {
        0 => NonNull::dangling(),
        _ if count > limit => return Err(refusal(name, count, limit)),
        _ => pointer(name, first)?,
    };
    Ok(NonNull::slice_from_raw_parts(first, count))
}

/// # Safety
///
/// `list` is null or has `count` entries.
#[inline(always)]
pub(crate) unsafe fn sges<'a>(list: *const ibv_sge, count: usize) -> Result<&'a [Sge]> {
    // SAFETY: the caller's promise, and the two types have one layout.
    Ok(unsafe { array("list", list.cast(), count)?.as_ref() })
}

#[inline(always)]
pub(crate) fn flags(name: &str, given: c_uint, known: c_uint) -> Result<c_uint> {
    #[cold]
    fn refusal(name: &str, given: c_uint, known: c_uint) -> Errno {
        Errno::invalid(format_args!("`{name}` is {given:#x}, with bits outside {known:#x}"))
    }
    if given & !known == 0 { Ok(given) } else { Err(refusal(name, given, known)) }
}

/// The rights for each value of the low bits of `ibv_access_flags`.
const RIGHTS: [Access; 16] = {
    let bits = [Access::LOCAL_WRITE, Access::REMOTE_WRITE, Access::REMOTE_READ, Access::ATOMIC];
    let (mut rights, mut flags) = ([Access::empty(); 16], 1_usize);
    while flags < rights.len() {
        rights[flags] = rights[flags & (flags - 1)].union(bits[flags.trailing_zeros() as usize]);
        flags += 1;
    }
    rights
};

/// Hints such as `IBV_ACCESS_RELAXED_ORDERING`, which verbs lets a provider ignore.
const OPTIONAL: c_uint = 0x3ff << 20;

#[inline(always)]
pub(crate) fn access(given: c_uint) -> Result<Access> {
    Ok(RIGHTS[flags("access", given, OPTIONAL | 0xf)? as usize % RIGHTS.len()])
}

#[inline(always)]
pub(crate) fn direction(given: c_uint) -> Result<Direction> {
    use Direction::*;
    const DIRECTIONS: [Direction; 8] = {
        let both = PeerReadsAndWrites;
        [Source, Sink, PeerWrites, PeerWrites, PeerReads, SinkAndPeerReads, both, both]
    };
    Ok(DIRECTIONS[flags("access", given, OPTIONAL | 0x7)? as usize % DIRECTIONS.len()])
}

pub(crate) fn deadline(timeout_ms: u32) -> Instant {
    Instant::now() + Duration::from_millis(timeout_ms.into())
}
