//! See `properties/decoders.rs`.
#![no_main]

#[path = "../properties/decoders.rs"]
mod decoders;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| drop(decoders::check(bytes)));
