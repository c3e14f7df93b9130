//! The readers behind the `mlx5-umr` command, as a library so that fuzz targets can call them.
//!
//! None of them panics, and each takes time and memory in proportion to its input.
#![forbid(unsafe_code)]

pub mod explain;
pub mod list;
pub mod log;

/// The lines of `text` with their numbers, from 1, whichever of LF, CRLF and CR ends them.
fn numbered_lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    (1..).zip(text.lines().flat_map(|line| line.split('\r')))
}
