//! Schemas, tools and templates as clients and model files have them.

use libtest_mimic::Trial;
use serde_json::{Value, json};
use whipcrack_core::gguf::Gguf;

use super::{ask, weather};
use crate::support::server::{CHAT, Server, TEXT};
use crate::support::{always, assert_has, chat_file, gguf_file};

pub fn trials() -> Vec<Trial> {
    vec![
        always("serve::schemas_are_relaxed_unless_strict", schemas_are_relaxed_unless_strict),
        always("serve::calls_are_in_the_templates_format", calls_are_in_the_templates_format),
        always("serve::odd_templates", odd_templates),
    ]
}

fn with_template(source: &str) -> Server {
    let mut model = Gguf::open(chat_file().path()).unwrap();
    model.metadata.insert("tokenizer.chat_template", source);
    let file = gguf_file(&model.metadata, model.tensors());
    Server::on(file.path(), "")
}

fn schemas_are_relaxed_unless_strict() {
    // Without `<`, the model cannot think.
    let server = Server::tiny("-l 63-inf");
    let answer = |schema: &Value, strict: bool| {
        let format = json!({"name": "n", "schema": schema, "strict": strict});
        let format = json!({"type": "json_schema", "json_schema": format});
        server.try_post(CHAT, &ask(json!({"response_format": format, "max_tokens": 200})))
    };
    let amount = json!({"enum": ["1"], "pattern": "^(?!$)"});
    let schema = json!({"type": "object", "properties": {"a": amount}, "required": ["a"]});
    for _ in 0..2 {
        let (_, body) = answer(&schema, false);
        let text = body["choices"][0]["message"]["content"].as_str().unwrap();
        assert_eq!(text.parse::<Value>().unwrap(), json!({"a": "1"}));
    }
    let cycle = json!({"allOf": [{"$ref": "#/$defs/a"}], "$defs": {"a": {"$ref": "#/$defs/a"}}});
    for ((status, body), cause) in [
        (answer(&schema, true), "`pattern` at #/properties/a is not supported"),
        (answer(&cycle, false), "no value fits it"),
    ] {
        assert_eq!(status, 400, "{body}");
        assert_has(&body.to_string(), cause);
    }

    let parameters = json!({"properties": {"all": {"items": {"$ref": "#/$defs/missing"}}}});
    let find = json!({"type": "function", "function": {"name": "find", "parameters": parameters}});
    let body = ask(json!({"tools": [weather(), find], "max_tokens": 1}));
    server.post(CHAT, &body);
    let log = server.later_log();
    assert_eq!(log.matches("`pattern` at #/properties/a").count(), 1, "{log}");
    assert_has(&log, "the tool `find` is relaxed: `$ref` at #/properties/all/items leads nowhere");
}

fn calls_are_in_the_templates_format() {
    let server = with_template(
        "{{ tools | tojson }}{% for m in messages %}{{ m.role }}:{{ m.content }}\
         {% for c in m.tool_calls %}<tool_call>{{ c.function.name }}\
         {% for k, v in c.function.arguments | items %}<arg_key>{{ k }}</arg_key>\
         <arg_value>{{ v if v is string else v | tojson }}</arg_value>{% endfor %}</tool_call>\
         {% endfor %};{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}",
    );
    let properties = json!({"digits": {"enum": ["7"]}, "number": {"enum": [7]}});
    let parameters = json!({"properties": properties, "required": ["digits", "number"]});
    let tool = json!({"type": "function", "function": {"name": "f", "parameters": parameters}});
    let fields = json!({"tools": [tool], "tool_choice": "required", "parallel_tool_calls": false, "max_tokens": 200});
    let body = server.post(CHAT, &ask(fields));
    let arguments = &body["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"];
    let arguments: Value = arguments.as_str().unwrap().parse().unwrap();
    assert_eq!(arguments, json!({"digits": "7", "number": 7}));
    assert!(!server.log.contains("unknown"), "{}", server.log);
}

fn odd_templates() {
    let users = json!([{"role": "user", "content": "a"}, {"role": "user", "content": "b"}]);
    let server = with_template(
        "{{ tools or '' }}{% for m in messages %}{% if (m.role == 'user') != loop.index is odd %}\
         {{ raise_exception('Roles must alternate') }}{% endif %}[{{ m.content }}]{% endfor %}",
    );
    assert_has(&server.log, "format is unknown");
    assert_eq!(server.post("/apply-template", &json!({"messages": users}))["prompt"], "[a\n\nb]");

    let named = with_template("mistral-v7-tekken").post("/apply-template", &ask(json!({})));
    assert_eq!(named["prompt"], "[INST]hi[/INST]");
    let server = with_template("vicuna");
    let (status, body) = server.try_post(CHAT, &ask(json!({})));
    assert_eq!(status, 400);
    assert_has(&body.to_string(), "--chat-template-file");
    server.post(TEXT, &ask(json!({"prompt": "hi"})));
}
