//! What kind of card the model is.

use crate::wire::Capabilities;

/// The model's settings. The default has the default [`Capabilities`], and every unproven
/// feature works on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    /// What the card says it can do. The model refuses what these rule out.
    pub capabilities: Capabilities,
    /// Whether a UMR may have a non-zero table offset. No capability tells.
    pub offsets: bool,
    /// Whether a UMR's offset is silently taken as zero. This overrides `offsets`.
    pub ignore_offsets: bool,
    /// Whether a UMR may change a KSM key. No capability tells.
    pub ksm_updates: bool,
    /// Whether a live table may name a key that was never enabled. No capability tells.
    pub holes: bool,
    /// The size of a CQE in the queues that the model allocates: 64 or 128.
    pub cqe_bytes: u32,
    /// Whether those queues check WQE signatures.
    pub signatures: bool,
    /// The most bytes that may be pinned at once. Rings are not counted.
    pub locked_memory_bytes: u64,
    /// The calls of `progress` by which an injected fault makes a completion late.
    pub late_polls: u32,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            capabilities: Capabilities::default(),
            offsets: true,
            ignore_offsets: false,
            ksm_updates: true,
            holes: true,
            cqe_bytes: 64,
            signatures: false,
            locked_memory_bytes: u64::MAX,
            late_polls: 16,
        }
    }
}

impl Config {
    /// The default card as the kernel or a VFIO process sees it, which may write MTTs.
    pub fn privileged() -> Self {
        let capabilities = Capabilities { privileged: true, ..Capabilities::default() };
        Self { capabilities, ..Self::default() }
    }
}
