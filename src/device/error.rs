//! What can go wrong between us and the kernel or firmware.

use std::io;

use crate::wire::Mode;

/// A device could not be opened, or refused to create or destroy something.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A library or system call failed.
    #[error("{call} failed: {}", io::Error::from_raw_os_error(*errno))]
    Call {
        /// The call's name.
        call: &'static str,
        /// Its error number.
        errno: i32,
    },
    /// Memory could not be allocated.
    #[error("cannot allocate {bytes} bytes")]
    Allocation {
        /// The size that was asked for.
        bytes: u64,
    },
    /// Memory could not be pinned.
    #[error(
        "cannot pin {bytes} bytes: raise the locked-memory limit (`ulimit -l`, or LimitMEMLOCK \
         in a systemd unit)"
    )]
    LockedMemory {
        /// The size that was asked for.
        bytes: u64,
    },
    /// An MTT key was asked of an ordinary process.
    #[error(
        "MTTs hold DMA addresses, which only a privileged function may write: use KLM or KSM, \
         or a VFIO device"
    )]
    NotPrivileged,
    /// A key was asked for with no entries, or with more than the device allows.
    #[error("a {mode} key holds from 1 to {limit} entries on this device, not {entries}")]
    KeySize {
        /// The key's mode.
        mode: Mode,
        /// The entries that were asked for.
        entries: u32,
        /// The device's limit.
        limit: u32,
    },
    /// The device has had a fatal error.
    #[error("the device has had a fatal error: close it and open it again")]
    Fatal,
}
