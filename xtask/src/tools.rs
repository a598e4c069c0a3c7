//! Installs tools and builds artefacts, all outside the checkout.

use std::cell::OnceCell;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

pub const PTX: &str = "agent/cuda/kernels/kernels.ptx";

pub struct Tools {
    pub root: PathBuf,
    pub cache: PathBuf,
    pub target: PathBuf,
    wheel: OnceCell<PathBuf>,
}

fn shown(command: &Command) -> String {
    [command.get_program()]
        .into_iter()
        .chain(command.get_args())
        .collect::<Vec<_>>()
        .join(OsStr::new(" "))
        .to_string_lossy()
        .into_owned()
}

pub fn run(command: &mut Command) -> Result<()> {
    eprintln!("$ {}", shown(command));
    let status = command.status().with_context(|| format!("cannot start {:?}", command.get_program()))?;
    ensure!(status.success(), "`{}` failed ({status})", shown(command));
    Ok(())
}

/// Runs a check that prints why this machine falls short, if it does.
pub fn obstacle(command: &mut Command) -> Option<String> {
    match command.stdin(Stdio::null()).output() {
        Ok(output) if output.status.success() => None,
        Ok(output) => Some(
            String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
                .lines()
                .last()
                .unwrap_or("its check failed")
                .into(),
        ),
        Err(error) => Some(format!("cannot start {:?}: {error}", command.get_program())),
    }
}

impl Tools {
    pub fn new() -> Result<Self> {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let cache =
            variable("CROSSDOCK_CACHE").or(variable("HOME").map(|home| home.join(".cache/crossdock")));
        let cache = std::path::absolute(cache.context("set CROSSDOCK_CACHE or HOME")?)?;
        std::fs::create_dir_all(&cache)
            .with_context(|| format!("cannot make {cache:?}; set CROSSDOCK_CACHE"))?;
        // Read when run, since clones can share a build cache.
        let xtask = variable("CARGO_MANIFEST_DIR").context("start this with `cargo xtask`")?;
        let target =
            std::path::absolute(variable("CARGO_TARGET_DIR").unwrap_or_else(|| cache.join("target")))?;
        Ok(Self {
            root: xtask.parent().context("xtask has no parent")?.into(),
            cache,
            target,
            wheel: OnceCell::new(),
        })
    }

    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let program = program.as_ref();
        let mut command = Command::new(if program.components().count() > 1 {
            self.root.join(program)
        } else {
            program.into()
        });
        command
            .current_dir(&self.root)
            .env("CARGO_TARGET_DIR", &self.target)
            .env("CROSSDOCK_CACHE", &self.cache);
        command
            .env("CROSSDOCK_BIN_DIR", self.target.join("debug"))
            .env("PYTHONDONTWRITEBYTECODE", "1")
            .env_remove("PYTHONPATH");
        // What cargo set for this program would make build scripts run again at every switch.
        for (name, _) in std::env::vars_os().filter(|(name, _)| {
            ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|start| name.to_string_lossy().starts_with(start))
        }) {
            command.env_remove(name);
        }
        command
    }

    pub fn cargo(&self, arguments: &str) -> Command {
        let mut command = self.command("cargo");
        command.args(arguments.split_whitespace());
        command
    }

    pub fn lacks_python(&self) -> Option<String> {
        let check = "import sys, venv, ensurepip; sys.exit(sys.version_info < (3, 11) and 'python3 is older than 3.11')";
        obstacle(self.command("python3").args(["-c", check]))
            .map(|cause| format!("needs Python 3.11 or later with venv: {cause}"))
    }

    /// Python in the environment `name`, made to hold `requirements` if it does not yet.
    pub fn environment(&self, name: &str, requirements: &[&str]) -> Result<Command> {
        let wanted = requirements
            .iter()
            .map(|file| std::fs::read(self.root.join(file)))
            .collect::<Result<Vec<_>, _>>()?
            .concat();
        let directory = self.cache.join(name);
        let (python, stamp) = (directory.join("bin/python"), directory.join("requirements.txt"));
        if !std::fs::read(&stamp).is_ok_and(|installed| installed == wanted) {
            run(self.command("python3").args(["-m", "venv"]).arg(&directory))?;
            run(self
                .command(&python)
                .args(["-m", "pip", "install", "--quiet", "--disable-pip-version-check"])
                .args(requirements.iter().flat_map(|file| ["-r", file])))?;
            std::fs::write(stamp, wanted)?;
        }
        let mut path = OsString::from(directory.join("bin"));
        path.extend([":".into(), std::env::var_os("PATH").unwrap_or_default()]);
        let mut command = self.command(python);
        command.env("PATH", path);
        Ok(command)
    }

    pub fn python(&self) -> Result<Command> {
        self.environment(
            "venv",
            &["tests/requirements.txt", "dashboards/requirements.txt", "benches/requirements.txt"],
        )
    }

    /// Builds the wheel as `pip install ./python` does.
    pub fn wheel(&self) -> Result<&Path> {
        if let Some(wheel) = self.wheel.get() {
            return Ok(wheel);
        }
        let directory = self.cache.join("wheel");
        let _ = std::fs::remove_dir_all(&directory);
        run(self
            .python()?
            .args([
                "-m",
                "pip",
                "wheel",
                "--quiet",
                "--disable-pip-version-check",
                "--no-deps",
                "--no-build-isolation",
                "./python",
                "-w",
            ])
            .arg(&directory))?;
        let wheel = std::fs::read_dir(directory)?.next().context("pip made no wheel")??.path();
        Ok(self.wheel.get_or_init(|| wheel))
    }

    pub fn install_package(&self) -> Result<()> {
        install(self.python()?, self.wheel()?)
    }

    pub fn build_release(&self) -> Result<PathBuf> {
        run(&mut self.cargo("build --locked --release --package crossdock-cli"))
            .map(|()| self.target.join("release/crossdock"))
    }

    /// With the tests' features, so that nothing is compiled twice.
    pub fn build_binaries(&self) -> Result<()> {
        run(&mut self.cargo("build --locked --workspace --all-features --all-targets --exclude xtask"))
    }

    pub fn compile_kernels(&self) -> Result<Vec<u8>> {
        let mut python = self.environment("nvrtc", &["agent/cuda/kernels/requirements.txt"])?;
        let output = python.arg("agent/cuda/kernels/compile.py").stderr(Stdio::inherit()).output()?;
        ensure!(output.status.success(), "kernels.cu does not compile");
        Ok(output.stdout)
    }
}

pub fn install(mut python: Command, wheel: &Path) -> Result<()> {
    run(python
        .args([
            "-m",
            "pip",
            "install",
            "--quiet",
            "--disable-pip-version-check",
            "--no-deps",
            "--force-reinstall",
        ])
        .arg(wheel))
}
