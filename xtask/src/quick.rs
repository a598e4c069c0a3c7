//! What to run before a commit: the debug build's own tests, and the core of the Python ones on one CPU-only torch.

use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::shell::Shell;
use crate::tools::{self, EVERYTHING};

/// PyPI has torch only with CUDA, which is 5 GB.
const CONDA: [&str; 4] = ["python=3.12", "pytorch=2.13.0=cpu_generic*", "numpy=2.4", "pip"];
/// At the versions in tests/requirements.txt.
const PYPI: [&str; 6] = ["cloudpickle", "ml_dtypes", "pytest", "pytest-timeout", "pytest-xdist", "ruff"];
const TESTS: [&str; 7] = [
    "tests/python/test_collectives.py",
    "tests/python/test_bad_input.py",
    "tests/python/test_rendezvous.py",
    "tests/python/test_elastic.py",
    "tests/python/plans/test_plans.py",
    "tests/python/plans/test_experts.py",
    "tests/python/torch_backend/test_against_gloo.py",
];

fn environment(shell: &Shell) -> Result<PathBuf> {
    let folder = shell.cache.join("quick");
    let pins = std::fs::read_to_string(shell.root.join("tests/requirements.txt"))?;
    let (stamp, wanted) = (folder.join("wanted.txt"), format!("{CONDA:?} {PYPI:?}\n{pins}"));
    if !std::fs::read_to_string(&stamp).is_ok_and(|installed| installed == wanted) {
        let create = "create -qy -c conda-forge --override-channels -p".split(' ');
        shell
            .run(shell.command("micromamba").args(create).arg(&folder).args(CONDA))
            .context("this needs micromamba")?;
        let install = "-m pip install --quiet --constraint tests/requirements.txt".split(' ');
        shell.run(shell.command(folder.join("bin/python")).args(install).args(PYPI))?;
        std::fs::write(stamp, wanted)?;
    }
    Ok(folder)
}

pub fn run(shell: &Shell) -> Result<()> {
    let programs = environment(shell)?.join("bin");
    shell.run(&mut shell.cargo("fmt --all --check"))?;
    for check in ["check --no-cache .", "format --no-cache --check ."] {
        shell.run(shell.command(programs.join("ruff")).args(check.split(' ')))?;
    }
    tools::build_binaries(shell)?;
    shell.run(&mut shell.cargo(&format!("test {EVERYTHING} --tests")))?;
    let site = shell.cache.join("quick-site");
    tools::debug_package(shell, &shell.root, &shell.target, &site)?;
    let mut python = shell.command(programs.join("python"));
    python.env("PYTHONPATH", site).env("CROSSDOCK_BIN", shell.target.join("debug/crossdock"));
    shell.run(python.args(["-m", "pytest", "-q", "-n2", "--dist=loadgroup", "-m", "not gpu"]).args(TESTS))
}
