//! A contiguous copy of a list, for a device that cannot map the list itself.
#![allow(unsafe_code)]

use super::{Error, Scatter, Window};
use crate::device::PinnedMemory;
use crate::umr::Nic;
use crate::wire::Access;

/// A region of exactly the list's size and rights. Ending its registration is its revocation.
#[derive(Debug)]
pub(super) struct Bounce {
    memory: PinnedMemory,
    written: bool,
}

impl Bounce {
    /// Copies in whatever the direction, so that bytes which the peer leaves alone survive.
    pub fn new(nic: &Nic, list: &mut Scatter, len: u64, access: Access) -> Result<Self, Error> {
        let memory = PinnedMemory::new(nic.device(), len as usize, 1, access)?;
        let bounce = Self { memory, written: access.contains(Access::LOCAL_WRITE) };
        // SAFETY: nobody has been told of the region's key yet.
        let host = unsafe { bounce.pair(list, |fragment, copy| copy.copy_from_slice(fragment)) };
        if host { Ok(bounce) } else { Err(FOREIGN) }
    }

    pub fn window(&self) -> Window {
        let len = self.memory.as_ptr().len() as u64;
        Window { addr: self.memory.addr(), len, key: self.memory.key() }
    }

    /// Revokes the region and copies out what was written.
    pub fn finish(mut self, list: &mut Scatter) -> Result<(), Error> {
        self.memory.unpin()?;
        if self.written {
            // SAFETY: the registration has ended.
            unsafe { self.pair(list, |fragment, copy| fragment.copy_from_slice(copy)) };
        }
        Ok(())
    }

    /// Visits each fragment with its place in the copy, which the device must not be using.
    unsafe fn pair(&self, list: &mut Scatter, visit: impl Fn(&mut [u8], &mut [u8])) -> bool {
        // SAFETY: the caller's promise.
        let mut rest = unsafe { self.memory.as_ptr().as_mut() };
        list.visit_mut(|fragment| {
            visit(fragment, rest.split_off_mut(..fragment.len()).expect("the copy is as long"));
        })
    }
}

pub(super) const FOREIGN: Error =
    Error::Unfit("the list needs a bounce copy, but foreign memory is never copied");
