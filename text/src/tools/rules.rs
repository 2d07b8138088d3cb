//! From a tool's schema to Lark rules for its arguments, in a format's notation.
//!
//! llguidance compiles schemas too, but only to JSON, and with an object's keys in the schema's
//! order, so that a model which skips an optional argument cannot come back to it. Here keys come
//! in any order: a rule's parameter has a bit for each key that has been written. Numbers and
//! JSON's strings are still llguidance's.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};

use super::format::{Format, Notation, QUOTE, Tags};
use super::reader::Signature;
use super::{Tool, strings};
use crate::TextError;
use crate::grammar::{JSON_WHITESPACE, json_rule, literal, one_of};
use crate::schema::{self, Normal, Types};

/// The bits of a rule's parameter. Keys beyond so many may repeat.
const TRACKED_KEYS: usize = 64;

const JSON_KEY: &str = r#"
KEY: /([^"\\\x00-\x1F]|\\["\\nrt])*/
"#;
const GEMMA_PUNCTUATION: &str = r#"
SPACE: ""
KEY: /[^:,{}\[\]<"\s][^:,{}\[\]<"]*/
"#;
const PUNCTUATION: &str = r#"
OPEN_OBJECT: "{" SPACE
CLOSE_OBJECT: SPACE "}"
OPEN_ARRAY: "[" SPACE
CLOSE_ARRAY: SPACE "]"
COMMA: SPACE "," SPACE
COLON: SPACE ":" SPACE
TAGGED_KEY: /[^<>"\n]+/
"#;
const EMPTY: &str = "\"\"";

/// One tool's part of a turn's grammar.
pub(crate) struct ToolRules {
    name: String,
    /// The rule for its arguments.
    start: String,
    lark: String,
    pub signature: Signature,
    /// What of its schema is not enforced.
    pub relaxed: Vec<String>,
}

impl ToolRules {
    /// The rules' names have the tool's `index`.
    pub fn new(format: &Format, index: usize, tool: &Tool) -> Result<Self, TextError> {
        let Normal { schema, relaxed } = Normal::arguments(&tool.parameters)?;
        let name = tool.name.clone();
        let (start, lark, signature) = Default::default();
        let mut compiler = Compiler {
            root: &schema,
            notation: format.notation,
            index,
            count: 0,
            known: HashMap::new(),
            pending: Vec::new(),
            rules: Self { name, start, lark, signature, relaxed },
        };
        compiler.rules.start = match format.notation {
            Notation::Tags(tags) => compiler.tagged_arguments(tags)?,
            _ => compiler.value(&schema, "")?,
        };
        while let Some((name, definition, key)) = compiler.pending.pop() {
            let body = compiler.value(definition, key)?;
            compiler.rules.lark += &format!("{name}: {body}\n");
        }
        Ok(compiler.rules)
    }

    pub fn relaxing(self, relaxed: Vec<String>) -> Self {
        Self { relaxed, ..self }
    }

    /// The terminal `OPENER`, and the rule `calls` for all that follows the first one.
    pub fn join(format: &Format, tools: &[Self], is_parallel: bool) -> String {
        let Format { openers, before_name, after_name, separators, closers, .. } = *format;
        let [opener, before_name, after_name, closer] =
            [openers, before_name, after_name, closers].map(spelled);
        let calls = match (is_parallel, separators) {
            (false, _) => format!("{before_name} call {closer}"),
            (true, []) => {
                let call = format!("{before_name} call {closer}");
                format!("{call} (GAP? OPENER {call})* GAP?")
            }
            (true, _) => format!("{before_name} call (SEPARATOR call)* {closer}"),
        };
        let call = |tool: &Self| format!("{} {after_name} {}", literal(&tool.name), tool.start);
        let call = Vec::from_iter(tools.iter().map(call)).join(" | ");
        let mut lark = format!("OPENER: {opener}\ncalls: {calls}\ncall: {call}\n{PUNCTUATION}");
        if !separators.is_empty() {
            lark += &format!("SEPARATOR: {}\n", spelled(separators));
        }
        lark += &match format.notation {
            Notation::Gemma => GEMMA_PUNCTUATION.to_owned(),
            _ => format!("\nSPACE: /({JSON_WHITESPACE})?/{JSON_KEY}"),
        };
        lark.extend(tools.iter().map(|tool| &*tool.lark));
        lark
    }
}

/// Any of a fixed part's spellings, each one terminal.
fn spelled(spellings: &[&str]) -> String {
    let terminal = |spelling: &&str| match spelling.contains('#') {
        false => literal(spelling),
        true => {
            let piece = |c: char| match c {
                '#' => "[a-zA-Z0-9]".into(),
                _ => format!("\\x{{{:X}}}", u32::from(c)),
            };
            format!("/{}/", String::from_iter(spelling.chars().map(piece)))
        }
    };
    format!("({})", Vec::from_iter(spellings.iter().map(terminal)).join(" | "))
}

/// Its methods return a Lark expression. Their `key` is the nearest property's, for messages.
struct Compiler<'a> {
    root: &'a Value,
    notation: Notation,
    index: usize,
    count: usize,
    /// The rule for each schema, by its JSON.
    known: HashMap<String, String>,
    /// The definitions that have a name and no rule yet.
    pending: Vec<(String, &'a Value, &'a str)>,
    rules: ToolRules,
}

