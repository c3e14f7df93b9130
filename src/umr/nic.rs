//! A device, with what it was found to support.

use std::sync::Arc;

use super::{Error, probe};
use crate::device::{self, Device};
use crate::mkey::Mkey;
use crate::mtt::{self, Ksms};
use crate::wire::{Capabilities, KeySpec, Mode};

/// The features that no capability vouches for in user space, and that were therefore tried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Support {
    /// A UMR can write at an offset into a table. Without this, a table goes in one WQE.
    pub offsets: bool,
    /// A UMR can load a KSM key.
    pub ksm: bool,
    /// A UMR can load an MTT key, and our DMA addresses are right.
    pub mtt: bool,
    /// A live table may name a key that is never enabled, and touching that entry fails.
    pub holes: bool,
}

/// A device that has been probed. Clones share it, and may go to other threads.
#[derive(Clone, Debug)]
pub struct Nic {
    device: Arc<dyn Device>,
    support: Support,
}

impl Nic {
    /// Tries each unproven feature once, on throwaway QPs, and reads the result back by RDMA.
    ///
    /// It fails if the device cannot map a plain list at all.
    pub fn new(device: Arc<dyn Device>) -> Result<Self, Error> {
        Ok(Self { support: probe::run(&device)?, device })
    }

    /// A device taken to have `support`, for the probes themselves.
    pub(super) fn assuming(device: &Arc<dyn Device>, support: Support) -> Self {
        Self { device: device.clone(), support }
    }

    /// The device.
    #[inline]
    pub fn device(&self) -> &Arc<dyn Device> {
        &self.device
    }

    /// What the device says it can do.
    pub fn capabilities(&self) -> &Capabilities {
        self.device.capabilities()
    }

    /// What the probes found.
    #[inline]
    pub fn support(&self) -> Support {
        self.support
    }

    /// Creates a free key, by a firmware command.
    pub fn create_key(&self, spec: KeySpec) -> Result<Mkey, Error> {
        let caps = self.capabilities();
        self.support.check(spec.mode, caps)?;
        let (limit, max_shift) = match spec.mode {
            Mode::Mtt => (u32::MAX, caps.max_page_shift()),
            Mode::Klm | Mode::Ksm => (caps.max_klm_entries, Ksms::MAX_SHIFT),
        };
        let KeySpec { mode, entries, page_shift: shift, .. } = spec;
        if !(1..=limit).contains(&entries) {
            return Err(device::Error::KeySize { mode, entries, limit }.into());
        }
        if mode != Mode::Klm && !(caps.min_page_shift..=max_shift).contains(&shift) {
            return Err(
                mtt::Error::PageShift { shift, min: caps.min_page_shift, max: max_shift }.into()
            );
        }
        Ok(Mkey::new(&self.device, spec)?)
    }
}

impl Support {
    /// Says why tables of this mode cannot be loaded, if they cannot.
    #[inline]
    pub fn check(&self, mode: Mode, caps: &Capabilities) -> Result<(), Error> {
        let lacking = match mode {
            Mode::Mtt if !caps.privileged => return Err(Error::NotPrivileged),
            Mode::Mtt if !caps.modify_page_size => "setting a page size by UMR, as MTTs need",
            Mode::Mtt if !self.mtt => {
                "MTTs: a loopback read through our DMA addresses did not return our memory"
            }
            Mode::Klm | Mode::Ksm if !caps.indirect => "UMRs on KLM and KSM keys",
            Mode::Ksm if !self.ksm => "UMRs on KSM keys",
            _ => return Ok(()),
        };
        Err(Error::Unsupported(lacking))
    }
}
