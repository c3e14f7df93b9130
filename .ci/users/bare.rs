//! A static library that links only if nothing in the crate's tree needs `std` or an allocator.
#![no_std]

use mlx5_umr::mtt::{Klms, Sge, Table};

#[unsafe(no_mangle)]
pub extern "C" fn mappable(list: &[Sge; 8]) -> bool {
    Klms::new(list).check().is_ok()
}

#[panic_handler]
fn halt(_: &core::panic::PanicInfo<'_>) -> ! {
    loop {}
}
