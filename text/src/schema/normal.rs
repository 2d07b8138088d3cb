//! Rewrites a schema into a normal form that a grammar can enforce, and notes what is lost.
//!
//! In normal form a schema is `false`, a lone `$ref` into the root's array of `$defs`, a lone
//! `anyOf`, or plain keywords. So `allOf`, and whatever stands beside a `$ref` or an `anyOf`, has
//! been merged in. An object that declares properties takes no others, unless it says so.

use std::collections::{HashMap, HashSet};
use std::ptr;

use serde_json::{Value, json};

use super::expansion::{MAX_EXPANDED_BYTES, NODE_BYTES, too_large};
use super::scalars::{self, Keywords, Trials};
use super::{Types, check, check_totals, children, finite};
use crate::TextError;

const APPLICATORS: [&str; 7] = [
    "properties",
    "required",
    "additionalProperties",
    "patternProperties",
    "items",
    "prefixItems",
    "additionalItems",
];
const UNSUPPORTED: [&str; 12] = [
    "not",
    "if",
    "contains",
    "uniqueItems",
    "propertyNames",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedItems",
    "unevaluatedProperties",
    "$dynamicRef",
    "$recursiveRef",
];
/// The most relaxations that are reported, as the JSON pointer to each takes a search of the schema.
const MAX_NOTES: usize = 16;

static NOTHING: Value = Value::Bool(false);

/// A schema in normal form.
pub(crate) struct Normal {
    pub schema: Value,
    /// Each keyword that was left out, with its place and the reason.
    pub relaxed: Vec<String>,
}

impl Normal {
    /// The schema of an answer, which must not be malformed.
    pub fn answer(schema: &Value) -> Result<Self, TextError> {
        Self::new(schema, None)
    }

    /// The parameters of a tool, which are an object. A malformed part is relaxed too.
    pub fn arguments(parameters: &Value) -> Result<Self, TextError> {
        let mut object = json!({"type": "object"});
        let is_composed = ["$ref", "allOf", "anyOf", "oneOf", "additionalProperties", "required"]
            .iter()
            .any(|keyword| parameters.get(keyword).is_some_and(|it| *it != json!([])));
        if parameters["properties"] == json!({}) && !is_composed {
            object["additionalProperties"] = false.into();
        }
        Self::new(parameters, Some(&object))
    }

    fn new(root: &Value, arguments: Option<&Value>) -> Result<Self, TextError> {
        check_totals(root)?;
        let mut builder = Builder { root, is_lenient: arguments.is_some(), ..Builder::default() };
        let mut schema = builder.all_of([root].into_iter().chain(arguments))?;
        let mut definitions = Vec::new();
        while let Some(terms) = builder.definitions.get(definitions.len()).cloned() {
            definitions.push(builder.resolve(terms)?);
        }
        finite::prune(&mut schema, &mut definitions);
        if schema == false {
            let fault = "no value fits it, as its keywords conflict or its `$ref`s never end";
            return Err(TextError::Schema(fault.into()));
        }
        if !definitions.is_empty() {
            schema["$defs"] = definitions.into();
        }
        check(&schema).map(|()| Self { schema, relaxed: builder.relaxed })
    }
}

/// One of the conditions that a value must meet together.
#[derive(Clone, Copy)]
struct Term<'a>(Kind, &'a Value);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Kind {
    /// A schema's plain keywords.
    Keywords,
    /// What a `$ref` leads to.
    Target,
    /// An array of alternatives.
    Union,
}

impl Term<'_> {
    fn identity(self) -> (Kind, *const Value) {
        (self.0, self.1)
    }
}

#[derive(Default)]
struct Builder<'a> {
    root: &'a Value,
    /// Whether a malformed part is relaxed, instead of being an error.
    is_lenient: bool,
    /// Terms that include a `$ref` become a definition, so that recursion ends.
    definitions: Vec<Vec<Term<'a>>>,
    indices: HashMap<Vec<(Kind, *const Value)>, usize>,
    trials: Trials,
    noted: HashSet<(*const Value, &'static str)>,
    relaxed: Vec<String>,
    bytes: usize,
}

type Built<T = Value> = Result<T, TextError>;

