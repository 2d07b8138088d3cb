//! The text that a command works on, from the command line, a file or standard input.

use std::path::PathBuf;

use anyhow::Result;
use whipcrack_engine::{read_standard_input, read_text};

#[derive(clap::Args)]
#[group(required = true, multiple = true)]
pub struct Text {
    /// The text; with -e, \n and other escapes in it are replaced
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// A file that holds the text, or that follows -p after an empty line; - for standard input
    #[arg(short, long)]
    file: Option<PathBuf>,
}

impl Text {
    pub fn read(&self) -> Result<String> {
        let saved = self.file.as_deref().map(|file| match file.as_os_str() == "-" {
            true => read_standard_input(),
            false => read_text(file),
        });
        Ok(Vec::from_iter(self.prompt.clone().into_iter().chain(saved.transpose()?)).join("\n\n"))
    }

    /// The same, for a command that has no other use for standard input.
    pub fn read_alone(&self) -> Result<String> {
        if self.file.is_none() && input_is_redirected() {
            eprintln!("standard input is not read; add `-f -` to put it after the prompt");
        }
        self.read()
    }
}

/// Whether standard input is a pipe or a file, unlike a terminal or `/dev/null`.
fn input_is_redirected() -> bool {
    #[cfg(unix)]
    {
        use std::os::unix::fs::FileTypeExt;
        std::fs::metadata("/dev/stdin").is_ok_and(|it| it.is_file() || it.file_type().is_fifo())
    }
    // A console and NUL have no metadata.
    #[cfg(windows)]
    {
        use std::os::windows::io::AsHandle;
        let handle = std::io::stdin().as_handle().try_clone_to_owned();
        handle.and_then(|handle| std::fs::File::from(handle).metadata()).is_ok()
    }
}
