//! The AVX2 kernels, chosen at run time.
#![allow(unsafe_code)]

use core::arch::x86_64::*;

use super::Lengths;
use crate::mtt::Sge;
use crate::wire::Block;

cpufeatures::new!(cpuid, "avx2");

/// Proof that the CPU has AVX2.
#[derive(Clone, Copy)]
pub(super) struct Avx2(());

impl Avx2 {
    #[inline(always)]
    pub fn detect() -> Option<Self> {
        cpuid::get().then_some(Self(()))
    }

    #[inline(always)]
    pub fn run<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2")]
        fn run<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` proves that the CPU has AVX2.
        unsafe { run(work) }
    }

    #[inline(always)]
    pub fn klms(self, list: &[Sge], lengths: Lengths, out: &mut [Block]) -> u64 {
        // SAFETY: `self` proves that the CPU has AVX2.
        unsafe { klms(list, lengths, out) }
    }
}

/// All ones for four entries, then zeros for four.
const PRESENT: [i64; 16] = [-1, -1, -1, -1, -1, -1, -1, -1, 0, 0, 0, 0, 0, 0, 0, 0];

#[inline]
#[target_feature(enable = "avx2")]
fn klms(list: &[Sge], lengths: Lengths, out: &mut [Block]) -> u64 {
    // One shuffle moves the fields of two entries into place and makes them big-endian.
    let to_klm = _mm_setr_epi8(11, 10, 9, 8, 15, 14, 13, 12, 7, 6, 5, 4, 3, 2, 1, 0);
    let to_klm = _mm256_broadcastsi128_si256(to_klm);
    // The checks run on 64-bit lanes that hold a length above the high half of its address.
    let lanes = |len: u32, addr: u32| _mm256_set1_epi64x(i64::from(len) << 32 | i64::from(addr));
    let checked = |[a, b]: [__m256i; 2]| {
        let (a, b) = (_mm256_castsi256_ps(a), _mm256_castsi256_ps(b));
        _mm256_castps_si256(_mm256_shuffle_ps::<0b10_01_10_01>(a, b))
    };
    let (min, limit) = (lanes(lengths.min, 0), lanes(lengths.span, u32::MAX - 1));
    let (mut largest, mut sums) = (limit, _mm256_setzero_si256());
    let mut write = |[a, b]: [__m256i; 2], min, block: &mut Block| {
        block.0 = bytemuck::cast([_mm256_shuffle_epi8(a, to_klm), _mm256_shuffle_epi8(b, to_klm)]);
        largest = _mm256_max_epu32(largest, _mm256_sub_epi32(checked([a, b]), min));
        sums = _mm256_add_epi64(sums, _mm256_srli_epi64::<32>(checked([a, b])));
    };

    let (whole, tail) = list.as_chunks::<4>();
    let (body, last) = out.split_at_mut(whole.len());
    for (sges, block) in whole.iter().zip(body) {
        write(bytemuck::cast(*sges), min, block);
    }
    if let Some(block) = last.first_mut() {
        let present: [__m256i; 2] =
            bytemuck::pod_read_unaligned(bytemuck::cast_slice(&PRESENT[8 - 2 * tail.len()..][..8]));
        let first = tail.as_ptr().cast::<i64>();
        // SAFETY: a masked load touches only the lanes that are present, and gives zeros, which
        // are the padding, for the rest.
        let sges = unsafe {
            [
                _mm256_maskload_epi64(first, present[0]),
                _mm256_maskload_epi64(first.wrapping_add(4), present[1]),
            ]
        };
        write(sges, _mm256_and_si256(min, checked(present)), block);
    }

    let excess = _mm256_xor_si256(largest, limit);
    if _mm256_testz_si256(excess, excess) == 0 {
        // An address in the last 4 GiB is only suspect.
        return super::outlined_klms(list, lengths, out);
    }
    bytemuck::cast::<_, [u64; 4]>(sums).iter().sum()
}
