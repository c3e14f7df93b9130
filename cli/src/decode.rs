//! `mlx5-umr decode`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use mlx5_umr_cli::{explain, log};

use crate::{BadInput, complain, input};

/// The most dumps that are reported one by one as cut off or damaged.
const MAX_WARNINGS: usize = 20;

/// Find the CQE and WQE hex dumps in a log and explain them.
///
/// Reads dumps as Linux, libmlx5, DPDK and SPDK print them, with time stamps, syslog prefixes,
/// mail quoting or wrapped lines. A dump that is cut off is reported and not decoded.
/// The log may be up to 256 MiB long.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// The log, or - for standard input
    #[arg(default_value = "-")]
    file: PathBuf,
    /// Print an array with one object a dump
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args, out: &mut impl Write) -> Result<()> {
    let text = input::read(&args.file)?;
    let log::Scan { dumps, damaged } = log::scan(&text);
    damaged.iter().take(MAX_WARNINGS).for_each(complain);
    if damaged.len() > MAX_WARNINGS {
        complain(format_args!("{} more dumps are not whole", damaged.len() - MAX_WARNINGS));
    }

    let (open, between, close) = if args.json { ("[", ",\n ", "]\n") } else { ("", "\n", "") };
    out.write_all(open.as_bytes())?;
    for (index, explanation) in explain::explain(&dumps).enumerate() {
        let separator = if index == 0 { "" } else { between };
        if args.json {
            write!(out, "{separator}{}", explanation.to_json())?;
        } else {
            write!(out, "{separator}{explanation}")?;
        }
    }
    out.write_all(close.as_bytes())?;

    if dumps.is_empty() {
        let mut message = format!("{}: no whole CQE or WQE dump found", input::name(&args.file));
        if let Some((line, fault)) = log::quoted_fault(&text) {
            message += &format!(", but line {line} reports: {fault}");
        }
        return Err(BadInput(message).into());
    }
    Ok(())
}