type Compiled = Result<String, TextError>;

impl<'a> Compiler<'a> {
    fn name(&mut self) -> String {
        self.count += 1;
        format!("tool{}_{}", self.index, self.count)
    }

    fn rule(&mut self, attribute: &str, body: &str) -> String {
        let name = self.name();
        self.rules.lark += &format!("{name}{attribute}: {body}\n");
        name
    }

    fn terminal(&mut self, body: &str) -> String {
        let name = self.name().to_uppercase();
        self.rules.lark += &format!("{name}: {body}\n");
        name
    }

    fn relax(&mut self, keyword: &str, key: &str) {
        let place = if key.is_empty() { "the arguments".into() } else { format!("{key:?}") };
        self.rules.relaxed.push(format!("`{keyword}` of {place} is not supported in a call"));
    }

    /// A value in JSON, or in Gemma's notation if that is the format's.
    fn value(&mut self, schema: &'a Value, key: &'a str) -> Compiled {
        let text = schema.to_string();
        if let Some(name) = self.known.get(&text) {
            return Ok(name.clone());
        }
        let name = self.name();
        self.known.insert(text, name.clone());
        if let Some(index) = schema::reference(schema) {
            self.pending.push((name.clone(), &self.root["$defs"][index], key));
            return Ok(name);
        }
        let options = match schema["anyOf"].as_array() {
            Some(options) => {
                options.iter().map(|option| self.value(option, key)).collect::<Result<_, _>>()?
            }
            None => self.typed(schema, Types::of(schema), key)?,
        };
        self.rules.lark += &format!("{name}: {}\n", choice(options, key)?);
        Ok(name)
    }

