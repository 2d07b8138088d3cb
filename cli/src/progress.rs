//! Progress through stages of known length: a bar on a terminal, and a line for each elsewhere.

use indicatif::{ProgressBar, ProgressStyle};

#[derive(Default)]
pub struct Progress(Option<ProgressBar>);

impl Progress {
    /// `done` of `total` bytes.
    pub fn show(&mut self, stage: &str, done: u64, total: u64) {
        self.0.take_if(|bar| bar.message() != stage);
        let bar = self.0.get_or_insert_with(|| {
            let style =
                ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}");
            let bar = ProgressBar::new(total).with_style(style.expect("the template is valid"));
            if bar.is_hidden() {
                eprintln!("{stage}");
            }
            bar.with_message(stage.to_owned())
        });
        bar.set_length(total);
        bar.set_position(done);
    }
}
