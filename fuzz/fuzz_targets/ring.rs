//! See `properties/ring.rs`.
#![no_main]

use mlx5_umr_fuzz::{Tally, ring};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| ring::check(bytes, &mut Tally::default()));