    /// The alternatives for a value of some of a schema's types.
    fn typed(
        &mut self,
        schema: &'a Value,
        types: Types,
        key: &'a str,
    ) -> Result<Vec<String>, TextError> {
        let (is_gemma, mut options) = (self.notation == Notation::Gemma, Vec::new());
        if let Some(literals) = schema["enum"].as_array() {
            let literals = literals.iter().filter(|literal| types.allows(literal));
            if !is_gemma {
                return Ok(Vec::from_iter(literals.take(1).map(|_| scalar_rule(schema, types))));
            }
            let written = Vec::from_iter(literals.filter_map(in_gemma_notation));
            let (strings, others): (Vec<_>, Vec<_>) =
                written.iter().map(String::as_str).partition(|text| text.starts_with(QUOTE));
            options.extend((!strings.is_empty()).then(|| self.rule("[lazy]", &one_of(&strings))));
            options.extend((!others.is_empty()).then(|| self.terminal(&one_of(&others))));
            return Ok(options);
        }

        let mut scalars = types.without("object").without("array");
        if is_gemma && types.has("string") {
            scalars = scalars.without("string");
            let string = self.string(schema, &[QUOTE], key);
            options.push(self.rule("[lazy]", &format!("{} {string}", literal(QUOTE))));
        }
        if is_gemma && types.has("null") {
            options.push(literal("None"));
        }
        if !scalars.is_empty() {
            options.push(scalar_rule(schema, scalars));
        }
        if types.has("array") {
            options.push(self.array(schema, key)?);
        }
        if types.has("object") {
            options.push(self.object(schema, None, key)?);
        }
        Ok(options)
    }

    fn string(&mut self, schema: &Value, closers: &'static [&str], key: &str) -> String {
        let mut relaxed = Vec::new();
        let string = strings::fitting(schema, closers, &mut relaxed);
        relaxed.into_iter().for_each(|keyword| self.relax(keyword, key));
        string
    }

    /// A tuple is written whole.
    fn array(&mut self, schema: &'a Value, key: &'a str) -> Compiled {
        let (min, max) = bounds(schema, "Items");
        let prefix = schema["prefixItems"].as_array().map_or(&[][..], Vec::as_slice);
        let tuple = prefix.iter().take_while(|item| **item != false).take(max);
        let tuple = tuple.map(|item| self.value(item, key)).collect::<Result<Vec<_>, _>>()?;
        let mut items = if tuple.is_empty() { EMPTY.into() } else { tuple.join(" COMMA ") };
        if tuple.len() == prefix.len() && tuple.len() < max && schema["items"] != false {
            let item = self.value(&schema["items"], key)?;
            items = match tuple.len() {
                0 => list(&item, "COMMA", min, max),
                len => items + &repeat(&format!("COMMA {item}"), min, max, len),
            };
        }
        Ok(format!("OPEN_ARRAY {items} CLOSE_ARRAY"))
    }

    /// With `tags`, the arguments of a call. Otherwise an object in braces.
    fn object(&mut self, schema: &'a Value, tags: Option<&Tags>, key: &'a str) -> Compiled {
        let [open, comma, close] =
            if tags.is_some() { [EMPTY; 3] } else { ["OPEN_OBJECT", "COMMA", "CLOSE_OBJECT"] };
        let required: HashSet<&str> =
            schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
        let mut properties = Vec::from_iter(schema["properties"].as_object().into_iter().flatten());
        properties.retain(|(_, value)| **value != false);
        properties.sort_by_key(|(name, _)| !required.contains(name.as_str()));
        let mut tracked = Vec::new();
        for (name, value) in properties {
            let key = self.declared_key(name, tags)?;
            tracked.push(format!("{key} {}", self.member(Some(name), value, tags, name)?));
        }
        let mut others = tracked.split_off(tracked.len().min(TRACKED_KEYS));
        others.extend(self.undeclared(schema, tags, key)?);
        let other = (!others.is_empty()).then(|| self.rule("", &others.join(" | ")));

        let (min, max) = bounds(schema, "Properties");
        if tracked.is_empty() {
            let members = other.map_or(EMPTY.into(), |other| list(&other, comma, min, max));
            return Ok(format!("{open} {members} {close}"));
        }
        for (keyword, is_relaxed) in [
            ("required", required.len() > TRACKED_KEYS),
            ("minProperties", min > required.len().max(1)),
            ("maxProperties", max < if other.is_some() { usize::MAX } else { tracked.len() }),
        ] {
            if is_relaxed {
                self.relax(keyword, key);
            }
        }

        let (member, rest) = (self.name(), self.name());
        let mut members = Vec::from_iter(other.iter().map(|other| format!("{other} {rest}::_")));
        members.extend(
            tracked.iter().enumerate().map(|(bit, member)| {
                format!("{member} {rest}::set_bit({bit}) %if bit_clear({bit})")
            }),
        );
        let has_more = match other {
            Some(_) => String::new(),
            None => format!("%if not(is_ones([0:{}]))", tracked.len()),
        };
        let may_close = match required.len().min(TRACKED_KEYS) {
            0 => String::new(),
            count => format!("%if is_ones([0:{count}])"),
        };
        self.rules.lark += &format!(
            "{member}::_: {}\n{rest}::_: {comma} {member}::_ {has_more} | {close} {may_close}\n",
            members.join(" | "),
        );
        let empty = if required.is_empty() && min == 0 { format!(" | {close}") } else { "".into() };
        Ok(format!("{open} ({member}::0x0{empty})"))
    }

