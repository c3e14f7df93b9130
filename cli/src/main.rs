//! The `mlx5-umr` command.

fn main() {}
