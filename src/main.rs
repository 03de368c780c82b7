//! The `mapc` command.

fn main() -> std::process::ExitCode {
    mapc::run_command(std::env::args_os()).into()
}