    fn declared_key(&mut self, name: &str, tags: Option<&Tags>) -> Compiled {
        let written = match (tags, self.notation) {
            (Some(tags), _) => strings::can_precede(name, tags.after_key).then(|| name.into()),
            (None, Notation::Gemma) => gemma_key(name),
            (None, _) => Some(Value::from(name).to_string()),
        };
        let fault = || TextError::Schema(format!("the key {name:?} cannot be written in a call"));
        Ok(self.key(&literal(&written.ok_or_else(fault)?), tags))
    }

    fn key(&mut self, text: &str, tags: Option<&Tags>) -> String {
        self.terminal(&match tags {
            Some(tags) => format!("{} {text} {}", one_of(tags.before_key), one_of(tags.after_key)),
            None => format!("{text} COLON"),
        })
    }

    /// The members that `patternProperties` and `additionalProperties` allow.
    fn undeclared(
        &mut self,
        schema: &'a Value,
        tags: Option<&Tags>,
        key: &'a str,
    ) -> Result<Vec<String>, TextError> {
        let entries = |keyword: &str| schema[keyword].as_object().into_iter().flatten();
        let mut keys = if tags.is_some() { "TAGGED_KEY" } else { "KEY" }.to_owned();
        let declared = Vec::from_iter(entries("properties").map(|(name, _)| name.as_str()));
        if !declared.is_empty() {
            keys += &format!(" & ~{}", one_of(&declared));
        }
        let (mut members, mut unmatched) = (Vec::new(), keys.clone());
        for (pattern, value) in entries("patternProperties") {
            let pattern = strings::search(pattern);
            members.push((format!("{keys} & {pattern}"), value));
            unmatched += &format!(" & ~{pattern}");
        }
        members.push((unmatched, &schema["additionalProperties"]));
        members.retain(|(_, value)| **value != false);

        let is_quoted = tags.is_none() && self.notation != Notation::Gemma;
        let quote = if is_quoted { literal("\"") } else { String::new() };
        let member = |(keys, value)| {
            let keys = self.key(&format!("{quote} ({keys}) {quote}"), tags);
            Ok(format!("{keys} {}", self.member(None, value, tags, key)?))
        };
        members.into_iter().map(member).collect()
    }

    /// The value of the member that has this `name`, or of those that are not declared.
    fn member(
        &mut self,
        name: Option<&str>,
        schema: &'a Value,
        tags: Option<&Tags>,
        key: &'a str,
    ) -> Compiled {
        let Some(&Tags { after_value: closers, .. }) = tags else { return self.value(schema, key) };
        let mut options = Vec::new();
        for schema in schema::alternatives(self.root, schema) {
            let (types, literals) = (Types::of(schema), schema["enum"].as_array());
            *self.rules.signature.entry(name.map(String::from)).or_default() |= types;
            if let Some(literals) = literals.filter(|_| types.has("string")) {
                let texts = literals.iter().filter_map(Value::as_str);
                let texts = Vec::from_iter(texts.filter(|it| strings::can_precede(it, closers)));
                let string = format!("{} {}", one_of(&texts), one_of(closers));
                options.extend((!texts.is_empty()).then(|| self.rule("[lazy]", &string)));
            } else if types.has("string") {
                let string = self.string(schema, closers, key);
                options.push(self.rule("[lazy]", &string));
            }
            let mut others = self.typed(schema, types.without("string"), key)?;
            for (word, value) in
                [("True", json!(true)), ("False", json!(false)), ("None", json!(null))]
            {
                if types.allows(&value) && literals.is_none_or(|list| list.contains(&value)) {
                    others.push(literal(word));
                }
            }
            if !others.is_empty() {
                options.push(format!("({}) {}", others.join(" | "), one_of(closers)));
            }
        }
        Ok(self.rule("", &choice(options, key)?))
    }

