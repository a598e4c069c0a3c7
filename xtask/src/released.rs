//! Runs the last release's package and examples against this tree's agent.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::shell::{Priority, Shell, obstacle};
use crate::tools::{self, EVERYTHING, MAIN};

const RELEASE: &str = "72c1006";

fn folder(shell: &Shell) -> PathBuf {
    shell.cache.join(format!("release-{RELEASE}"))
}

pub fn lacks_history(shell: &Shell) -> Option<String> {
    if folder(shell).join("site").exists() {
        return None;
    }
    obstacle(shell.command("git").args(["cat-file", "-e", &format!("{RELEASE}^{{commit}}")]))
        .map(|_| format!("needs commit {RELEASE} in git's history; use a full clone"))
}

/// Copies the third-party crates that this tree has built. Its own stay behind, since cargo would take them for
/// the release's; a crate with no fingerprint is always built again.
fn seed(shell: &Shell, target: &Path) -> Result<()> {
    let (from, to) = (shell.target.join("debug"), target.join("debug"));
    let cargos_lock = File::open(from.join(".cargo-lock"))?;
    cargos_lock.lock()?;
    for part in [".fingerprint", "build", "deps"] {
        let mut entries = Vec::new();
        for entry in std::fs::read_dir(from.join(part))? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            let is_library = name.starts_with("lib") && !name.ends_with(".o");
            if !name.contains("crossdock") && (part != "deps" || is_library) {
                entries.push(name);
            }
        }
        std::fs::create_dir_all(to.join(part))?;
        for some in entries.chunks(1000) {
            let mut copy = shell.command("cp");
            copy.current_dir(from.join(part)).arg("-at").arg(to.join(part)).args(some);
            obstacle(&mut copy)
                .map_or(Ok(()), |cause| Err(anyhow::anyhow!("cannot copy {from:?}: {cause}")))?;
        }
    }
    Ok(())
}

/// Leaves the release's source in the cache, with its Python package in `site`.
fn build(shell: &Shell) -> Result<()> {
    let folder = folder(shell);
    let (archive, target, package) =
        (folder.join("source.tar"), folder.join("target"), folder.join("package"));
    let _ = std::fs::remove_dir_all(&folder);
    std::fs::create_dir_all(&folder)?;
    shell.run(shell.command("git").args(["archive", RELEASE, "-o"]).arg(&archive))?;
    shell.run(shell.command("tar").arg("-xf").arg(&archive).arg("-C").arg(&folder))?;
    tools::build_binaries(shell)?;
    seed(shell, &target)?;
    // Naming an example turns on the tests' features, with which the copied crates were built.
    let mut cargo = shell.at(Priority::Last).cargo(&format!("build {EVERYTHING} --lib --example pool_bench"));
    shell.run(cargo.current_dir(&folder).env("CARGO_TARGET_DIR", &target).env("CARGO_INCREMENTAL", "0"))?;
    tools::debug_package(shell, &folder, &target, &package)?;
    std::fs::remove_dir_all(target)?;
    Ok(std::fs::rename(package, folder.join("site"))?)
}

pub fn prepare(shell: &Shell) -> Result<()> {
    if !folder(shell).join("site").exists() {
        build(shell)?;
    }
    MAIN.with_wheel(shell).map(drop)
}

pub fn check(shell: &Shell) -> Result<()> {
    let mut python = MAIN.with_wheel(shell)?;
    shell.run(python.env("CROSSDOCK_RELEASE", folder(shell)).args(["-m", "pytest", "-q", "tests/released"]))
}
