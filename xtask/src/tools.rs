//! Installs tools and builds artefacts, all outside the checkout, and each once however many tiers ask.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Mutex, MutexGuard, OnceLock, PoisonError};

use anyhow::{Context, Result, anyhow, ensure};

use crate::shell::{Priority, Shell, obstacle};

/// Each has a `.cu` file, and the `.ptx` that is made of it.
const KERNELS: [&str; 3] = ["kernels", "plans", "experts"];
/// Every debug build selects these, since other features would compile the same crates again.
pub const EVERYTHING: &str = "--locked --workspace --all-features --exclude xtask";

const MEGATRON: &str = "megatron-core==0.21.0";

/// A Python virtual environment in the cache.
pub struct Environment {
    name: &'static str,
    requirements: &'static [&'static str],
    /// An environment whose packages it sees too. Its own requirements then list all that they need.
    below: Option<&'static Environment>,
    priority: Priority,
}

pub const MAIN: Environment = Environment {
    name: "venv",
    requirements: &["tests/requirements.txt", "dashboards/requirements.txt", "benches/requirements.txt"],
    below: None,
    priority: Priority::First,
};
pub const NEWEST_TORCH: Environment = Environment {
    name: "torch-newest",
    requirements: &["tests/python/torch_backend/requirements-newest.txt"],
    below: None,
    priority: Priority::Last,
};
pub const FRAMEWORKS: Environment = Environment {
    name: "frameworks",
    requirements: &["tests/frameworks/requirements.txt"],
    below: Some(&MAIN),
    priority: Priority::Last,
};
pub const NCCL: Environment = Environment {
    name: "nccl",
    requirements: &["tests/requirements-nccl.txt"],
    below: None,
    priority: Priority::Last,
};
const NVRTC: Environment = Environment {
    name: "nvrtc",
    requirements: &["agent/cuda/kernels/requirements.txt"],
    below: None,
    priority: Priority::Last,
};

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The first caller does the work; the others wait for it and share its outcome.
fn once(shell: &Shell, step: String, work: impl FnOnce() -> Result<()>) -> Result<()> {
    type Outcome = OnceLock<Result<(), String>>;
    static STEPS: LazyLock<Mutex<HashMap<String, &Outcome>>> = LazyLock::new(Mutex::default);
    let outcome = *locked(&STEPS).entry(step).or_insert_with(|| Box::leak(Box::default()));
    let place = shell.tier().map(|tier| format!("; its output is under {tier}")).unwrap_or_default();
    let outcome = outcome.get_or_init(|| work().map_err(|error| format!("{error:#}{place}")));
    outcome.clone().map_err(|error| anyhow!(error))
}

/// Hold this round apt and micromamba, which can fail beside another of their kind.
pub fn package_managers() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    locked(&TURN)
}

pub fn lacks_python(shell: &Shell) -> Option<String> {
    let check =
        "import sys, venv, ensurepip; sys.exit(sys.version_info < (3, 11) and 'python3 is older than 3.11')";
    obstacle(shell.command("python3").args(["-c", check]))
        .map(|cause| format!("needs Python 3.11 or later with venv: {cause}"))
}

fn pip(action: &str) -> [&str; 5] {
    ["-m", "pip", action, "--quiet", "--disable-pip-version-check"]
}

fn packages(mut python: Command) -> Result<String> {
    let find = "import sysconfig; print(sysconfig.get_path('purelib'), end='')";
    Ok(String::from_utf8(python.args(["-c", find]).output()?.stdout)?)
}

impl Environment {
    fn fill(&self, shell: &Shell) -> Result<()> {
        let files = self.requirements.iter().map(|file| std::fs::read(shell.root.join(file)));
        let wanted = files.collect::<Result<Vec<_>, _>>()?.concat();
        let directory = shell.cache.join(self.name);
        let stamp = directory.join("requirements.txt");
        if !std::fs::read(&stamp).is_ok_and(|installed| installed == wanted) {
            shell.run(shell.command("python3").args(["-m", "venv"]).arg(&directory))?;
            let files = self.requirements.iter().flat_map(|file| ["-r", file]);
            let python = || shell.command(directory.join("bin/python"));
            if let Some(below) = self.below {
                let folder = packages(below.python(shell)?)?;
                std::fs::write(Path::new(&packages(python())?).join("below.pth"), folder)?;
            }
            shell.run(python().args(pip("install")).args(self.below.map(|_| "--no-deps")).args(files))?;
            std::fs::write(stamp, wanted)?;
        }
        Ok(())
    }

