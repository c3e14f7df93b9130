//! The files by which libibverbs finds the device, in a temporary folder that `SYSFS_PATH` names.

use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fs, io, process};

use crate::port;

const VARIABLE: &str = "SYSFS_PATH";
const PREFIX: &str = "mlx5-umr-sysfs-";

const FILES: [(&str, &str); 8] = [
    ("infiniband_verbs/abi_version", "6"),
    ("infiniband_verbs/uverbs0/abi_version", "1"),
    ("infiniband_verbs/uverbs0/dev", "231:192"),
    ("infiniband_verbs/uverbs0/ibdev", "mlx5_0"),
    ("infiniband/mlx5_0/node_type", "1: CA"),
    ("infiniband/mlx5_0/node_guid", "0200:0000:0000:0001"),
    ("infiniband/mlx5_0/board_id", "mlx5-umr-sim"),
    ("infiniband/mlx5_0/device/modalias", "pci:v000015B3d0000101Bsv000015B3sd00000000bc02sc07i00"),
];

static ROOT: OnceLock<PathBuf> = OnceLock::new();
/// The process that made the folder. Its forks leave it alone.
static MAKER: OnceLock<u32> = OnceLock::new();

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = name;

#[used]
#[unsafe(link_section = ".fini_array")]
static ON_EXIT: extern "C" fn() = remove;

/// Only names the folder, because most processes that inherit `LD_PRELOAD` never use it. A
/// `SYSFS_PATH` of the user's own is kept.
extern "C" fn name() {
    if env::var_os(VARIABLE).is_some_and(|path| !path.to_string_lossy().contains(PREFIX)) {
        return;
    }
    let unique = RandomState::new().hash_one(process::id());
    let root = ROOT.get_or_init(|| env::temp_dir().join(format!("{PREFIX}{unique:016x}")));
    // SAFETY: a preloaded library's constructor runs before the program has a second thread.
    unsafe { env::set_var(VARIABLE, root) };
}

/// Makes the folder, the first time.
pub fn create() {
    let Some(root) = ROOT.get() else { return };
    MAKER.get_or_init(|| {
        if let Err(error) = write(root) {
            eprintln!("mlx5-umr-preload: cannot write {}: {error}", root.display());
        }
        process::id()
    });
}

fn write(root: &Path) -> io::Result<()> {
    fs::DirBuilder::new().mode(0o700).create(root)?;
    let pkey = |index| {
        (format!("infiniband/mlx5_0/ports/1/pkeys/{index}"), format!("{:#06x}", port::pkey(index)))
    };
    let files = FILES.into_iter().map(|(name, content)| (name.to_owned(), content.to_owned()));
    for (name, content) in files.chain((0..port::pkeys()).map(pkey)) {
        let path = root.join("class").join(name);
        fs::create_dir_all(path.parent().unwrap_or(root))?;
        fs::write(path, format!("{content}\n"))?;
    }
    Ok(())
}

extern "C" fn remove() {
    if let Some(root) = ROOT.get().filter(|_| MAKER.get() == Some(&process::id())) {
        // There is nobody left to tell of a failure.
        let _ = fs::remove_dir_all(root);
    }
}
