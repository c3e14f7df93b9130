//! The doorbell, and the barriers between the CPU and the device.
//!
//! The instructions are those of rdma-core's `util/udma_barrier.h`. Rust's own fences will not
//! do: they order neither write-combining memory on x86-64 nor the outer domain on aarch64.
#![allow(unsafe_code)]

use std::arch::asm;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, Ordering};

use volatile_register::WO;

use super::DoorbellWrite;
use crate::device::RawSendQueue;

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
compile_error!("the doorbell's barriers are known for x86-64 and aarch64 only");

macro_rules! barrier {
    ($(#[$doc:meta])* $name:ident, x86_64: $x86:literal, aarch64: $arm:literal) => {
        $(#[$doc])*
        #[inline(always)]
        pub(super) fn $name() {
            // SAFETY: a barrier changes no register and no memory. Without `nomem`, the compiler
            // does not move accesses across it either.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                asm!($x86, options(nostack, preserves_flags));
                #[cfg(target_arch = "aarch64")]
                asm!($arm, options(nostack, preserves_flags));
            }
        }
    };
}

barrier! {
    /// Earlier writes to memory reach the device before later ones.
    to_device, x86_64: "", aarch64: "dmb oshst"
}
barrier! {
    /// Earlier writes, write-combining ones too, leave the CPU before later ones.
    flush_writes, x86_64: "sfence", aarch64: "dsb st"
}
barrier! {
    /// Earlier reads of what the device wrote come before later reads and writes.
    from_device, x86_64: "lfence", aarch64: "dmb oshld"
}

/// Writes a word of a doorbell record.
///
/// # Safety
///
/// `record` is valid and aligned.
#[inline(always)]
pub(super) unsafe fn write_record(record: NonNull<u32>, value: u32) {
    // SAFETY: the caller's promise. Atomic, since a software device reads it from a thread.
    unsafe { AtomicU32::from_ptr(record.as_ptr()) }.store(value.to_be(), Ordering::Relaxed);
}

#[derive(Debug)]
pub(super) struct Doorbell {
    record: NonNull<u32>,
    /// The register that is written next, and the bits in which its twin's address differs.
    register: *const WO<u64>,
    toggle: usize,
}

// SAFETY: the record and the register are tied to no thread.
unsafe impl Send for Doorbell {}
// SAFETY: its pointers are followed only through `&mut self`.
unsafe impl Sync for Doorbell {}

impl Doorbell {
    /// # Safety
    ///
    /// `raw` is as its fields describe whenever the doorbell is rung.
    pub unsafe fn new(raw: &RawSendQueue) -> Self {
        let at = raw.register.addr().get();
        let toggle = at ^ (at + raw.register_stride as usize);
        Self { record: raw.record, register: raw.register.as_ptr().cast(), toggle }
    }

    /// Only 8 bytes go to the register, never a whole WQE (BlueFlame): verbs QPs may share a
    /// register under a lock that we cannot take, and one store needs none.
    #[inline(always)]
    pub fn ring(&mut self, write: DoorbellWrite) {
        // The device may fetch a WQE, and its table, as soon as the record covers it.
        to_device();
        // SAFETY: the promise made to `new`.
        unsafe { write_record(self.record, write.index.into()) };
        // The register sends the device to the record, which must be there first.
        flush_writes();
        // SAFETY: the promise made to `new`. Reading the register has no side effect, so a
        // reference to it is harmless.
        unsafe { (*self.register).write(u64::from_ne_bytes(write.register)) };
        // Or the store could wait in a write-combining buffer, and be overtaken.
        flush_writes();
        self.register = self.register.map_addr(|at| at ^ self.toggle);
    }
}
