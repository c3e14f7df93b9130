//! Names the library as libmlx5 is named, and makes the sysfs tree of the machine that it plays.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::{env, fs, io};

/// Each function's address, vendor, driver and IOMMU group.
const FUNCTIONS: [(&str, &str, &str, Option<u32>); 4] = [
    ("0000:08:00.0", "0x15b3", "vfio-pci", Some(42)),
    ("0000:08:00.1", "0x15b3", "mlx5_core", Some(43)),
    ("0000:08:00.2", "0x15b3", "mlx5_core", None),
    ("0000:09:00.0", "0x8086", "vfio-pci", Some(44)),
];

fn main() -> io::Result<()> {
    // `dlopen` takes a library that is already loaded under the name asked for.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libmlx5.so.1");
    println!("cargo::rerun-if-changed=build.rs");

    let devices =
        Path::new(&env::var_os("OUT_DIR").expect("cargo sets it")).join("bus/pci/devices");
    if devices.exists() {
        fs::remove_dir_all(&devices)?;
    }
    for (address, vendor, driver, group) in FUNCTIONS {
        let function = devices.join(address);
        fs::create_dir_all(&function)?;
        fs::write(function.join("vendor"), format!("{vendor}\n"))?;
        fs::write(function.join("device"), "0x101b\n")?;
        symlink(format!("../../drivers/{driver}"), function.join("driver"))?;
        if let Some(group) = group {
            symlink(
                format!("../../../../kernel/iommu_groups/{group}"),
                function.join("iommu_group"),
            )?;
        }
    }
    Ok(())
}
