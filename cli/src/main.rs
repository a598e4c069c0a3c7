fn main() -> std::process::ExitCode {
    let program = std::env::current_exe().map_or_else(|_| "crossdock".into(), Into::into);
    crossdock_cli::main(std::env::args_os(), &[program]).into()
}
