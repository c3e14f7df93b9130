//! The one trait for what needs the kernel or firmware, and its back ends.
//!
//! A back end creates objects and hands over raw ring memory and a doorbell. It takes no part in
//! posting or polling, so the same hot path runs on the model and on a NIC.
#![allow(unsafe_code)]

mod error;
mod pinned;
#[cfg(feature = "mlx5dv")]
mod rdma;

use std::fmt::Debug;
use std::ptr::NonNull;

pub use error::{Error, VfioError};
pub use pinned::PinnedMemory;
#[cfg(feature = "mlx5dv")]
pub use {
    rdma::{Mlx5dv, Mlx5dvOptions, Vfio, open},
    rdma_mlx5_sys as sys,
};

use crate::wire::{Access, Block, Capabilities, Key, KeySpec};

/// One protection domain of one ConnectX function.
///
/// Dropping the device releases the objects that it still has.
///
/// # Safety
///
/// An implementation must keep these promises, on which the safe API rests:
///
/// - The memory that a [`RawQueue`] points to is as its fields describe, and stays valid until
///   `destroy_queue` is called for it.
/// - The device reaches memory only through pinned regions and the keys built on them, with the
///   rights that these give.
/// - Once `destroy_key`, `unpin` or `destroy_queue` has returned `Ok`, the device does nothing
///   more through that object.
pub unsafe trait Device: Debug + Send + Sync {
    /// What the device says it can do.
    fn capabilities(&self) -> &Capabilities;

    /// The card and its firmware, in one line for a report.
    fn description(&self) -> String;

    /// Creates a free key that UMRs may change, with tag 0 and the right to read locally.
    fn create_key(&self, spec: &KeySpec) -> Result<Key, Error>;

    /// Destroys the key with this index.
    ///
    /// # Safety
    ///
    /// The caller owns the key, and no WQE that names it as its target can still run: the index
    /// will be given out again.
    unsafe fn destroy_key(&self, key: Key) -> Result<(), Error>;

    /// Pins and registers memory, addressed by its virtual addresses. Local reading is implied.
    ///
    /// # Safety
    ///
    /// The memory stays mapped until `unpin` returns `Ok`, and the device may access it as
    /// `access` says until then.
    unsafe fn pin(&self, memory: NonNull<[u8]>, access: Access) -> Result<Pinning, Error>;

    /// Undoes `pin`.
    ///
    /// # Safety
    ///
    /// The caller owns the region, and no live MTT key holds its DMA addresses.
    unsafe fn unpin(&self, key: Key) -> Result<(), Error>;

    /// Creates an RC QP that is connected to itself, ready to send and open to its own RDMA reads
    /// and writes. Its send ring has at least `blocks` blocks, and its own CQ an entry for each.
    fn create_queue(&self, blocks: u32) -> Result<RawQueue, Error>;

    /// Takes the QP through RESET and back to RTS. WQEs that have not run are dropped, and so
    /// may their CQEs be. The send doorbell record is zero afterwards and the next WQE has index
    /// 0; the CQ's entries and consumer index are left alone.
    ///
    /// # Safety
    ///
    /// The caller owns the queue.
    unsafe fn reset_queue(&self, qpn: u32) -> Result<(), Error>;

    /// Destroys the QP and its CQ.
    ///
    /// # Safety
    ///
    /// The caller owns the queue and does not touch its memory again.
    unsafe fn destroy_queue(&self, qpn: u32) -> Result<(), Error>;

    /// Called when a poll finds a CQ empty. The model runs here; a NIC needs nothing.
    fn progress(&self) {}
}

/// What [`Device::pin`] made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pinning {
    /// The region's lkey and rkey, which are one number on mlx5.
    pub key: Key,
    /// The DMA address of the first byte, on a privileged function. The rest follows it.
    pub dma_addr: Option<u64>,
}

/// A QP's send ring and doorbell, as `mlx5dv_qp` gives them.
#[derive(Clone, Copy, Debug)]
pub struct RawSendQueue {
    /// The QP's number.
    pub qpn: u32,
    /// The ring. Its length is a power of two, at most 32,768.
    pub ring: NonNull<[Block]>,
    /// The send word of the doorbell record: `dbrec[MLX5_SND_DBR]`.
    pub record: NonNull<u32>,
    /// The doorbell register: `bf.reg`.
    pub register: NonNull<u64>,
    /// Bytes to the register's twin, with which it takes turns: `bf.size`. May be 0.
    pub register_stride: u32,
    /// Whether the QP checks WQE signatures.
    pub signatures: bool,
}

/// A CQ's ring and doorbell record, as `mlx5dv_cq` gives them.
#[derive(Clone, Copy, Debug)]
pub struct RawCompletionQueue {
    /// The first entry. In a new CQ every entry has the opcode "invalid".
    pub ring: NonNull<u8>,
    /// The number of entries, a power of two.
    pub entries: u32,
    /// 64 or 128.
    pub entry_bytes: u32,
    /// The consumer word of the doorbell record: `dbrec[0]`.
    pub record: NonNull<u32>,
}

/// What [`Device::create_queue`] made. Both rings start at index 0.
#[derive(Clone, Copy, Debug)]
pub struct RawQueue {
    /// The send side of the QP.
    pub send: RawSendQueue,
    /// The CQ, which serves this QP alone.
    pub completions: RawCompletionQueue,
}
