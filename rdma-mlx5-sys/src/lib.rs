//! The part of rdma-core's libibverbs and libmlx5 that UMR needs, with DEVX and VFIO.
//!
//! The libraries are opened at run time, so building needs neither them nor their headers, and
//! this crate links beside any other that binds them. rdma-core 44 is the oldest supported.
//!
//! Exported functions are methods of the [`Library`] that [`library`] returns. What the headers
//! define inline are free functions here. Everything keeps its C name and is described by its
//! man page.
//!
//! ```
//! match rdma_mlx5_sys::library() {
//!     // SAFETY: the list is checked, and freed once.
//!     Ok(library) => unsafe {
//!         let mut count = 0;
//!         let list = library.ibv_get_device_list(&mut count);
//!         if !list.is_null() {
//!             println!("{count} RDMA devices");
//!             library.ibv_free_device_list(list);
//!         }
//!     },
//!     Err(reason) => println!("no rdma-core: {reason}"),
//! }
//! ```

#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
compile_error!("the layouts have been checked for x86-64 and aarch64 Linux only");

#[allow(non_camel_case_types, non_upper_case_globals, missing_docs, missing_debug_implementations)]
#[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
mod bindings;
mod inline;

use std::sync::LazyLock;

pub use bindings::*;
pub use inline::*;

/// The libraries, loaded on first use and never unloaded, or what the loader said against it.
///
/// A process that already has them gets the same copy, so it can pass us its own objects.
pub fn library() -> Result<&'static Library, &'static str> {
    // A look-up in libmlx5 also searches libibverbs, on which it depends. It finds each symbol's
    // default version, which is the one that the headers declare.
    static LIBRARY: LazyLock<Result<Library, String>> = LazyLock::new(|| {
        // SAFETY: the libraries' constructors only register the mlx5 provider.
        unsafe { Library::new("libmlx5.so.1") }.map_err(|error| error.to_string())
    });
    LIBRARY.as_ref().map_err(String::as_str)
}

/// Whether libmlx5 now creates QPs that check WQE signatures, which no call reports.
pub fn qp_signatures_enabled() -> bool {
    std::env::var_os("MLX5_QP_SIGNATURE").is_some()
}