    /// Its Python, once it holds its requirements.
    pub fn python(&self, shell: &Shell) -> Result<Command> {
        self.program(shell, shell.cache.join(self.name).join("bin/python"))
    }

    /// A program that finds its Python first on the PATH.
    pub fn program(&self, shell: &Shell, program: impl AsRef<Path>) -> Result<Command> {
        once(shell, format!("fill {}", self.name), || self.fill(&shell.at(self.priority)))?;
        let programs = shell.cache.join(self.name).join("bin");
        let mut path = OsString::from(&programs);
        path.extend([":".into(), std::env::var_os("PATH").unwrap_or_default()]);
        let mut command = shell.command(program);
        command.env("PATH", path);
        Ok(command)
    }

    /// Its Python, once it also holds this tree's wheel.
    pub fn with_wheel(&self, shell: &Shell) -> Result<Command> {
        once(shell, format!("install in {}", self.name), || {
            let flags = ["--no-deps", "--force-reinstall"];
            shell.run(self.python(shell)?.args(pip("install")).args(flags).arg(wheel(shell)?))
        })?;
        self.python(shell)
    }
}

/// The folder that holds Megatron, apart from the environments so that no other framework finds it.
pub fn megatron(shell: &Shell) -> Result<PathBuf> {
    let directory = shell.cache.join(MEGATRON.replace("==", "-"));
    once(shell, "megatron".into(), || {
        // Its wheels start at Python 3.12, but the tests load none of their compiled code.
        let flags =
            "--no-deps --upgrade --python-version 3.12 --ignore-requires-python --only-binary :all: --target";
        let mut python = MAIN.python(shell)?;
        shell.run(python.args(pip("install")).args(flags.split(' ')).arg(&directory).arg(MEGATRON))
    })?;
    Ok(directory)
}

/// Builds the wheel for an index. zig links it for the oldest C library that torch's wheels run on.
pub fn wheel(shell: &Shell) -> Result<PathBuf> {
    let directory = shell.cache.join("wheel");
    once(shell, "wheel".into(), || {
        let _ = std::fs::remove_dir_all(&directory);
        let flags = "-m maturin build --locked --release --zig --compatibility manylinux_2_28 -m python/Cargo.toml -o";
        let mut python = MAIN.python(&shell.at(Priority::Later))?;
        python.env("XDG_CACHE_HOME", shell.cache.join("zig"));
        shell.run(python.args(flags.split(' ')).arg(&directory))
    })?;
    Ok(std::fs::read_dir(directory)?.next().context("maturin made no wheel")??.path())
}

/// Leaves the wheel and the source distribution in `folder`, and nothing else.
pub fn distributions(shell: &Shell, folder: &Path) -> Result<()> {
    let _ = std::fs::remove_dir_all(folder);
    shell.run(MAIN.python(shell)?.args("-m maturin sdist -m python/Cargo.toml -o".split(' ')).arg(folder))?;
    shell.run(shell.command("cp").arg(wheel(shell)?).arg(folder))
}

pub fn optimised_command(shell: &Shell) -> Result<PathBuf> {
    shell.run(&mut shell.cargo("build --locked --release --package crossdock-cli"))?;
    Ok(shell.target.join("release/crossdock"))
}

/// The programs, examples and tests.
pub fn build_binaries(shell: &Shell) -> Result<()> {
    let mut build = shell.at(Priority::First).cargo(&format!("build {EVERYTHING} --all-targets"));
    once(shell, "binaries".into(), || shell.run(&mut build))
}

/// Each PTX file, and what it should hold.
pub fn compile_kernels(shell: &Shell) -> Result<Vec<(PathBuf, Vec<u8>)>> {
    let folder = shell.root.join("agent/cuda/kernels");
    let compile = |name: &&str| {
        let source = folder.join(name).with_extension("cu");
        let output = NVRTC.python(shell)?.arg(folder.join("compile.py")).arg(&source).output()?;
        let complaints = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{name}.cu does not compile:\n{complaints}");
        Ok((source.with_extension("ptx"), output.stdout))
    };
    KERNELS.iter().map(compile).collect()
}

/// Makes `site` anew, as the Python package of `tree` round the debug build in `target`.
pub fn debug_package(shell: &Shell, tree: &Path, target: &Path, site: &Path) -> Result<()> {
    let _ = std::fs::remove_dir_all(site);
    shell.run(shell.command("tests/debug-package.sh").arg(tree).arg(target.join("debug")).arg(site))
}
