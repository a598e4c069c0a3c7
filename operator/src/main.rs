use clap::Parser;
use crossdock_operator::Config;
use tracing_subscriber::EnvFilter;

fn main() -> std::process::ExitCode {
    let config = Config::parse();
    let filter = EnvFilter::try_from_env("CROSSDOCK_LOG").unwrap_or_else(|_| "info".into());
    tracing_subscriber::fmt().json().flatten_event(true).with_span_list(false).with_env_filter(filter).init();
    // A thread for each core of a large node would only cost memory.
    let threads = std::thread::available_parallelism().map_or(2, |cores| cores.get().clamp(2, 4));
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build();
    let Err(error) = runtime.map_err(Into::into).and_then(|rt| rt.block_on(crossdock_operator::run(config)))
    else {
        return std::process::ExitCode::SUCCESS;
    };
    tracing::error!(%error, "the operator stops");
    std::process::ExitCode::FAILURE
}
