//! The keywords that hold no subschema: which of them llguidance can enforce, and how they merge.

use std::collections::{HashMap, HashSet};

use llguidance::api::ParserLimits;
use llguidance::{GrammarBuilder, JsonCompileOptions};
use serde_json::{Map, Value, json};

use super::Types;

/// In the order in which they are kept, when not all can be.
pub(super) const KEYWORDS: [&str; 16] = [
    "type",
    "const",
    "enum",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
    "minLength",
    "maxLength",
    "format",
    "pattern",
    "minItems",
    "maxItems",
    "minProperties",
    "maxProperties",
];

/// Past either limit, keywords are taken on trust, and a fault shows when the grammar is compiled.
const MAX_TRIALS: usize = 1024;
const MAX_TRIAL_BYTES: usize = 8 << 10;
/// Where llguidance's message is cut, as it may quote a long value.
const MAX_FAULT_CHARS: usize = 200;

pub(super) type Keywords = Map<String, Value>;

/// Asks llguidance about small schemas, once for each.
#[derive(Default)]
pub(super) struct Trials(HashMap<String, Option<String>>);

impl Trials {
    /// Why a schema does not compile, if it does not.
    pub fn fault(&mut self, schema: &Keywords) -> Option<String> {
        let schema = Value::from(schema.clone());
        let text = schema.to_string();
        let is_spent = self.0.len() >= MAX_TRIALS && !self.0.contains_key(&text);
        if is_spent || text.len() > MAX_TRIAL_BYTES {
            return None;
        }
        let compile = || {
            let builder = GrammarBuilder::new(None, ParserLimits::default());
            let error = JsonCompileOptions::default().json_to_llg(builder, schema).err()?;
            // An error in a pattern quotes it first, and gives the cause last.
            let cause = error.root_cause().to_string();
            let line = cause.lines().last().unwrap_or_default();
            Some(line.trim_start_matches("error: ").chars().take(MAX_FAULT_CHARS).collect())
        };
        self.0.entry(text).or_insert_with(compile).clone()
    }

    /// A schema's keywords that can be enforced together, and each of the others with the reason.
    pub fn sift(&mut self, schema: &Value) -> (Keywords, Vec<(&'static str, String)>) {
        let given = KEYWORDS.into_iter().filter_map(|key| Some((key, valid(schema, key)?)));
        let given = Vec::from_iter(given);
        let all = Keywords::from_iter(given.iter().map(|(key, it)| ((*key).into(), it.clone())));
        if all.keys().all(|key| key == "type") || self.fault(&all).is_none() {
            return (all, Vec::new());
        }
        let (mut kept, mut dropped) = (Keywords::new(), Vec::new());
        for (keyword, value) in given {
            kept.insert(keyword.into(), value);
            if let Some(fault) = self.fault(&kept) {
                kept.shift_remove(keyword);
                dropped.push((keyword, fault));
            }
        }
        (kept, dropped)
    }
}

/// A keyword's value as JSON Schema 2020-12 writes it, unless it constrains nothing.
fn valid(schema: &Value, keyword: &str) -> Option<Value> {
    match (keyword, schema.get(keyword)?) {
        ("type", names) => Types::parse(names).map(Types::to_json),
        ("const", value) => Some(value.clone()),
        ("exclusiveMinimum", Value::Bool(true)) => schema.get("minimum").cloned(),
        ("exclusiveMaximum", Value::Bool(true)) => schema.get("maximum").cloned(),
        (_, Value::Null | Value::Bool(false)) => None,
        (_, value) => Some(value.clone()),
    }
}

/// Makes `merged` demand what `keyword` does too. A `const` becomes an `enum`.
pub(super) fn merge(merged: &mut Keywords, keyword: String, value: Value) {
    if keyword == "const" {
        return merge(merged, "enum".into(), Value::Array(vec![value]));
    }
    let Some(known) = merged.get_mut(&keyword) else {
        merged.insert(keyword, value);
        return;
    };
    match (keyword.as_str(), known) {
        (_, known) if *known == value => {}
        ("type", known) => {
            let [ours, theirs] = [&*known, &value].map(|it| Types::parse(it).unwrap_or_default());
            *known = (ours & theirs).to_json();
        }
        ("enum", Value::Array(literals)) => {
            let others: HashSet<&Value> = value.as_array().into_iter().flatten().collect();
            literals.retain(|literal| others.contains(literal));
        }
        ("pattern" | "format" | "multipleOf", _) => {
            if let Value::Array(rest) = merged.entry("allOf").or_insert(json!([])) {
                rest.push(json!({keyword: value}));
            }
        }
        (bound, known) => {
            let is_lower = bound.starts_with("min") || bound == "exclusiveMinimum";
            if (value.as_f64() > known.as_f64()) == is_lower {
                *known = value;
            }
        }
    }
}

/// A schema in normal form without its subschemas, for values of some `types`.
pub(crate) fn scalar_part(schema: &Value, types: Types) -> Value {
    let mut part = json!({"type": types.to_json()});
    for keyword in KEYWORDS[1..].iter().chain(&["allOf"]) {
        if let Some(value) = schema.get(keyword) {
            part[keyword] = value.clone();
        }
    }
    part
}
