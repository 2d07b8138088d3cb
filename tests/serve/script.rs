//! A server whose model recites thinking, calls and code.

use crate::support::reciting_file;
use crate::support::server::Server;

const SCRIPTS: [&[&str]; 5] = [
    // After a message that ends with `?`.
    &[
        "<0x3F>",
        "<think>",
        "Let me ",
        "look.",
        "</think>",
        "One moment.",
        "<tool_call>\n{\"name\": \"weather\", \"arguments\": {\"city\": ",
        "\"Paris\"}}\n</tool_call>",
    ],
    // After a tool's result, which ends with `>`.
    &["<0x3E>", "It is", " sunny", " today."],
    // After `!`.
    &[
        "<0x21>",
        "<tool_call>\n{\"name\": \"files.patch\", \"arguments\": {\"input\": \"+a\\n",
        "-b\"}}\n</tool_call>",
    ],
    &["<|fim_middle|>", "one\n  two", "\n  three\n four", "<|file_sep|>", "another file"],
    &["<|fim_prefix|>", "<|fim_suffix|>", "<|repo_name|>"],
];

pub fn scripted(flags: &str) -> Server {
    let file = reciting_file(&SCRIPTS);
    Server::on(file.path(), flags)
}
