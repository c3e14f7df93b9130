//! The entries of a translation table.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::Key;

/// A page's DMA address, with its rights in the low bits. Zero is an absent page.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(transparent)]
pub struct Mtt(pub U64);

assert_layout!(Mtt, 8);

impl Mtt {
    /// The device may read the page.
    pub const READ: u64 = 1;
    /// The device may write the page.
    pub const WRITE: u64 = 2;
    /// Both rights; the key's own rights still apply.
    pub const PRESENT: u64 = Self::READ | Self::WRITE;

    /// A page that can be read and written.
    #[inline]
    pub const fn new(dma_addr: u64) -> Self {
        Self(U64::new(dma_addr | Self::PRESENT))
    }

    /// The address without the rights.
    pub const fn addr(self) -> u64 {
        self.0.get() & !Self::PRESENT
    }
}

/// A range of any length within another key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Klm {
    /// Bytes, at most [`MAX_LEN`](Self::MAX_LEN).
    pub len: U32,
    /// The key that holds the range.
    pub key: U32,
    /// The range's address within that key.
    pub addr: U64,
}

assert_layout!(Klm, 16, key: 4, addr: 8);

impl Klm {
    /// The longest range.
    pub const MAX_LEN: u32 = 1 << 31;

    /// `len` bytes at `addr` within `key`.
    #[inline]
    pub const fn new(addr: u64, len: u32, key: Key) -> Self {
        Self { len: U32::new(len), key: U32::new(key.0), addr: U64::new(addr) }
    }
}

/// A slot of a KSM key. It has a KLM's layout, but the key's slot size gives its length.
///
/// UCX and Linux's on-demand paging write that length in `len`, and so do we; Linux's Ethernet
/// driver writes zero. Both mean the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(transparent)]
pub struct Ksm(pub Klm);

assert_layout!(Ksm, 16);

/// The first slot of a repeat block, in a KLM key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct RepeatHeader {
    /// The sum of the entries' lengths.
    pub cycle_bytes: U32,
    /// [`MARKER`](Self::MARKER), where a KLM has its key.
    pub marker: U32,
    /// How often the entries repeat.
    pub repeat_count: U32,
    /// Zero.
    pub reserved: U16,
    /// The entries that follow.
    pub entries: U16,
}

assert_layout!(RepeatHeader, 16, marker: 4, repeat_count: 8, entries: 14);

impl RepeatHeader {
    /// All that tells a header from a KLM, so no key may have this value.
    pub const MARKER: u32 = 0x400;
}

/// One strand of a repeat block: `len` bytes in every `stride`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct RepeatEntry {
    /// Bytes from the start of one piece to the start of the next.
    pub stride: U16,
    /// Bytes in a piece.
    pub len: U16,
    /// The key that holds the pieces.
    pub key: U32,
    /// The first piece's address within that key.
    pub addr: U64,
}

assert_layout!(RepeatEntry, 16, len: 2, key: 4, addr: 8);
