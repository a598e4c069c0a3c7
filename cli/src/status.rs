//! `crossdock status`.

use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use crossdock::Pod;

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Show bandwidth, the traffic between ranks and the straggler, once a second
    #[arg(long, conflicts_with = "json")]
    watch: bool,
}

pub fn run(args: &Args) -> Result<()> {
    if !crate::has_agent() {
        let sockets = crate::run::local_sockets();
        let lines: String = sockets.iter().map(|socket| format!("\n  {socket:?}")).collect();
        ensure!(sockets.is_empty(), "set CROSSDOCK_SOCKET to the socket of a job that `run` started:{lines}");
    }
    let mut status = Pod::status()?;
    if !args.watch {
        return crate::print(&if args.json {
            serde_json::to_string(&status)?
        } else {
            crossdock_daemon::status::render(&status)
        });
    }
    let clear = if std::io::stdout().is_terminal() { "\x1b[H\x1b[2J" } else { "" };
    loop {
        let (before, started) = (status, Instant::now());
        std::thread::sleep(Duration::from_secs(1));
        status = Pod::status()?;
        let frame = crate::watch::frame(&before, &status, started.elapsed().as_secs_f64());
        if writeln!(std::io::stdout(), "{clear}{frame}\n").is_err() {
            return Ok(());
        }
    }
}