impl<'a> Builder<'a> {
    fn all_of(&mut self, schemas: impl IntoIterator<Item = &'a Value>) -> Built {
        let mut terms = Vec::new();
        schemas.into_iter().try_for_each(|schema| self.gather(schema, &mut terms))?;
        self.build(terms)
    }

    fn gather(&mut self, schema: &'a Value, terms: &mut Vec<Term<'a>>) -> Built<()> {
        self.count(NODE_BYTES)?;
        let keywords = match schema {
            Value::Object(keywords) => keywords,
            Value::Bool(true) => return Ok(()),
            Value::Bool(false) => {
                terms.push(Term(Kind::Keywords, schema));
                return Ok(());
            }
            _ => return self.malformed(schema, "", "is not a schema".into()),
        };
        for (keyword, value) in keywords {
            self.count(keyword.len())?;
            match keyword.as_str() {
                "$ref" => match value.as_str().and_then(|path| follow(self.root, path)) {
                    Some(target) => terms.push(Term(Kind::Target, target)),
                    None => self.malformed(schema, "$ref", format!("leads nowhere: {value}"))?,
                },
                "type" if Types::parse(value).is_none() => {
                    self.malformed(schema, "type", format!("is not a type: {value}"))?;
                }
                "allOf" => children(value).try_for_each(|member| self.gather(member, terms))?,
                "anyOf" | "oneOf" if value.is_array() => terms.push(Term(Kind::Union, value)),
                "not" if allows_all(value) => terms.push(Term(Kind::Keywords, &NOTHING)),
                // Properties keep the order in which they are written, among those of `allOf`.
                "type" if keywords.contains_key("properties") => {}
                plain if scalars::KEYWORDS.contains(&plain) || APPLICATORS.contains(&plain) => {
                    terms.push(Term(Kind::Keywords, schema));
                }
                other => {
                    let keyword = UNSUPPORTED.into_iter().find(|&keyword| keyword == other);
                    if let Some(keyword) = keyword.filter(|it| !changes_nothing(it, value)) {
                        self.relax(schema, keyword, "is not supported");
                    }
                }
            }
        }
        Ok(())
    }

    fn build(&mut self, mut terms: Vec<Term<'a>>) -> Built {
        self.count(size_of::<Term>() * terms.len())?;
        let mut seen = HashSet::new();
        terms.retain(|term| seen.insert(term.identity()));
        if terms.iter().any(|term| term.0 == Kind::Target) {
            let identity = terms.iter().map(|term| term.identity()).collect();
            let index = *self.indices.entry(identity).or_insert(self.definitions.len());
            self.definitions.extend((index == self.definitions.len()).then_some(terms));
            return Ok(json!({"$ref": format!("#/$defs/{index}")}));
        }
        let Some(at) = terms.iter().position(|term| term.0 == Kind::Union) else {
            return self.merge(&Vec::from_iter(terms.iter().map(|term| term.1)));
        };
        let mut options = Vec::new();
        for option in children(terms[at].1) {
            let mut option = self.replace(&terms, at, option)?;
            match option.get_mut("anyOf") {
                Some(Value::Array(nested)) => options.append(nested),
                _ => options.push(option),
            }
        }
        Ok(Keywords::from_iter([("anyOf".into(), options.into())]).into())
    }

    /// A definition's body: its terms, with the first `$ref` followed.
    fn resolve(&mut self, terms: Vec<Term<'a>>) -> Built {
        let at = terms.iter().position(|term| term.0 == Kind::Target);
        let at = at.expect("only terms with a `$ref` are defined");
        self.replace(&terms, at, terms[at].1)
    }

