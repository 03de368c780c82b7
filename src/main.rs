//! The `mapc` command.

/// Planning a large model is mostly small allocations.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    mapc::run_command(std::env::args_os()).into()
}
