//! rdma-core's own tests, unmodified. They were written for real cards, so they judge the model.

use std::path::Path;
use std::process::{Command, ExitCode};
use std::sync::{Arc, OnceLock};

use libtest_mimic::{Arguments, Failed, Trial};
use mlx5_umr_launch as launch;
use tempfile::TempDir;

/// Where Debian's python3-pyverbs puts the suite, and the Python that it is built for.
const SUITE: &str = "/usr/share/doc/rdma-core/tests";
const PYTHON: &str = "/usr/bin/python3";

const TESTS: [&str; 20] = [
    "test_mlx5_mkey.Mlx5MkeyTest.test_mkey_list",
    "test_mlx5_mkey.Mlx5MkeyTest.test_mkey_list_new_api",
    "test_mlx5_mkey.Mlx5MkeyTest.test_mkey_list_bad_flow",
    "test_mlx5_mkey.Mlx5MkeyTest.test_mkey_interleaved",
    "test_mlx5_mkey.Mlx5MkeyTest.test_mkey_interleaved_new_api",
    "test_mlx5_mkey.Mlx5MkeyTest.test_mkey_remote_invalidate",
    "test_mlx5_raw_wqe.RawWqeTest.test_mixed_raw_wqe_traffic",
    "test_mlx5_cq.DvCqTest.test_dv_cq_cqe_size_128",
    "test_mr.MRTest.test_reg_mr_bad_flags",
    "test_mr.MWTest.test_invalidate_mw_type1",
    "test_mr.MWTest.test_mw_type2",
    "test_mr.MWTest.test_mw_type2_invalidate_dealloc",
    "test_mr.MWTest.test_mw_type2_invalidate_local",
    "test_mr.MWTest.test_mw_type2_invalidate_remote",
    "test_qpex.QpExTestCase.test_qp_ex_rc_bind_mw",
    "test_qpex.QpExTestCase.test_qp_ex_rc_rdma_read",
    "test_qpex.QpExTestCase.test_qp_ex_rc_rdma_write",
    "test_qpex.QpExTestCase.test_qp_ex_rc_rdma_write_imm",
    "test_qpex.QpExTestCase.test_qp_ex_rc_rdma_write_zero_length",
    "test_qpex.QpExTestCase.test_qp_ex_rc_send_imm",
];

fn succeeds(command: &mut Command) -> Result<String, Failed> {
    let output = command.output()?;
    let report = String::from_utf8_lossy(&output.stderr).into_owned();
    if output.status.success() { Ok(report) } else { Err(format!("{command:?}: {report}").into()) }
}

fn unpack() -> Result<TempDir, Failed> {
    let folder = tempfile::tempdir()?;
    succeeds(Command::new("cp").args(["-rL", SUITE]).arg(folder.path()))?;
    succeeds(Command::new("gunzip").arg("-r").arg(folder.path()))?;
    Ok(folder)
}

fn passes(folder: &Path, test: &str) -> Result<(), Failed> {
    let mut python = launch::command(PYTHON);
    let report = succeeds(python.arg(folder.join("tests/run_tests.py")).arg(test))?;
    // A skipped test ends in "OK (skipped=1)".
    let ran = report.contains("Ran 1 test ") && report.trim_end().ends_with("OK");
    if ran { Ok(()) } else { Err(report.into()) }
}

fn main() -> ExitCode {
    let present = launch::rdma_core_present() && Path::new(SUITE).join("run_tests.py").exists();
    let ignored = launch::ignored_without("python3-pyverbs with rdma-core's test suite", present);
    let folder = Arc::new(OnceLock::new());
    let trials = TESTS.map(|test| {
        let folder = folder.clone();
        let run = move || {
            passes(folder.get_or_init(unpack).as_ref().map_err(Failed::clone)?.path(), test)
        };
        Trial::test(test, run).with_ignored_flag(ignored)
    });
    libtest_mimic::run(&Arguments::from_args(), trials.into()).exit_code()
}
