//! The device capabilities that bear on UMR.

use super::{Access, BLOCK_BYTES, Fence, MAX_WQE_BLOCKS};

/// What a device says it can do, and whether we own its function.
///
/// Each field names its source in `QUERY_HCA_CAP`. The default is a card with the limits that
/// public `ibv_devinfo` listings show, as an ordinary process sees it. Its 512-byte WQEs are the
/// cautious choice: Linux clamps the size to that only for such listings, and real firmware says
/// 1,024. Read a real card's capabilities from its device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    /// Our QPs have fast registration enabled (`fre`), so their UMRs may write MTTs and change
    /// a key's page size or PD. True in the kernel and under VFIO.
    pub privileged: bool,
    /// The largest send WQE (`max_wqe_sz_sq`).
    pub max_wqe_bytes: u16,
    /// The most entries in a KLM or KSM key (`1 << log_max_klm_list_size`).
    pub max_klm_entries: u32,
    /// The most KLM or KSM keys on the way from an access to memory (`max_indirection`).
    pub max_indirection: u8,
    /// A UMR may write KLM and KSM tables (not `umr_indirect_mkey_disabled`).
    pub indirect: bool,
    /// A KLM key may hold a repeat block (not `repeated_block_disabled`).
    pub repeat_blocks: bool,
    /// KSM keys exist (`fixed_buffer_size`).
    pub ksm: bool,
    /// Table offsets have 48 bits, not 16 (`umr_extended_translation_offset`).
    pub extended_offset: bool,
    /// Atomic operations exist (`atomic`).
    pub atomic: bool,
    /// A UMR may change the atomic right (not `umr_modify_atomic_disabled`).
    pub modify_atomic: bool,
    /// A UMR may change the page size (not `umr_modify_entity_size_disabled`).
    pub modify_page_size: bool,
    /// A UMR may change relaxed ordering of writes (`relaxed_ordering_write_umr`).
    pub modify_relaxed_write: bool,
    /// A UMR may change relaxed ordering of reads (`relaxed_ordering_read_umr`), and may turn it
    /// on (`relaxed_ordering_read` or `relaxed_ordering_read_pci_enabled`).
    pub modify_relaxed_read: bool,
    /// A UMR can set page shifts of 32 and up (`umr_log_entity_size_5`).
    pub wide_page_shift: bool,
    /// The smallest page or slot shift (`log_min_mkey_entity_size`, where 0 means 12).
    pub min_page_shift: u8,
    /// The fence that a registration needs on a data QP (`umr_fence`).
    pub umr_fence: Fence,
}

impl Default for Capabilities {
    fn default() -> Self {
        Self {
            privileged: false,
            max_wqe_bytes: 512,
            max_klm_entries: 1 << 16,
            max_indirection: 4,
            indirect: true,
            repeat_blocks: true,
            ksm: true,
            extended_offset: true,
            atomic: true,
            modify_atomic: true,
            modify_page_size: true,
            modify_relaxed_write: true,
            modify_relaxed_read: true,
            wide_page_shift: false,
            min_page_shift: 12,
            umr_fence: Fence::Small,
        }
    }
}

impl Capabilities {
    /// The most table blocks that a UMR carries inline: 5 (20 KLMs) with 512-byte WQEs and 13
    /// (52 KLMs) with 1,024. Like `ibv_devinfo`, this leaves one block of the WQE spare.
    pub fn max_inline_blocks(&self) -> usize {
        let wqe_blocks = (usize::from(self.max_wqe_bytes) / BLOCK_BYTES).saturating_sub(1);
        wqe_blocks.min(MAX_WQE_BLOCKS).saturating_sub(2)
    }

    /// The largest page shift that a UMR can set.
    pub fn max_page_shift(&self) -> u8 {
        if self.wide_page_shift { 63 } else { 31 }
    }

    /// The rights that a UMR can change.
    pub fn changeable_access(&self) -> Access {
        let mut access = Access::all();
        access.set(Access::ATOMIC, self.atomic && self.modify_atomic);
        access.set(Access::RELAXED_WRITE, self.modify_relaxed_write);
        access.set(Access::RELAXED_READ, self.modify_relaxed_read);
        access
    }
}
