//! A file, or standard input, as text.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::BadInput;

/// The largest input, in bytes.
const MAX_BYTES: u64 = 256 << 20;

/// What messages call the input.
pub fn name(path: &Path) -> String {
    if is_stdin(path) { "standard input".into() } else { path.display().to_string() }
}

/// Reads `path`, or standard input for `-`.
pub fn read(path: &Path) -> Result<String, BadInput> {
    let bytes = read_bytes(path).map_err(|error| BadInput(format!("{}: {error}", name(path))))?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

fn is_stdin(path: &Path) -> bool {
    path == Path::new("-")
}

fn read_bytes(path: &Path) -> io::Result<Vec<u8>> {
    let source: Box<dyn Read> = if is_stdin(path) {
        Box::new(io::stdin().lock())
    } else {
        let file = File::open(path)?;
        check_size(file.metadata()?.len())?;
        Box::new(file)
    };
    let mut bytes = Vec::new();
    check_size(source.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64)?;
    Ok(bytes)
}

fn check_size(bytes: u64) -> io::Result<()> {
    if bytes <= MAX_BYTES {
        return Ok(());
    }
    let limit_mib = MAX_BYTES >> 20;
    Err(io::Error::other(format!("at least {bytes} bytes long, but the limit is {limit_mib} MiB")))
}
