//! What a caller asks of a mapping, and what comes of it.

use std::fmt;

use crate::mtt::Sge;
use crate::wire::{Access, Key, Klm};

/// Who moves data through a mapping, and which way. The key gets only the rights for that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// A peer reads the memory by RDMA.
    PeerReads,
    /// A peer writes the memory by RDMA.
    PeerWrites,
    /// A peer does both.
    PeerReadsAndWrites,
    /// A peer reads the memory, and our own QP may also receive or read into it.
    SinkAndPeerReads,
    /// Our own QP sends from the memory, or writes it to a peer.
    Source,
    /// Our own QP receives or reads into the memory, and may also send from it.
    Sink,
}

impl Direction {
    /// The rights that a key needs for this.
    #[inline]
    pub fn access(self) -> Access {
        match self {
            Self::PeerReads => Access::REMOTE_READ,
            Self::PeerWrites => Access::REMOTE_WRITE | Access::LOCAL_WRITE,
            Self::PeerReadsAndWrites => REMOTE | Access::LOCAL_WRITE,
            Self::SinkAndPeerReads => Access::REMOTE_READ | Access::LOCAL_WRITE,
            Self::Source => Access::empty(),
            Self::Sink => Access::LOCAL_WRITE,
        }
    }
}

pub(super) const REMOTE: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);

/// How a list is put under one key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    /// No registration: one fragment, under the key of its own region.
    Direct,
    /// A repeat block.
    Repeat,
    /// Pages, by their DMA addresses.
    Mtt,
    /// Equal slots.
    Ksm,
    /// A list with any gaps; in a key of keys if it outgrows one.
    Klm,
    /// A copy in a region of its own, which costs a registration.
    Bounce,
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Direct => "direct",
            Self::Repeat => "repeat",
            Self::Mtt => "mtt",
            Self::Ksm => "ksm",
            Self::Klm => "klm",
            Self::Bounce => "bounce",
        })
    }
}

/// How to map a list. A [`Direction`] alone converts to the defaults.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Options {
    pub(super) direction: Direction,
    pub(super) format: Option<Format>,
    pub(super) base: Option<u64>,
    pub(super) allow_bounce: bool,
    pub(super) expose_region: bool,
}

impl From<Direction> for Options {
    #[inline]
    fn from(direction: Direction) -> Self {
        Self::new(direction)
    }
}

impl Options {
    /// The defaults: the planner's format, no copy, and a key of the mapping's own for a peer.
    #[inline]
    pub fn new(direction: Direction) -> Self {
        Self { direction, format: None, base: None, allow_bounce: false, expose_region: false }
    }

    /// Uses this format, or fails with the reason.
    #[inline]
    pub fn format(self, format: Format) -> Self {
        Self { format: Some(format), ..self }
    }

    /// Gives the first byte this address. Otherwise it is 0, or with MTTs its offset in its page,
    /// so that a peer learns nothing of our address space.
    #[inline]
    pub fn base(self, addr: u64) -> Self {
        Self { base: Some(addr), ..self }
    }

    /// Allows a copy where the device cannot map the list as it is.
    #[inline]
    pub fn allow_bounce(self) -> Self {
        Self { allow_bounce: true, ..self }
    }

    /// For a single fragment in a foreign region that has remote rights, hands the peer that
    /// region's own key. The peer can then reach all of the region, even after the unmap.
    #[inline]
    pub fn expose_region(self) -> Self {
        Self { expose_region: true, ..self }
    }
}

/// A mapped list as one range: what goes to the peer, or into a work request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Window {
    /// The address of the first byte within `key`.
    pub addr: u64,
    /// Bytes.
    pub len: u64,
    /// The rkey, or for [`Direction::Source`] and [`Direction::Sink`] the lkey.
    pub key: Key,
}

impl Window {
    /// The range as a scatter entry, if it is no longer than 2 GiB.
    #[inline]
    pub fn sge(&self) -> Option<Sge> {
        (self.len <= Klm::MAX_LEN.into()).then(|| Sge::new(self.addr, self.len as u32, self.key))
    }
}