    fn replace(&mut self, terms: &[Term<'a>], at: usize, schema: &'a Value) -> Built {
        let mut replaced = terms[..at].to_vec();
        self.gather(schema, &mut replaced)?;
        replaced.extend(&terms[at + 1..]);
        self.build(replaced)
    }

    fn merge(&mut self, schemas: &[&'a Value]) -> Built {
        let mut merged = Keywords::new();
        for &schema in schemas {
            if *schema == false {
                return Ok(false.into());
            }
            let (kept, dropped) = self.trials.sift(schema);
            for (keyword, fault) in dropped {
                self.relax(schema, keyword, &format!("is not supported ({fault})"));
            }
            for (keyword, value) in kept {
                self.count(value.to_string().len())?;
                scalars::merge(&mut merged, keyword, value);
            }
        }
        let conflicts = |fault: String| fault.starts_with("Unsatisfiable");
        if schemas.len() > 1 && self.trials.fault(&merged).is_some_and(conflicts) {
            return Ok(false.into());
        }
        let types = merged.get("type").and_then(Types::parse).unwrap_or(Types::ALL);
        if types.has("object") {
            self.object(schemas, &mut merged)?;
        }
        if types.has("array") {
            self.array(schemas, &mut merged)?;
        }
        Ok(merged.into())
    }

    fn object(&mut self, schemas: &[&'a Value], merged: &mut Keywords) -> Built<()> {
        let keys = |keyword: &'static str| {
            let maps = schemas.iter().filter_map(move |schema| schema[keyword].as_object());
            distinct(maps.flat_map(|map| map.keys().map(String::as_str)))
        };
        let lists = schemas.iter().filter_map(|schema| schema["required"].as_array());
        let required = distinct(lists.flatten().filter_map(Value::as_str));
        let (declared, mut patterns) = (keys("properties"), keys("patternProperties"));
        let names = distinct(declared.iter().chain(&required).copied());

        let mut properties = Keywords::new();
        for &name in &names {
            self.count(name.len() + schemas.len())?;
            let governing = schemas.iter().filter_map(|schema| {
                let has_patterns = schema.get("patternProperties").is_some();
                let rest = schema.get("additionalProperties").filter(|_| !has_patterns);
                schema["properties"].get(name).or(rest)
            });
            properties.insert(name.into(), self.all_of(governing)?);
        }

        let mut rests =
            Vec::from_iter(schemas.iter().filter_map(|it| it.get("additionalProperties")));
        let bound = |keyword: &str| merged.get(keyword)?.as_u64().map(|count| count as usize);
        let (min, max) = (bound("minProperties").unwrap_or(0), bound("maxProperties"));
        let can_close = !declared.is_empty() && min <= names.len() && !merged.contains_key("enum");
        if rests.is_empty() && can_close {
            rests.push(&NOTHING);
        }
        if let Some(fault) = self.fault_of_patterns(&patterns) {
            self.relax_in(schemas, "patternProperties", &format!("is not supported ({fault})"));
            (patterns, rests) = Default::default();
        }
        let mut matched = Keywords::new();
        for pattern in patterns {
            self.count(pattern.len() + schemas.len())?;
            let governing = schemas.iter().filter_map(|it| it["patternProperties"].get(pattern));
            matched.insert(pattern.into(), self.all_of(governing)?);
        }
        let rest = (!rests.is_empty()).then(|| self.all_of(rests)).transpose()?;

        // Among optional properties, llguidance can count only to one.
        let is_closed = rest.as_ref().is_some_and(|rest| *rest == false) && matched.is_empty();
        let (optional, one_more) = (names.len() - required.len(), required.len() + 1);
        if optional > 0 && min > required.len() && !(is_closed && min == one_more) {
            self.relax_in(schemas, "minProperties", "is not supported beside optional properties");
            merged.shift_remove("minProperties");
        }
        if let Some(max) = max.filter(|&max| optional > 0 && !(is_closed && max == one_more)) {
            if !is_closed || max < names.len() {
                self.relax_in(
                    schemas,
                    "maxProperties",
                    "is not supported beside optional properties",
                );
            }
            merged.shift_remove("maxProperties");
        }

        if !properties.is_empty() {
            merged.extend([
                ("properties".into(), properties.into()),
                ("required".into(), required.into()),
            ]);
        }
        merged.extend((!matched.is_empty()).then(|| ("patternProperties".into(), matched.into())));
        merged.extend(rest.map(|rest| ("additionalProperties".into(), rest)));
        Ok(())
    }

    fn fault_of_patterns(&mut self, patterns: &[&str]) -> Option<String> {
        patterns.first()?;
        let patterns = Value::from_iter(patterns.iter().map(|&pattern| (pattern, true)));
        self.trials.fault(&Keywords::from_iter([("patternProperties".into(), patterns)]))
    }

    fn array(&mut self, schemas: &[&'a Value], merged: &mut Keywords) -> Built<()> {
        // Older drafts write `prefixItems` as `items`, and `items` as `additionalItems`.
        let split = |schema: &&'a Value| match schema["items"].as_array() {
            Some(prefix) => (&prefix[..], schema.get("additionalItems")),
            None => {
                let prefix = schema["prefixItems"].as_array().map_or(&[][..], Vec::as_slice);
                (prefix, schema.get("items"))
            }
        };
        let arrays = Vec::from_iter(schemas.iter().map(split));
        let mut items = Vec::new();
        for index in 0..arrays.iter().map(|(prefix, _)| prefix.len()).max().unwrap_or(0) {
            self.count(arrays.len())?;
            let governing = arrays.iter().filter_map(|(prefix, rest)| prefix.get(index).or(*rest));
            items.push(self.all_of(governing)?);
        }
        merged.extend((!items.is_empty()).then(|| ("prefixItems".into(), items.into())));
        if arrays.iter().any(|(_, rest)| rest.is_some()) {
            merged.insert("items".into(), self.all_of(arrays.iter().filter_map(|it| it.1))?);
        }
        Ok(())
    }

    fn count(&mut self, bytes: usize) -> Built<()> {
        self.bytes += bytes;
        if self.bytes > MAX_EXPANDED_BYTES { Err(too_large()) } else { Ok(()) }
    }

    fn malformed(&mut self, schema: &Value, keyword: &'static str, fault: String) -> Built<()> {
        if !self.is_lenient {
            return Err(TextError::Schema(self.describe(schema, keyword, &fault)));
        }
        self.relax(schema, keyword, &fault);
        Ok(())
    }

    /// Notes a keyword in whichever schemas have it.
    fn relax_in(&mut self, schemas: &[&Value], keyword: &'static str, fault: &str) {
        for schema in schemas.iter().filter(|schema| schema.get(keyword).is_some()) {
            self.relax(schema, keyword, fault);
        }
    }

    fn relax(&mut self, schema: &Value, keyword: &'static str, fault: &str) {
        if self.relaxed.len() < MAX_NOTES && self.noted.insert((schema, keyword)) {
            self.relaxed.push(self.describe(schema, keyword, fault));
        }
    }

    fn describe(&self, schema: &Value, keyword: &str, fault: &str) -> String {
        let subject = if keyword.is_empty() { "the value".into() } else { format!("`{keyword}`") };
        format!("{subject} at #{} {fault}", pointer_to(self.root, schema).unwrap_or_default())
    }
}

fn distinct<'a>(names: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let mut seen = HashSet::new();
    names.filter(|&name| seen.insert(name)).collect()
}

fn allows_all(schema: &Value) -> bool {
    *schema == true || *schema == json!({})
}

fn changes_nothing(keyword: &str, value: &Value) -> bool {
    match keyword {
        "uniqueItems" | "not" => *value == false,
        "propertyNames" => allows_all(value) || *value == json!({"type": "string"}),
        "if" | "contains" => false,
        _ => allows_all(value),
    }
}

/// What a `$ref` within the document leads to.
fn follow<'a>(root: &'a Value, reference: &str) -> Option<&'a Value> {
    let pointer = reference.strip_prefix('#')?;
    let decoded = percent_encoding::percent_decode_str(pointer).decode_utf8_lossy();
    root.pointer(if pointer == "/" { "" } else { pointer }).or_else(|| root.pointer(&decoded))
}

/// The JSON pointer to a value that lies within another.
fn pointer_to(within: &Value, sought: &Value) -> Option<String> {
    match within {
        _ if ptr::eq(within, sought) => Some(String::new()),
        Value::Array(items) => items.iter().enumerate().find_map(|(index, item)| {
            pointer_to(item, sought).map(|rest| format!("/{index}{rest}"))
        }),
        Value::Object(members) => members.iter().find_map(|(key, member)| {
            pointer_to(member, sought).map(|rest| format!("/{}{rest}", key.escape_debug()))
        }),
        _ => None,
    }
}
