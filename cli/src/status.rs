//! `crossdock status`.

use anyhow::Result;

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let status = crossdock::Pod::status()?;
    crate::print(&if args.json {
        serde_json::to_string(&status)?
    } else {
        crossdock_daemon::status::render(&status)
    })
}
