//! In every format, the template, the grammar and the parser agree.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::templates::{CALLS, speaking, writing};
use super::turn::{allows, deltas, history, prompt, tool, with_tools};
use super::*;
use crate::thinking::harmony;
use crate::{Call, Chat, ChatTemplate, Delta, Message, Part, Reply, ToolChoice, ToolFormat, adapt};

fn calling(parameters: Value) -> Chat {
    let tools = vec![tool("f", parameters), tool("f_too", json!({"properties": {}}))];
    Chat { tools, tool_choice: ToolChoice::Required, ..Chat::new(vec![Message::user("QUESTION")]) }
}

/// How a template writes calls, from the first one's opener to the end of the conversation.
fn written(template: &ChatTemplate, chat: &Chat, calls: &[(&str, Value)]) -> String {
    let call = |(name, arguments): &(&str, Value)| Call {
        id: "call".into(),
        name: (*name).into(),
        arguments: arguments.to_string(),
    };
    let reply = Message { calls: calls.iter().map(call).collect(), ..Message::assistant("") };
    let support = template.support();
    let messages = adapt::to_json(&[&chat.messages[..], &[reply]].concat(), support);
    let tools = Vec::from_iter(chat.tools.iter().map(|tool| tool.to_json()));
    let context = json!({"messages": messages, "tools": tools, "add_generation_prompt": false});
    let text = template.render_probe(context.as_object().unwrap()).unwrap();
    let (_, text) = text.rsplit_once("QUESTION").unwrap();
    let start = support.format.openers.iter().filter_map(|opener| text.find(opener)).min();
    let text = &text[start.unwrap()..];
    text.strip_prefix(harmony::ROLE).unwrap_or(text).into()
}

/// Whether the grammar allows a template's own calls. If it does, they must parse back, whole
/// and cut at every byte.
fn round_trips(template: &ChatTemplate, chat: &Chat, calls: &[(&str, Value)]) -> bool {
    let tokenizer = load(&bpe("qwen2"));
    let turn = template.turn(&tokenizer, chat).unwrap();
    let closer = crate::thinking::Splitter::after(&turn.prompt, &tokenizer).closer();
    let text = closer.unwrap_or_default().to_owned() + &written(template, chat, calls);

    // The template's end of the turn is where the grammar stops.
    let (mut grammar, mut end) = (turn.grammar.clone().unwrap(), 0);
    for (index, byte) in text.bytes().enumerate() {
        if !grammar.follow(byte.into()).unwrap() {
            break;
        }
        end = if grammar.follow(END).unwrap() { index + 1 } else { end };
    }
    let read = |size: usize| {
        let (mut reply, mut reader) =
            (Reply::to(&turn.prompt, &tokenizer, &[]), turn.calls.clone());
        let mut read = Vec::<(String, String)>::new();
        for bytes in text.as_bytes()[..end].chunks(size) {
            let answer = String::from_iter(bytes.iter().map(|&it| reply.push(it.into()).answer));
            for part in reader.push(&answer) {
                match part {
                    Part::Call(name) => read.push((name, String::new())),
                    Part::Arguments(json) => read.last_mut().unwrap().1 += &json,
                    Part::Text(more) => panic!("{more:?} leaks from {text:?}"),
                }
            }
        }
        read
    };
    let whole = read(text.len());
    if whole.len() < calls.len() {
        return false;
    }
    let parsed = whole.iter().map(|(name, json)| (name.as_str(), json.parse().unwrap()));
    assert_eq!(Vec::from_iter(parsed), calls, "{text}");
    assert_eq!(read(1), whole, "{text}");
    true
}

/// With arguments of every type, out of order, and with strings that look like other things.
fn assert_agrees(template: &ChatTemplate) {
    let typed = |name: &str| json!({"type": name, "description": "One."});
    let chat = calling(json!({"type": "object", "required": ["code"], "properties": {
        "digits": typed("string"), "count": typed("integer"), "flag": typed("boolean"),
        "code": typed("string"), "ratio": typed("number"), "empty": typed("string"),
        "edits": {"type": "array", "description": "Some.", "items": {"type": "object",
            "properties": {"old": typed("string"), "at": typed("integer")}}},
    }}));
    let arguments = json!({
        "ratio": -1.5, "code": "  if a<b {\n\t\"Ø🦀\\n\" </tool_call> }\n", "flag": false,
        "edits": [{"at": 1, "old": "</parameter></arg_value>]}"}, {}], "empty": "", "count": 7,
        "digits": "007",
    });
    let calls = [("f", arguments), ("f_too", json!({})), ("f", json!({"code": "true"}))];
    for call in calls.chunks(1) {
        assert!(round_trips(template, &chat, call), "{}", written(template, &chat, call));
    }
    if template.support().is_parallel {
        assert!(round_trips(template, &chat, &calls), "{}", written(template, &chat, &calls));
    }
}

