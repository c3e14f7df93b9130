//! The `mlx5-umr` command.

mod decode;
mod input;
mod map;
mod probe;

use std::fmt::Display;
use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

/// Any scatter list under one memory key, on NVIDIA ConnectX NICs.
#[derive(Debug, Parser)]
#[command(name = "mlx5-umr", version)]
#[command(after_help = "Exit status: 0 done, 1 the work failed, 2 bad input or usage.")]
enum Command {
    Map(map::Args),
    Decode(decode::Args),
    Probe(probe::Args),
}

/// An error that the caller can mend by changing the input. It exits with status 2, not 1.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct BadInput(String);

impl BadInput {
    fn new(error: impl Display) -> Self {
        Self(error.to_string())
    }
}

/// Writes a line to standard error. Unlike `eprintln!`, it does not panic when that is closed.
fn complain(message: impl Display) {
    let _ = writeln!(io::stderr(), "mlx5-umr: {message}");
}

fn run(command: Command) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    let result = match command {
        Command::Map(args) => map::run(&args, &mut out),
        Command::Decode(args) => decode::run(&args, &mut out),
        Command::Probe(args) => probe::run(&args, &mut out),
    };
    let flushed = out.flush();
    result.and(flushed.map_err(Into::into))
}

fn main() -> ExitCode {
    let Err(error) = run(Command::parse()) else { return ExitCode::SUCCESS };
    // A reader such as `head` has seen all that it wants.
    if error.downcast_ref::<io::Error>().is_some_and(|io| io.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    complain(format_args!("{error:#}"));
    ExitCode::from(if error.is::<BadInput>() { 2 } else { 1 })
}
