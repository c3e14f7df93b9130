//! The NEON kernel for KLMs, whose portable loop the compiler leaves scalar.
#![allow(unsafe_code)]

use core::arch::aarch64::*;

use bytemuck::cast;

use super::{Lengths, outlined_klms, portable_klms};
use crate::mtt::Sge;
use crate::wire::Block;

#[inline(always)]
pub(super) fn klms(list: &[Sge], lengths: Lengths, out: &mut [Block]) -> u64 {
    // SAFETY: this module is compiled only for targets that have NEON.
    unsafe { write_klms(list, lengths, out) }
}

#[inline(never)]
#[target_feature(enable = "neon")]
fn write_klms(list: &[Sge], lengths: Lengths, out: &mut [Block]) -> u64 {
    // One look-up moves the fields of an entry into place and makes them big-endian.
    let to_klm = cast([11_u8, 10, 9, 8, 15, 14, 13, 12, 7, 6, 5, 4, 3, 2, 1, 0]);
    // Another takes from two entries 64-bit lanes with a length above the high half of its address.
    let to_checked = cast([4_u8, 5, 6, 7, 8, 9, 10, 11, 20, 21, 22, 23, 24, 25, 26, 27]);
    let lanes = |len: u32, addr: u32| cast::<_, uint32x4_t>([addr, len, addr, len]);
    let (min, limit) = (lanes(lengths.min, 0), lanes(lengths.span, u32::MAX - 1));
    // Each half of a block has its own, so that neither waits for the other.
    let (mut largest, mut sums) = ([limit; 2], [vdupq_n_u64(0); 2]);

    let (whole, tail) = list.as_chunks::<4>();
    let (body, last) = out.split_at_mut(whole.len());
    for (sges, block) in whole.iter().zip(body) {
        let [a, b, c, d]: [uint8x16_t; 4] = cast(*sges);
        let klm = |sge| vqtbl1q_u8(sge, to_klm);
        block.0 = cast([klm(a), klm(b), klm(c), klm(d)]);
        for (half, pair) in [uint8x16x2_t(a, b), uint8x16x2_t(c, d)].into_iter().enumerate() {
            let checked = vqtbl2q_u8(pair, to_checked);
            largest[half] = vmaxq_u32(largest[half], vsubq_u32(cast(checked), min));
            sums[half] = vsraq_n_u64::<32>(sums[half], cast(checked));
        }
    }

    if vmaxvq_u32(veorq_u32(vmaxq_u32(largest[0], largest[1]), limit)) != 0 {
        // An address in the last 4 GiB is only suspect.
        return outlined_klms(list, lengths, out);
    }
    match portable_klms(tail, lengths, last) {
        0 if !tail.is_empty() => 0,
        tail_sum => vaddvq_u64(vaddq_u64(sums[0], sums[1])) + tail_sum,
    }
}