fn compiled(format: &str) -> ChatTemplate {
    ChatTemplate::compile(&speaking(format)).unwrap()
}

#[test]
fn each_format_is_recognized_and_parses_back() {
    for (name, _) in CALLS {
        let template = compiled(name);
        assert_eq!(template.tool_format(), ToolFormat::Native(name));
        assert_eq!(template.support().is_parallel, !["Llama", "Harmony"].contains(&name));
        assert_agrees(&template);
    }
}

#[test]
#[ignore = "needs a folder of real templates in WHIP_TEMPLATES"]
fn real_templates_parse_back_or_are_unknown() {
    let mut formats = BTreeMap::<String, Vec<String>>::new();
    for entry in std::fs::read_dir(std::env::var("WHIP_TEMPLATES").unwrap()).unwrap() {
        let path = entry.unwrap().path();
        if path.extension().is_some_and(|extension| extension == "jinja") {
            let name = path.file_stem().unwrap().display().to_string();
            let template = ChatTemplate::compile(&crate::read_text(&path).unwrap());
            let template = template.unwrap_or_else(|error| panic!("{name}: {error}"));
            if template.support().lists_tools() {
                println!("checking {name}");
                assert_agrees(&template);
            }
            formats.entry(format!("{:?}", template.tool_format())).or_default().push(name);
        }
    }
    assert!(!formats.is_empty());
    formats.iter().for_each(|(format, names)| println!("{} {format}: {names:?}", names.len()));
}

#[test]
fn a_format_that_only_looks_familiar_is_unknown_and_hermes_is_taught() {
    for calls in [
        "EACH<tool_call>NAME(JSON)</tool_call>DONE",
        "<calls>EACH<tool_call>\n{{ c.function | tojson }}\n</tool_call>DONE</calls>",
        "EACH<tool_call>\n{{ c.function | tojson }}\n</call>DONE",
        "EACH<tool_call>\n{{ c.function }}\n</tool_call>DONE",
        "{# ipython #}EACH>>>NAME\nJSONDONE",
        "{{ raise_exception('no calls') }}",
    ] {
        let source = &writing(calls, "@");
        assert_eq!(ChatTemplate::compile(source).unwrap().tool_format(), ToolFormat::Unknown);
        let text = prompt(source, &history());
        assert!(text.starts_with("null@systemYou can call"), "{text}");
        let call = "<tool_call>\n{\"name\": \"get_time\", \"arguments\": {}}\n</tool_call>";
        assert!(text.contains(call) && allows(source, &history(), call), "{text}");
    }
    let mentions = ChatTemplate::compile("{# tools <tool_call> #}{{ messages[0].content }}");
    assert_eq!(mentions.unwrap().tool_format(), ToolFormat::Absent);
}

#[test]
fn granite_3_is_given_its_calls_as_text() {
    let source = &format!("{{% if tools %}}Use <|tool_call|>.{{% endif %}}{}", writing("", "@"));
    let template = ChatTemplate::compile(source).unwrap();
    assert_eq!(template.tool_format(), ToolFormat::Native("Granite"));
    assert_agrees(&template);
}

