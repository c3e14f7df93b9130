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
    fn refusal(name: &str) -> Errno {
        Errno::invalid(format_args!("`{name}` is null"))
    }
    NonNull::new(pointer.cast_mut()).ok_or_else(|| refusal(name))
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

/// More than any array can usefully have, and few enough that its size does not overflow.
pub(crate) const MAX_ITEMS: usize = u32::MAX as usize;

/// An array, which may be null if it is empty.
#[inline(always)]
pub(crate) fn array<T>(name: &str, first: *const T, count: usize) -> Result<NonNull<[T]>> {
    #[cold]
    fn refusal(name: &str, first: usize, count: usize) -> Errno {
        match first {
            0 => Errno::invalid(format_args!("`{name}` is null")),
            _ if count <= MAX_ITEMS => Errno::invalid(format_args!("`{name}` is not aligned")),
            _ => {
                Errno::invalid(format_args!("`{name}` has {count} items, and may have {MAX_ITEMS}"))
            }
        }
    }
    match NonNull::new(first.cast_mut()) {
        Some(first) if first.is_aligned() && count <= MAX_ITEMS => {
            Ok(NonNull::slice_from_raw_parts(first, count))
        }
        _ if count == 0 => Ok(NonNull::slice_from_raw_parts(NonNull::dangling(), 0)),
        _ => Err(refusal(name, first.addr(), count)),
    }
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

/// `ibv_access_flags` that have been checked. A `Result` of this stays in two registers, where one
/// of the narrower [`Access`] would be packed and unpacked.
#[derive(Clone, Copy)]
pub(crate) struct Rights(c_uint);

impl Rights {
    #[inline(always)]
    pub(crate) fn of_key(given: c_uint) -> Result<Self> {
        flags("access", given, OPTIONAL | 0xf).map(Self)
    }

    #[inline(always)]
    pub(crate) fn of_mapping(given: c_uint) -> Result<Self> {
        flags("access", given, OPTIONAL | 0x7).map(Self)
    }

    #[inline(always)]
    pub(crate) fn access(self) -> Access {
        RIGHTS[self.0 as usize % RIGHTS.len()]
    }

    #[inline(always)]
    pub(crate) fn direction(self) -> Direction {
        use Direction::*;
        const DIRECTIONS: [Direction; 8] = {
            let both = PeerReadsAndWrites;
            [Source, Sink, PeerWrites, PeerWrites, PeerReads, SinkAndPeerReads, both, both]
        };
        DIRECTIONS[self.0 as usize % DIRECTIONS.len()]
    }
}

pub(crate) fn deadline(timeout_ms: u32) -> Instant {
    Instant::now() + Duration::from_millis(timeout_ms.into())
}
