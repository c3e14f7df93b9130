//! The plain sends, reads and writes that follow a UMR on a data QP.

use super::request::Delivery;
use crate::mtt::Sge;
use crate::wire::{CtrlSegment, Fence, Key, Opcode, RemoteSegment};

/// A send, an RDMA write or an RDMA read with one local range, from empty to 1 GiB.
///
/// Anything richer goes in as a raw WQE.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Transfer {
    pub(super) opcode: Opcode,
    pub(super) delivery: Delivery,
    pub(super) local: Sge,
    pub(super) remote: Option<RemoteSegment>,
    pub(super) imm: u32,
}

impl Transfer {
    /// Sends `local`.
    #[inline]
    pub fn send(local: Sge) -> Self {
        Self { opcode: Opcode::Send, delivery: Delivery::default(), local, remote: None, imm: 0 }
    }

    /// Sends `local` and invalidates the peer's `rkey`.
    #[inline]
    pub fn send_invalidate(local: Sge, rkey: Key) -> Self {
        Self { opcode: Opcode::SendInvalidate, imm: rkey.0, ..Self::send(local) }
    }

    /// Writes `local` to `addr` within the peer's `rkey`.
    #[inline]
    pub fn write(local: Sge, addr: u64, rkey: Key) -> Self {
        let remote = RemoteSegment { addr: addr.into(), rkey: rkey.0.into(), reserved: 0.into() };
        Self { opcode: Opcode::RdmaWrite, remote: Some(remote), ..Self::send(local) }
    }

    /// Reads into `local` from `addr` within the peer's `rkey`.
    #[inline]
    pub fn read(local: Sge, addr: u64, rkey: Key) -> Self {
        Self { opcode: Opcode::RdmaRead, ..Self::write(local, addr, rkey) }
    }

    /// Asks for this fence. After a UMR the encoder adds the small fence to it.
    #[inline]
    pub fn fence(mut self, fence: Fence) -> Self {
        self.delivery.fence = fence;
        self
    }

    /// Asks for a CQE.
    #[inline]
    pub fn signalled(mut self) -> Self {
        self.delivery.events |= CtrlSegment::SIGNALLED;
        self
    }
}