#[test]
fn arguments_are_bound_to_the_schema_in_every_notation() {
    let chat = calling(json!({"required": ["id"], "$defs": {"tree": {
        "type": "object", "properties": {"kids": {"items": {"$ref": "#/$defs/tree"}, "maxItems": 1}},
    }}, "properties": {
        "id": {"type": "integer", "minimum": 1},
        "unit": {"anyOf": [{"enum": ["C", "F"]}, {"type": "null"}]},
        "tag": {"type": "string", "pattern": "^[a-z]+$", "maxLength": 3},
        "word": {"type": "string", "pattern": "b", "minLength": 2},
        "day": {"type": "string", "format": "date"},
        "size": {"type": ["string", "integer"]},
        "pair": {"type": "array", "prefixItems": [{"const": 1}, {"type": "string"}], "items": false},
        "map": {"type": "object", "additionalProperties": {"type": "boolean"}},
        "tree": {"$ref": "#/$defs/tree"},
    }}));
    let cases = json!([
        ["unit", "F", "K"],
        ["unit", null, 1],
        ["tag", "abc", "abcd"],
        ["tag", "a", "A"],
        ["word", "a\nb", "aa"],
        ["day", "2024-02-29", "2023-02-30"],
        ["size", 12, null],
        ["size", "1.5", null],
        ["pair", [1, "a"], [1, "a", 2]],
        ["map", {"a b": true}, {"a": 1}],
        ["tree", {"kids": [{"kids": []}]}, {"kids": [{}, {}]}],
        ["tree", {}, {"other": 1}],
        ["id", 5, 0],
    ]);
    for template in ["Hermes", "Gemma", "Qwen XML", "GLM"].map(compiled) {
        let passes = |arguments: Value| round_trips(&template, &chat, &[("f", arguments)]);
        for case in cases.as_array().unwrap() {
            let key = case[0].as_str().unwrap();
            assert!(passes(json!({"id": 1, key: case[1]})), "{case}");
            assert!(case[2].is_null() || !passes(json!({"id": 1, key: case[2]})), "{case}");
        }
        assert!(!passes(json!({"tag": "a"})) && !passes(json!({"id": 1, "other": 1})));
    }
}

#[test]
fn no_argument_comes_twice_however_many_there_are() {
    let properties = Value::from_iter((0..500).map(|n| (format!("p{n}"), json!({}))));
    let chat = calling(json!({"properties": properties, "required": ["p400"]}));
    let call = |keys: &[usize]| {
        let members = Vec::from_iter(keys.iter().map(|n| format!("p{n}:1"))).join(",");
        allows(&speaking("Gemma"), &chat, &format!("<|tool_call>call:f{{{members}}}<tool_call|>"))
    };
    assert_eq!([&[499, 3, 400, 0][..], &[3, 400, 3], &[3]].map(call), [true, false, false]);
}

#[test]
fn calls_and_results_are_where_each_family_looks_for_them() {
    let shown = |format: &str| {
        let mut chat = history();
        chat.messages[1].thought = "hm".into();
        prompt(&speaking(format), &chat).split_once("@userhi§").map(|(_, rest)| rest.to_owned())
    };
    let expected = r#"@assistant{"name": "get", "parameters": {"malformed": "{\"city\": \"Ro"}}§@tool<|im_end|>(get 1)§@assistant{"name": "get_time", "parameters": {}}§@toolnoon(get_time 2)§@assistant"#;
    assert_eq!(shown("Llama").unwrap(), expected);
    assert!(shown("Gemma").unwrap().ends_with("(get_time=noon)(get=<|im_end|>)§@assistant"));
    let mistral = shown("Mistral").unwrap();
    let (id, _) = mistral.split_once("get_time[CALL_ID]").unwrap().1.split_once('[').unwrap();
    assert!(id.len() == 9 && mistral.contains(&format!("noon(get_time {id})")), "{mistral}");
}

/// Gemma's markers, and Harmony's, as control tokens.
fn with_markers(markers: &[&str]) -> Tokenizer {
    let mut metadata = bpe("qwen2");
    let mut tokens = metadata.get::<&[String]>("tokenizer.ggml.tokens").unwrap().to_vec();
    let mut types = metadata.get::<&[i32]>("tokenizer.ggml.token_type").unwrap().to_vec();
    tokens.extend(markers.iter().map(|&marker| marker.to_owned()));
    types.resize(tokens.len(), 3);
    metadata.insert("tokenizer.ggml.tokens", tokens);
    metadata.insert("tokenizer.ggml.token_type", types);
    load(&metadata)
}

/// What a reply reads as, if the grammar allows it.
fn heard(format: &str, tokenizer: &Tokenizer, chat: &Chat, reply: &str) -> Option<String> {
    let mut turn = compiled(format).turn(tokenizer, chat).unwrap();
    let tokens = [tokenizer.encode(reply), vec![END]].concat();
    let grammar = turn.grammar.as_mut();
    grammar.is_none_or(|it| tokens.iter().all(|&token| it.follow(token).unwrap())).then_some(())?;
    let show = |delta: Delta| match delta {
        Delta::Thought(text) => format!("({text})"),
        Delta::Call(name) => format!("<{name}>"),
        Delta::Text(text) | Delta::Arguments(text) => text,
    };
    Some(deltas(&turn, tokenizer, &tokens).into_iter().map(show).collect())
}

