//! Links libindexattn. The feature `vendored` builds it. Otherwise it is in `INDEXATTN_LIB_DIR` if
//! that is set, or else where pkg-config says.

use std::path::{Path, PathBuf};
use std::process::{exit, Command};
use std::{env, fs, io};

const INSTALL_HELP: &str = "\
Turn on the feature `vendored` to build it, or install it from the indexattn repository:
    meson setup build --prefix PREFIX --libdir lib && meson install -C build
Then add PREFIX/lib/pkgconfig to PKG_CONFIG_PATH, or set INDEXATTN_LIB_DIR to PREFIX/lib.
If the loader does not search PREFIX/lib, add it to LD_LIBRARY_PATH to run programs.";

const BUILD_HELP: &str = "\
The feature `vendored` needs a C++20 compiler, and `pip install meson ninja apache-tvm-ffi`.";

/// A variable that the build depends on.
fn variable(name: &str) -> Option<String> {
    println!("cargo:rerun-if-env-changed={name}");
    env::var(name).ok()
}

fn pkg_config(query: &str) -> Option<String> {
    println!("cargo:rerun-if-env-changed=PKG_CONFIG_PATH");
    let program = variable("PKG_CONFIG").unwrap_or_else(|| "pkg-config".into());
    let output = Command::new(program).args([query, "indexattn"]).output().ok()?;
    let text = String::from_utf8(output.stdout).ok()?;
    output.status.success().then(|| text.trim().to_owned())
}

fn installed_folder() -> Result<PathBuf, String> {
    let folder = variable("INDEXATTN_LIB_DIR").or_else(|| pkg_config("--variable=libdir"));
    Ok(folder.ok_or("pkg-config does not know it, and INDEXATTN_LIB_DIR is not set")?.into())
}

/// Cargo reads this script's standard output, so Meson's goes to standard error.
fn meson(folder: &Path, arguments: &[&str]) -> Result<(), String> {
    let output = Command::new("meson").args(arguments).current_dir(folder).output();
    let output = output.map_err(|error| format!("meson did not start: {error}"))?;
    let log = [output.stdout, output.stderr].concat();
    eprint!("{}", String::from_utf8_lossy(&log));
    output.status.success().then_some(()).ok_or(format!("`meson {}` failed", arguments[0]))
}

/// Installs the static library of the repository that holds this crate under `OUT_DIR`.
fn build_from_source() -> Result<PathBuf, String> {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../../..");
    for input in ["capi", "impl", "meson.build", "meson.options"] {
        println!("cargo:rerun-if-changed={source}/{input}");
    }
    let from_cargo = |name| env::var(name).map_err(|error| format!("{name}: {error}"));
    let (out, jobs) = (from_cargo("OUT_DIR")?, from_cargo("NUM_JOBS")?);
    let mut setup = vec!["setup", "--reconfigure", "build", source, "--prefix", &out];
    setup.extend(["--libdir=lib", "-Ddefault_library=static", "-Dtests=disabled"]);
    let options = variable("INDEXATTN_MESON_OPTIONS").unwrap_or_default();
    setup.extend(options.split_whitespace());
    let out = Path::new(&out);
    meson(out, &setup)?;
    meson(out, &["compile", "-C", "build", "-j", &jobs])?;
    meson(out, &["install", "-C", "build", "--destdir="])?;
    Ok(out.join("lib"))
}

/// The system's libraries that the static one needs, which its pkg-config file lists.
fn link_dependencies(folder: &Path) -> io::Result<()> {
    let description = fs::read_to_string(folder.join("pkgconfig/indexattn.pc"))?;
    let lines = description.lines().filter(|line| line.starts_with("Libs"));
    let names = lines.flat_map(str::split_whitespace).filter_map(|word| word.strip_prefix("-l"));
    for name in names.filter(|&name| name != "indexattn") {
        println!("cargo:rustc-link-lib={name}");
    }
    Ok(())
}

fn link(folder: PathBuf) -> Result<(), String> {
    let shown = folder.display();
    println!("cargo:rustc-link-search=native={shown}");
    println!("cargo:lib_dir={shown}");
    if folder.join("libindexattn.so").exists() {
        println!("cargo:rustc-link-lib=dylib=indexattn");
        Ok(())
    } else if folder.join("libindexattn.a").exists() {
        println!("cargo:rustc-link-lib=static=indexattn");
        link_dependencies(&folder).map_err(|error| format!("{shown}/pkgconfig: {error}"))
    } else {
        Err(format!("{shown} holds no libindexattn.so or libindexattn.a"))
    }
}

fn main() {
    // Documentation and lints link nothing.
    if variable("DOCS_RS").is_some() {
        return;
    }
    let (folder, failure, help) = if cfg!(feature = "vendored") {
        (build_from_source(), "built", BUILD_HELP)
    } else {
        (installed_folder(), "found", INSTALL_HELP)
    };
    if let Err(reason) = folder.and_then(link) {
        eprintln!("libindexattn was not {failure}: {reason}.\n{help}");
        exit(1);
    }
}
