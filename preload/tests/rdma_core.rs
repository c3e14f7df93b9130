//! rdma-core's own tests, unmodified. They were written for real cards, so they judge the model.

use std::path::Path;
use std::process::{Command, ExitCode};

use libtest_mimic::{Arguments, Failed, Trial};
use mlx5_umr_launch as launch;

/// Where Debian's python3-pyverbs puts the suite, and the Python that it is built for.
const SUITE: &str = "/usr/share/doc/rdma-core/tests";
const PYTHON: &str = "/usr/bin/python3";

const TESTS: [&str; 6] = [
    "test_mlx5_mkey.Mlx5MkeyTest.test_mkey_list",
    "test_mlx5_mkey.Mlx5MkeyTest.test_mkey_list_new_api",
    "test_mlx5_mkey.Mlx5MkeyTest.test_mkey_list_bad_flow",
    "test_mlx5_mkey.Mlx5MkeyTest.test_mkey_interleaved",
    "test_mlx5_mkey.Mlx5MkeyTest.test_mkey_interleaved_new_api",
    "test_mlx5_mkey.Mlx5MkeyTest.test_mkey_remote_invalidate",
];

fn succeeds(command: &mut Command) -> Result<String, Failed> {
    let output = command.output()?;
    let report = String::from_utf8_lossy(&output.stderr).into_owned();
    if output.status.success() { Ok(report) } else { Err(format!("{command:?}: {report}").into()) }
}

fn passes(test: &str) -> Result<(), Failed> {
    let folder = tempfile::tempdir()?;
    succeeds(Command::new("cp").args(["-rL", SUITE]).arg(folder.path()))?;
    succeeds(Command::new("gunzip").arg("-r").arg(folder.path()))?;
    let mut python = launch::command(PYTHON);
    let report = succeeds(python.arg(folder.path().join("tests/run_tests.py")).arg(test))?;
    // A skipped test ends in "OK (skipped=1)".
    let ran = report.contains("Ran 1 test ") && report.trim_end().ends_with("OK");
    if ran { Ok(()) } else { Err(report.into()) }
}

fn main() -> ExitCode {
    let present = launch::rdma_core_present() && Path::new(SUITE).join("run_tests.py").exists();
    let ignored = launch::ignored_without("python3-pyverbs with rdma-core's test suite", present);
    let trials = TESTS.map(|test| Trial::test(test, || passes(test)).with_ignored_flag(ignored));
    libtest_mimic::run(&Arguments::from_args(), trials.into()).exit_code()
}
