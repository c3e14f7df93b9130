//! The key context, as a UMR carries it and as `CREATE_MKEY` takes it.

use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::{Access, Mode};

/// A key context (`mkc`). In a UMR only the fields named by the [`Mask`](super::Mask) are read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct MkeyContext {
    /// [`FREE`](Self::FREE), [`UMR_ENABLED`](Self::UMR_ENABLED),
    /// [`SMALL_FENCE`](Self::SMALL_FENCE), the rights and the mode.
    pub flags: U32,
    /// The QP that the key is bound to (31:8) and the tag (7:0).
    pub qpn_tag: U32,
    /// Zero.
    pub reserved_8: U32,
    /// [`LENGTH64`](Self::LENGTH64), [`REMOTE_INVALIDATE`](Self::REMOTE_INVALIDATE) and the PD
    /// (23:0).
    pub flags_pd: U32,
    /// The address of the key's first byte.
    pub start_addr: U64,
    /// The key's length in bytes.
    pub len: U64,
    /// The capacity for signature and crypto settings.
    pub bsf_octowords: U32,
    /// Zero.
    pub reserved_36: [u8; 16],
    /// The table's capacity.
    pub translation_octowords: U32,
    /// [`RELAXED_READ`](Self::RELAXED_READ) and the page shift (5:0).
    pub page_size: U32,
    /// Zero.
    pub reserved_60: U32,
}

assert_layout!(MkeyContext, 64, qpn_tag: 4, flags_pd: 12, start_addr: 16, len: 24,
    bsf_octowords: 32, translation_octowords: 52, page_size: 56);

impl MkeyContext {
    /// In `flags`: the key cannot be used.
    pub const FREE: u32 = 1 << 30;
    /// In `flags`: a small fence on RDMA read responses.
    pub const SMALL_FENCE: u32 = 1 << 16;
    /// In `flags`: a UMR may change the key.
    pub const UMR_ENABLED: u32 = 1 << 15;
    /// In `flags_pd`: the key is 2^64 bytes long.
    pub const LENGTH64: u32 = 1 << 31;
    /// In `flags_pd`: a peer may invalidate the key.
    pub const REMOTE_INVALIDATE: u32 = 1 << 24;
    /// In `page_size`: relaxed ordering for reads.
    pub const RELAXED_READ: u32 = 1 << 6;
    /// The QPN of a key that is bound to no QP.
    pub const UNBOUND: u32 = 0xff_ffff;

    /// Whether the key is unusable.
    pub fn is_free(&self) -> bool {
        self.flags.get() & Self::FREE != 0
    }

    /// The table mode, or `None` for physical addressing and modes that we do not know.
    pub fn mode(&self) -> Option<Mode> {
        let flags = self.flags.get();
        match (flags >> 26 & 7, flags >> 8 & 3) {
            (0, 1) => Some(Mode::Mtt),
            (0, 2) => Some(Mode::Klm),
            (0, 3) => Some(Mode::Ksm),
            _ => None,
        }
    }

    /// Sets the table mode in a context that has none yet.
    #[inline]
    pub fn set_mode(&mut self, mode: Mode) {
        self.flags |= U32::new((mode as u32) << 8);
    }

    /// The rights.
    pub fn access(&self) -> Access {
        let mut access = Access::from_bits_truncate((self.flags.get() >> 8) as u16);
        access.set(Access::RELAXED_READ, self.page_size.get() & Self::RELAXED_READ != 0);
        access
    }

    /// Replaces the rights.
    #[inline]
    pub fn set_access(&mut self, access: Access) {
        let in_flags = |access: Access| u32::from((access - Access::RELAXED_READ).bits()) << 8;
        let relaxed = if access.contains(Access::RELAXED_READ) { Self::RELAXED_READ } else { 0 };
        self.flags.set(self.flags.get() & !in_flags(Access::all()) | in_flags(access));
        self.page_size.set(self.page_size.get() & !Self::RELAXED_READ | relaxed);
    }

    /// The QP that the key is bound to, or [`UNBOUND`](Self::UNBOUND).
    pub fn qpn(&self) -> u32 {
        self.qpn_tag.get() >> 8
    }

    /// The key's low byte.
    pub fn tag(&self) -> u8 {
        self.qpn_tag.get() as u8
    }

    /// The protection domain.
    pub fn pd(&self) -> u32 {
        self.flags_pd.get() & 0xff_ffff
    }

    /// Log2 of the page or slot size.
    pub fn page_shift(&self) -> u8 {
        self.page_size.get() as u8 & 0x3f
    }
}