    fn tagged_arguments(&mut self, tags: &Tags) -> Compiled {
        let objects = schema::alternatives(self.root, self.root).into_iter();
        let objects = objects.map(|object| self.object(object, Some(tags), ""));
        let body = choice(objects.collect::<Result<_, _>>()?, "")?;
        Ok(self.rule("", &body))
    }
}

/// Some templates write `é` as `\u00e9`, and so their models do.
fn scalar_rule(schema: &Value, types: Types) -> String {
    let mut scalar = schema::scalar_part(schema, types);
    scalar["x-guidance"] = json!({"json_allow_general_unicode_escapes": true});
    json_rule(scalar)
}

fn choice(options: Vec<String>, key: &str) -> Compiled {
    let fault = || TextError::Schema(format!("no value of {key:?} can be written in a call"));
    (!options.is_empty()).then(|| options.join(" | ")).ok_or_else(fault)
}

/// The least and the most items or properties.
fn bounds(schema: &Value, of: &str) -> (usize, usize) {
    let bound = |side: &str| schema[format!("{side}{of}")].as_u64()?.try_into().ok();
    (bound("min").unwrap_or(0), bound("max").unwrap_or(usize::MAX))
}

fn list(item: &str, comma: &str, min: usize, max: usize) -> String {
    let list = format!("{item}{}", repeat(&format!("{comma} {item}"), min, max, 1));
    match (min, max) {
        (_, 0) => EMPTY.into(),
        (0, _) => format!("({list})?"),
        _ => list,
    }
}

/// As many more as bring a count of `done` to between `min` and `max`.
fn repeat(item: &str, min: usize, max: usize, done: usize) -> String {
    // Lark's counts have 31 bits, and no reply is that long.
    match (min.saturating_sub(done), i32::try_from(max.saturating_sub(done))) {
        (_, Ok(0)) => String::new(),
        (min, Ok(max)) => format!(" ({item}){{{min},{max}}}"),
        (min, Err(_)) => format!(" ({item}){{{min},}}"),
    }
}

/// Nothing, if a string in the value has the quotation mark.
fn in_gemma_notation(value: &Value) -> Option<String> {
    let join = |items: Option<Vec<String>>| Some(items?.join(","));
    Some(match value {
        Value::String(text) if text.contains(QUOTE) => return None,
        Value::String(text) => format!("{QUOTE}{text}{QUOTE}"),
        Value::Array(items) => {
            format!("[{}]", join(items.iter().map(in_gemma_notation).collect())?)
        }
        Value::Object(members) => {
            let member = |(key, value): (&String, _)| {
                Some(format!("{}:{}", gemma_key(key)?, in_gemma_notation(value)?))
            };
            format!("{{{}}}", join(members.iter().map(member).collect())?)
        }
        scalar => scalar.to_string(),
    })
}

fn gemma_key(key: &str) -> Option<String> {
    let is_bare = key.starts_with(|c: char| !c.is_whitespace())
        && !key.contains([':', ',', '{', '}', '[', ']', '<', '"']);
    if is_bare { Some(key.into()) } else { in_gemma_notation(&key.into()) }
}
