//! What a device's capabilities allow a request, in a form that is quick to check.

use super::{Error, Request};
use crate::mtt;
use crate::wire::{BLOCK_OCTOWORDS, Capabilities, Mask, Mode};

/// Writing a table of some mode counts as one more mask bit, so that one test covers both.
#[inline]
const fn mode_bit(mode: Mode) -> u64 {
    1 << (60 + mode as u8)
}

const PRIVILEGED: u64 = Mask::PD.bits() | Mask::PAGE_SHIFT.bits() | mode_bit(Mode::Mtt);

#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    pub caps: Capabilities,
    pub inline_blocks: usize,
    forbidden: u64,
}

impl Limits {
    pub fn new(caps: &Capabilities) -> Self {
        let forbidden = [
            (caps.privileged, PRIVILEGED),
            (caps.indirect, mode_bit(Mode::Klm) | mode_bit(Mode::Ksm)),
            (caps.ksm, mode_bit(Mode::Ksm)),
            (caps.modify_page_size, Mask::PAGE_SHIFT.bits()),
            (caps.wide_page_shift, Mask::PAGE_SHIFT_5.bits()),
            (caps.modify_atomic, Mask::ATOMIC.bits()),
            (caps.modify_relaxed_write, Mask::RELAXED_WRITE.bits()),
            (caps.modify_relaxed_read, Mask::RELAXED_READ.bits()),
        ];
        let forbidden = forbidden.iter().filter(|(able, _)| !able).fold(0, |all, it| all | it.1);
        Self { caps: *caps, inline_blocks: caps.max_inline_blocks(), forbidden }
    }

    /// Checks a request and the kind of its table.
    #[inline(always)]
    pub fn check_with(&self, request: &Request, table: &impl mtt::Table) -> Result<(), Error> {
        self.check(request, Some(table.mode()))?;
        if table.repeats() && !self.caps.repeat_blocks {
            return Err(Error::Unsupported("repeat blocks"));
        }
        Ok(())
    }

    /// Checks a request and the mode of its table.
    #[inline(always)]
    pub fn check(&self, request: &Request, mode: Option<Mode>) -> Result<(), Error> {
        let refused = (request.mask.bits() | mode.map_or(0, mode_bit)) & self.forbidden;
        if refused != 0 {
            return Err(self.refusal(refused));
        }
        super::encoder::within("the PD number", request.pd as usize, 0xff_ffff)?;
        // Linux masks a page shift of 0 into KLM keys, which have no pages.
        let (shift, min) = (request.page_shift, self.caps.min_page_shift);
        let has_pages = matches!(mode, Some(Mode::Mtt | Mode::Ksm));
        if request.mask.contains(Mask::PAGE_SHIFT) && (shift > 63 || has_pages && shift < min) {
            let max = self.caps.max_page_shift();
            return Err(mtt::Error::PageShift { shift, min, max }.into());
        }
        self.check_offset(request.offset_blocks)
    }

    /// Checks all that could stop a request between its first chunk and its last.
    #[cfg(feature = "std")]
    pub fn check_whole<T>(&self, request: &Request, table: &T) -> Result<(), Error>
    where
        T: mtt::Table + Clone,
    {
        self.check_with(request, table)?;
        if table.blocks() > self.inline_blocks {
            self.check_offset(request.offset_blocks + table.blocks() as u64 - 1)?;
        }
        request.checked_len(table.check()?).map(drop)
    }

    /// Checks that a WQE can carry this offset.
    #[inline(always)]
    pub fn check_offset(&self, blocks: u64) -> Result<(), Error> {
        if blocks <= (u16::MAX as usize / BLOCK_OCTOWORDS) as u64 {
            return Ok(());
        }
        let (what, limit) = match self.caps.extended_offset {
            true => ("the table offset in octowords", (1 << 48) - 1),
            false => ("without extended offsets, the table offset in octowords", u16::MAX.into()),
        };
        let value = blocks.saturating_mul(BLOCK_OCTOWORDS as u64);
        if value > limit { Err(Error::Limit { what, value, limit }) } else { Ok(()) }
    }

    #[cold]
    fn refusal(&self, refused: u64) -> Error {
        if !self.caps.privileged && refused & PRIVILEGED != 0 {
            Error::NotPrivileged
        } else if refused & (mode_bit(Mode::Klm) | mode_bit(Mode::Ksm)) == 0 {
            Error::Unchangeable(Mask::from_bits_truncate(refused))
        } else if self.caps.indirect {
            Error::Unsupported("KSM keys")
        } else {
            Error::Unsupported("UMRs on KLM and KSM keys")
        }
    }
}
