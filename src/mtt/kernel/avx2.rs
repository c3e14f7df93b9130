//! The AVX2 kernels, chosen at run time.
#![allow(unsafe_code)]

use core::arch::x86_64::*;

use super::Lengths;
use crate::mtt::{Sge, Strand};
use crate::wire::{Block, RepeatEntry};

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

    #[inline(always)]
    pub fn strands(self, list: &[Strand], count: u32, out: &mut [RepeatEntry]) -> u64 {
        // SAFETY: `self` proves that the CPU has AVX2.
        unsafe { strands(list, count, out) }
    }
}

/// Puts the fields of two `Sge`s in a KLM's order and makes them big-endian.
#[inline]
#[target_feature(enable = "avx2")]
fn to_wire(sges: __m256i) -> __m256i {
    let order = _mm_setr_epi8(11, 10, 9, 8, 15, 14, 13, 12, 7, 6, 5, 4, 3, 2, 1, 0);
    _mm256_shuffle_epi8(sges, _mm256_broadcastsi128_si256(order))
}

/// Loads up to four entries, with zeros after them, and a mask of those that are present.
#[inline]
#[target_feature(enable = "avx2")]
fn load_tail(tail: &[Sge]) -> ([__m256i; 2], [__m256i; 2]) {
    const PRESENT: [i64; 16] = [-1, -1, -1, -1, -1, -1, -1, -1, 0, 0, 0, 0, 0, 0, 0, 0];
    let [low, high] =
        bytemuck::pod_read_unaligned(bytemuck::cast_slice(&PRESENT[8 - 2 * tail.len()..][..8]));
    let first = tail.as_ptr().cast::<i64>();
    // SAFETY: a masked load touches only the lanes that are present.
    let sges = unsafe {
        [_mm256_maskload_epi64(first, low), _mm256_maskload_epi64(first.wrapping_add(4), high)]
    };
    (sges, [low, high])
}

#[inline]
#[target_feature(enable = "avx2")]
fn klms(list: &[Sge], lengths: Lengths, out: &mut [Block]) -> u64 {
    // The checks run on 64-bit lanes that hold a length above the high half of its address.
    let lanes = |len: u32, addr: u32| _mm256_set1_epi64x(i64::from(len) << 32 | i64::from(addr));
    let checked = |[a, b]: [__m256i; 2]| {
        let (a, b) = (_mm256_castsi256_ps(a), _mm256_castsi256_ps(b));
        _mm256_castps_si256(_mm256_shuffle_ps::<0b10_01_10_01>(a, b))
    };
    let (min, limit) = (lanes(lengths.min, 0), lanes(lengths.span, u32::MAX - 1));
    let (mut largest, mut sums) = (limit, _mm256_setzero_si256());
    let mut write = |[a, b]: [__m256i; 2], min, block: &mut Block| {
        block.0 = bytemuck::cast([to_wire(a), to_wire(b)]);
        largest = _mm256_max_epu32(largest, _mm256_sub_epi32(checked([a, b]), min));
        sums = _mm256_add_epi64(sums, _mm256_srli_epi64::<32>(checked([a, b])));
    };

    if let (Ok(sges), [block, ..]) = (<&[Sge; 4]>::try_from(list), &mut *out) {
        // Setting up the loop would cost as much again.
        write(bytemuck::cast(*sges), min, block);
    } else {
        let (whole, tail) = list.as_chunks::<4>();
        for (sges, block) in whole.iter().zip(&mut *out) {
            write(bytemuck::cast(*sges), min, block);
        }
        if let Some(block) = out.get_mut(whole.len()) {
            let (sges, present) = load_tail(tail);
            write(sges, _mm256_and_si256(min, checked(present)), block);
        }
    }

    let excess = _mm256_xor_si256(largest, limit);
    if _mm256_testz_si256(excess, excess) == 0 {
        // An address in the last 4 GiB is only suspect.
        return super::outlined_klms(list, lengths, out);
    }
    bytemuck::cast::<_, [u64; 4]>(sums).iter().sum()
}

#[inline]
#[target_feature(enable = "avx2")]
fn strands(list: &[Strand], count: u32, out: &mut [RepeatEntry]) -> u64 {
    let (mut seen, mut sums) = (_mm256_setzero_si256(), _mm256_setzero_si256());
    let mut convert = |pair: [&Strand; 2]| -> [RepeatEntry; 2] {
        let [low, high] = pair.map(|strand| core::ptr::from_ref(strand).cast::<__m128i>());
        // SAFETY: both loads stay within a strand's 20 bytes of fields. In 32-bit lanes the first
        // has the address, the length and the skip, and the second ends with the key.
        let (fields, keys) = unsafe {
            (_mm256_loadu2_m128i(high, low), _mm256_loadu2_m128i(high.byte_add(4), low.byte_add(4)))
        };
        // The stride takes the length's lane.
        let strides = _mm256_add_epi32(fields, _mm256_srli_epi64::<32>(fields));
        let short_by_one = _mm256_sub_epi32(fields, _mm256_setr_epi32(0, 0, 1, 0, 0, 0, 1, 0));
        seen = _mm256_or_si256(seen, _mm256_or_si256(strides, short_by_one));
        sums = _mm256_add_epi32(sums, fields);
        // With the stride above the length, the entry goes to the wire as an `Sge` does.
        let packed = _mm256_blend_epi16::<0b10_0000>(fields, _mm256_slli_epi32::<16>(strides));
        let sges = _mm256_blend_epi32::<0b1000_1000>(packed, keys);
        zerocopy::transmute!(bytemuck::cast::<_, [u8; 32]>(to_wire(sges)))
    };

    let (pairs, odd) = list.as_chunks();
    let slots = &mut out[..list.len()];
    for ([first, second], slots) in pairs.iter().zip(slots.as_chunks_mut().0) {
        *slots = convert([first, second]);
    }
    let mut counted_twice = 0;
    if let ([last], [.., slot]) = (odd, slots) {
        (*slot, counted_twice) = (convert([last, last])[0], last.len);
    }

    // A length, skip or stride past 16 bits is wrong, and an address past 48 is only suspect.
    const HIGH_HALVES: i32 = 0xccc0_ccc0_u32 as i32;
    let zeros = _mm256_movemask_epi8(_mm256_cmpeq_epi16(seen, _mm256_setzero_si256()));
    if zeros & HIGH_HALVES != HIGH_HALVES {
        return super::portable_strands(list, count, out);
    }
    let sums: [u32; 8] = bytemuck::cast(sums);
    sums[2].wrapping_add(sums[6]).wrapping_sub(counted_twice).into()
}
