//! JSON as text, for log-probabilities. As a `Value` they would take over ten times the room.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

pub(crate) type Raw = Box<RawValue>;

pub(crate) fn raw(json: &impl Serialize) -> Raw {
    to_raw_value(json).expect("its keys are strings")
}

/// An object with one more field.
pub(crate) fn with(object: &Value, key: &str, value: &impl Serialize) -> Raw {
    #[derive(Serialize)]
    struct Joined<'a, T> {
        #[serde(flatten)]
        object: &'a Value,
        #[serde(flatten)]
        more: BTreeMap<&'a str, T>,
    }
    raw(&Joined { object, more: [(key, value)].into() })
}
