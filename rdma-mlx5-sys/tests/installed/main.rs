//! The bindings against the installed rdma-core. Without it these tests are ignored, but in CI.
//!
//! `CC` names the C compiler, which only has to parse.

use std::ffi::CString;
use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, ExitCode, Stdio};

use libtest_mimic::{Arguments, Failed, Trial};
use rdma_mlx5_sys::*;

/// Turns the list in `layouts.rs` into conditions for the C compiler.
macro_rules! layouts {
    ($($kind:ident $type:ident { $($field:ident)* })* ; $($constant:ident)*) => {
        fn conditions() -> Vec<String> {
            let mut all = Vec::new();
            $(
                let c_type = concat!(stringify!($kind), " ", stringify!($type));
                // Later versions add members at the end, behind a mask that says so.
                all.push(format!("sizeof({c_type}) >= {}", size_of::<$type>()));
                all.push(format!("_Alignof({c_type}) == {}", align_of::<$type>()));
                for (field, offset) in [$((stringify!($field), offset_of!($type, $field))),*] {
                    all.push(format!("offsetof({c_type}, {field}) == {offset}"));
                }
            )*
            $(all.push(format!("{} == {}", stringify!($constant), $constant));)*
            all
        }
    };
}

include!("layouts.rs");

fn compile(body: &str) -> Result<(), Failed> {
    let compiler = std::env::var_os("CC").unwrap_or("cc".into());
    let mut child = Command::new(compiler)
        .args(["-fsyntax-only", "-x", "c", "-"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    let source = format!("{}\n{body}", include_str!("../../wrapper.h"));
    child.stdin.take().unwrap().write_all(source.as_bytes())?;
    let output = child.wait_with_output()?;
    if output.status.success() { Ok(()) } else { Err(String::from_utf8(output.stderr)?.into()) }
}

fn layouts_and_constants_match_the_headers() -> Result<(), Failed> {
    let assertion = |condition: &String| format!("_Static_assert({condition}, \"{condition}\");\n");
    assert!(compile(&assertion(&"sizeof(struct ibv_sge) == 15".into())).is_err());
    compile(&conditions().iter().map(assertion).collect::<String>())
}

fn symbols_have_the_versions_that_the_bindings_describe() -> Result<(), Failed> {
    let loaded = library()?;
    // SAFETY: the names end in NUL, and no symbol is called.
    unsafe {
        let handle = libc::dlopen(c"libmlx5.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        for line in include_str!("../../functions.txt").lines() {
            let (name, version) = line.split_once(' ').unwrap();
            let (name, version) = (CString::new(name)?, CString::new(version)?);
            let versioned = libc::dlvsym(handle, name.as_ptr(), version.as_ptr());
            assert!(!versioned.is_null(), "{line} is missing");
            assert_eq!(libc::dlsym(handle, name.as_ptr()), versioned, "{line} is not the default");
        }
        // This one also has an older version, with another layout.
        let current = libc::dlvsym(handle, c"mlx5dv_init_obj".as_ptr(), c"MLX5_1.2".as_ptr());
        assert_eq!(loaded.mlx5dv_init_obj as usize, current.addr());
    }
    Ok(())
}

fn main() -> ExitCode {
    let trial = |name, test: fn() -> Result<(), Failed>, present: bool, package| {
        let ignored = !present && std::env::var_os("CI").is_none();
        if ignored {
            eprintln!("{name} is ignored: it needs {package}");
        }
        Trial::test(name, test).with_ignored_flag(ignored)
    };
    let trials = vec![
        trial(
            "layouts_and_constants_match_the_headers",
            layouts_and_constants_match_the_headers,
            compile("").is_ok(),
            "a C compiler and libibverbs-dev",
        ),
        trial(
            "symbols_have_the_versions_that_the_bindings_describe",
            symbols_have_the_versions_that_the_bindings_describe,
            library().is_ok(),
            "ibverbs-providers",
        ),
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
