//! In every dialect, any answer reads the same however it is cut, and a well-formed call gives
//! back its arguments.

#![no_main]

use std::sync::LazyLock;

use serde_json::{Value, json};
use whipcrack_core::gguf::Metadata;
use whipcrack_engine::{
    CallReader, Chat, ChatTemplate, Message, Part, Tokenizer, Tool, ToolChoice,
};

const QUOTE: &str = "<|\"|>";

/// What marks each dialect's template, and a call to `f` on either side of its one string.
const DIALECTS: [[&str; 3]; 3] = [
    ["<tool_call>", "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": ", "}}\n</tool_call>"],
    ["ipython tools", "{\"name\": \"f\", \"parameters\": {\"a\": ", "}}"],
    ["<|tool_call>", "<|tool_call>call:f{a:", "}<tool_call|>"],
];

/// For each dialect, the reader of a turn that may call and of one that must.
static READERS: LazyLock<[[CallReader; 2]; 3]> = LazyLock::new(|| {
    let bytes = (0..=255).map(|byte: u8| (format!("<0x{byte:02X}>"), 6));
    let special = ["<unk>", "<s>", "</s>"].map(|token| (token.to_owned(), 3));
    let (tokens, kinds): (Vec<String>, Vec<i32>) = special.into_iter().chain(bytes).unzip();
    let mut metadata = Metadata::default();
    metadata.insert("tokenizer.ggml.model", "llama");
    metadata.insert("tokenizer.ggml.scores", vec![0.0_f32; tokens.len()]);
    metadata.insert("tokenizer.ggml.tokens", tokens);
    metadata.insert("tokenizer.ggml.token_type", kinds);
    let tokenizer = Tokenizer::from_metadata(&metadata).unwrap();
    let mut chat = Chat::new(vec![Message::user("hi")]);
    chat.tools = vec![Tool { name: "f".into(), description: String::new(), parameters: json!({}) }];
    DIALECTS.map(|[mark, ..]| {
        let source = format!("{mark}{{{{ tools | tojson }}}}{{{{ messages | tojson }}}}");
        let template = ChatTemplate::compile(&source).unwrap();
        [ToolChoice::Auto, ToolChoice::Required].map(|choice| {
            chat.tool_choice = choice;
            template.turn(&tokenizer, &chat).unwrap().calls
        })
    })
});

fn read<'a>(reader: &CallReader, pieces: impl IntoIterator<Item = &'a str>) -> Vec<Part> {
    let (mut reader, mut joined) = (reader.clone(), Vec::new());
    let parts = Vec::from_iter(pieces.into_iter().flat_map(|piece| reader.push(piece)));
    for part in parts.into_iter().chain(reader.finish()) {
        match (joined.last_mut(), part) {
            (Some(Part::Text(last)), Part::Text(more))
            | (Some(Part::Arguments(last)), Part::Arguments(more)) => *last += &more,
            (_, part) => joined.push(part),
        }
    }
    joined
}

libfuzzer_sys::fuzz_target!(init: { LazyLock::force(&READERS); }, |bytes: &[u8]| {
    let [choice, cut, text @ ..] = bytes else { return };
    let (dialect, text) = (usize::from(choice / 2) % 3, &*String::from_utf8_lossy(text));
    let reader = &READERS[dialect][usize::from(choice % 2)];
    let whole = read(reader, [text]);
    let pieces = text.split_inclusive(|c: char| u32::from(c) % (1 + u32::from(*cut)) == 0);
    assert_eq!(read(reader, pieces), whole);
    if !whole.iter().any(|part| matches!(part, Part::Call(_))) && !text.contains(['<', '{']) {
        assert_eq!(whole, Vec::from_iter((!text.is_empty()).then(|| Part::Text(text.into()))));
    }

    // Gemma's strings have no escapes, and so cannot hold their own quotation mark.
    let [_, before, after] = DIALECTS[dialect];
    let text = text.split(QUOTE).next().unwrap();
    let string = if dialect == 2 { format!("{QUOTE}{text}{QUOTE}") } else { json!(text).to_string() };
    let parts = read(reader, [before, &string, after]);
    let [Part::Call(name), Part::Arguments(arguments)] = &parts[..] else { panic!("{parts:?}") };
    assert_eq!((&**name, arguments.parse::<Value>().unwrap()), ("f", json!({"a": text})));
});