#[test]
fn gemma_may_call_within_its_thinking_and_think_after_its_answer() {
    let tokenizer = with_markers(&["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"]);
    let call = "<|tool_call>call:get{city:<|\"|><channel|><|\"|>}<tool_call|>";
    let heard = |chat: &Chat, reply: &str| heard("Gemma", &tokenizer, chat, reply);
    let required = Chat { tool_choice: ToolChoice::Required, ..with_tools() };
    let read = r#"(hm)<get>{"city":"<channel|>"}"#;
    assert_eq!(heard(&with_tools(), &format!("<|channel>thought\nhm{call}")).unwrap(), read);
    assert_eq!(heard(&required, "<|channel>thought\nhm<|tool_call>call:put{}<tool_call|>"), None);
    for chat in [with_tools(), Chat::new(Vec::new())] {
        for (reply, read) in [
            ("Yes.<|channel>thought\n<channel|>", "Yes."),
            ("<|channel>thought\nhm<channel|><|channel>thought\n<channel|>Yes.", "(hm)Yes."),
            ("a < b<channel|>", "a < b"),
            ("a<|channel>thought\nhm<channel|> b<|channel>", "a(hm) b"),
        ] {
            assert_eq!(heard(&chat, reply).unwrap(), read);
        }
    }
}

#[test]
fn harmony_s_channels_are_thinking_text_and_calls() {
    let markers =
        ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|call|>", "<|constrain|>"];
    let tokenizer = with_markers(&markers);
    let heard = |chat: &Chat, reply: &str| heard("Harmony", &tokenizer, chat, reply);
    let next = "<|end|><|start|>assistant";
    let thought = format!("<|channel|>analysis<|message|>hm{next}");
    let call = "<|channel|>commentary to=functions.get_time <|constrain|>json<|message|>{}<|call|>";
    let answer = |text: &str| format!("{thought}<|channel|>final<|message|>{text}");
    let announced = format!("{thought}<|channel|>commentary<|message|>Wait.{next}{call}");
    assert_eq!(heard(&with_tools(), &announced).unwrap(), "(hm)Wait.<get_time>{}");
    assert_eq!(heard(&with_tools(), &announced.replace("get_time", "put")), None);
    assert_eq!(heard(&with_tools(), &answer(&format!("a{next}{call}"))), None);
    let required = Chat { tool_choice: ToolChoice::Required, ..with_tools() };
    assert_eq!(heard(&required, &answer("No.")), None);

    let plain = Chat::new(vec![Message::user("hi")]);
    for chat in [&plain, &with_tools()] {
        assert_eq!(heard(chat, &answer("a to=functions.b <")).unwrap(), "(hm)a to=functions.b <");
    }
    let headless = "<|channel|>analysis<|message|>hm<|end|>\nIt is.";
    assert_eq!(heard(&plain, headless).unwrap(), "(hm)It is.");
    let json = Chat { schema: Some(json!({"const": 1})), ..plain.clone() };
    assert_eq!(["1", "2"].map(|it| heard(&json, &answer(it))), [Some("(hm)1".into()), None]);
    let brief =
        |budget| heard(&Chat { thinking_budget: Some(budget), ..plain.clone() }, &answer("a"));
    assert_eq!([2, 1].map(brief), [Some("(hm)a".into()), None]);
    let messages = vec![Message { thought: "hm".into(), ..Message::assistant("It") }];
    let continued = Chat { continues: true, messages, ..with_tools() };
    assert!(prompt(&speaking("Harmony"), &continued).ends_with(&answer("It")));
    assert_eq!(heard(&continued, " is").unwrap(), " is");

    let mut chat = history();
    (chat.messages[1].thought, chat.messages[1].content) = ("hm".into(), "Wait.".into());
    assert!(prompt(&speaking("Harmony"), &chat).contains("assistanthm to=functions.get<"));
}

#[test]
fn a_call_within_thinking_is_not_constrained() {
    let reply = "\n<think>or <tool_call> x</think>No.";
    assert_eq!(
        heard("GLM", &load(&bpe("qwen2")), &with_tools(), reply).unwrap(),
        "(or <tool_call> x)No."
    );
}
