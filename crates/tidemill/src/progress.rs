//! Progress reporting on standard error.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio::time::Instant;

const LOG_INTERVAL: Duration = Duration::from_secs(5);

/// Draws a progress indicator on a terminal, and clears it when dropped. If standard error is redirected,
/// prints the message every [`LOG_INTERVAL`] instead.
pub struct Progress {
    bar: ProgressBar,
    last_logged_at: Instant,
}

impl Progress {
    /// A bar that is full at position `total`.
    pub fn new_bar(total: u64) -> Progress {
        let style = ProgressStyle::with_template("{bar:30} {msg}").expect("the template is valid");
        Progress::new(ProgressBar::new(total).with_style(style))
    }

    /// A spinner, for work of unknown size.
    pub fn new_spinner() -> Progress {
        Progress::new(ProgressBar::new_spinner())
    }

    fn new(bar: ProgressBar) -> Progress {
        Progress { bar: bar.with_finish(ProgressFinish::AndClear), last_logged_at: Instant::now() }
    }

    pub fn update(&mut self, position: u64, message: String) {
        if !self.bar.is_hidden() {
            self.bar.set_position(position);
            self.bar.set_message(message);
        } else if self.last_logged_at.elapsed() >= LOG_INTERVAL {
            self.last_logged_at = Instant::now();
            eprintln!("{message}");
        }
    }
}
