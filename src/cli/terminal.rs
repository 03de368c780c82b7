//! Results to stdout; progress and diagnostics to stderr.

use std::fmt::Display;
use std::io::{IsTerminal, Write};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use crate::error::is_unprintable;
use crate::{Diagnostic, Error, Progress};

#[derive(Clone, Copy)]
pub struct Terminal<'a> {
    pub json: bool,
    pub quiet: bool,
    /// Why a result could not be printed.
    pub failure: &'a OnceLock<std::io::Error>,
}

impl Terminal<'_> {
    /// Takes note of how writing to stdout went. A reader that has gone away is no failure.
    pub fn note(self, outcome: std::io::Result<()>) {
        if let Err(error) = outcome.and_then(|()| std::io::stdout().flush())
            && error.kind() != std::io::ErrorKind::BrokenPipe
        {
            self.failure.get_or_init(|| error);
        }
    }

    /// Fails if any result was lost.
    pub fn check(self) -> crate::error::Result<()> {
        let Some(error) = self.failure.get() else { return Ok(()) };
        Err(err!(Io, "the command ran, but its result could not be printed: {error}").help("check where stdout goes"))
    }

    pub fn print(self, text: impl Display) {
        // JSON leaves some control characters as they are, and means the same with them escaped.
        let escape = |c: char| match c {
            '\n' | '\t' => c.to_string(),
            _ if is_unprintable(c) => format!("\\u{:04x}", u32::from(c)),
            _ => c.to_string(),
        };
        self.note(writeln!(std::io::stdout(), "{}", text.to_string().chars().map(escape).collect::<String>()));
    }

    pub fn remark(self, text: impl Display) {
        drop(writeln!(std::io::stderr(), "{text}"));
    }

    pub fn diagnostics(self, diagnostics: &[Diagnostic]) {
        let colour = std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
        diagnostics.iter().for_each(|diagnostic| self.remark(diagnostic.render(colour).trim_end()));
    }

    pub fn result(self, result: &(impl Display + Serialize)) {
        if self.json {
            self.print(serde_json::to_string_pretty(result).unwrap_or_default());
        } else if !self.quiet {
            self.print(result);
        }
    }

    pub fn error(self, error: &Error) {
        self.diagnostics(error.diagnostics());
        if self.json {
            self.print(format_args!(
                "{:#}",
                serde_json::json!({"error": error.kind(), "diagnostics": error.diagnostics()})
            ));
        }
    }

    /// Runs `work` with a bar on a terminal. The first interrupt cancels it cleanly, and a second ends the process.
    pub fn watch<T>(self, progress: &Progress, work: impl FnOnce() -> T) -> T {
        let cancel = progress.clone();
        drop(ctrlc::set_handler(move || if cancel.check().is_ok() { cancel.cancel() } else { std::process::exit(2) }));
        if self.quiet || !std::io::stderr().is_terminal() {
            return work();
        }
        let style = ProgressStyle::with_template(
            "{wide_bar} {decimal_bytes}/{decimal_total_bytes} {decimal_bytes_per_sec} {eta}",
        );
        let (bar, is_done) = (
            ProgressBar::no_length().with_style(style.unwrap_or(ProgressStyle::default_bar())),
            AtomicBool::new(false),
        );
        std::thread::scope(|scope| {
            let drawer = scope.spawn(|| {
                while !is_done.load(Ordering::Relaxed) {
                    if let (done, total @ 1..) = progress.bytes() {
                        bar.set_length(total);
                        bar.set_position(done.min(total));
                    }
                    std::thread::park_timeout(Duration::from_millis(100));
                }
                bar.finish_and_clear();
            });
            let result = work();
            is_done.store(true, Ordering::Relaxed);
            drawer.thread().unpark();
            result
        })
    }
}
