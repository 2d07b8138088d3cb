//! The latest responses, for later requests to refer to.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use serde_json::Value;

use crate::server::locked;

const MAX_RESPONSES: usize = 1024;
const MAX_BYTES: usize = 64 << 20;

/// Oldest first. Each has its whole conversation, so none depends on another that may be dropped.
#[derive(Default)]
pub(crate) struct Store(Mutex<VecDeque<Arc<Stored>>>);

/// JSON is kept as text, which is smaller and has a known size.
struct Stored {
    id: String,
    output_ids: Vec<String>,
    /// The items that it answers.
    input: String,
    response: String,
}

impl Store {
    pub fn insert(&self, input: Vec<Value>, response: &Value) {
        let id = |object: &Value| object["id"].as_str().unwrap_or_default().to_owned();
        let stored = Stored {
            id: id(response),
            output_ids: response["output"].as_array().into_iter().flatten().map(id).collect(),
            input: Value::Array(input).to_string(),
            response: response.to_string(),
        };
        if stored.bytes() > MAX_BYTES {
            return;
        }
        let mut all = locked(&self.0);
        all.push_back(stored.into());
        let mut bytes: usize = all.iter().map(|stored| stored.bytes()).sum();
        while bytes > MAX_BYTES || all.len() > MAX_RESPONSES {
            bytes -= all.pop_front().map_or(0, |oldest| oldest.bytes());
        }
    }

    /// Whether there was one to remove.
    pub fn remove(&self, id: &str) -> bool {
        let mut all = locked(&self.0);
        all.iter().position(|stored| stored.id == id).and_then(|index| all.remove(index)).is_some()
    }

    pub fn response(&self, id: &str) -> Option<Value> {
        self.find(|stored| stored.id == id)?.response.parse().ok()
    }

    /// The items up to a response, and its own.
    pub fn conversation(&self, id: &str) -> Option<Vec<Value>> {
        let stored = self.find(|stored| stored.id == id)?;
        let mut items: Vec<Value> = serde_json::from_str(&stored.input).ok()?;
        items.extend(stored.output()?);
        Some(items)
    }

    /// An item of any response's output.
    pub fn item(&self, id: &str) -> Option<Value> {
        let stored = self.find(|stored| stored.output_ids.iter().any(|own| own == id))?;
        stored.output()?.into_iter().find(|item| item["id"] == id)
    }

    fn find(&self, is_it: impl Fn(&Stored) -> bool) -> Option<Arc<Stored>> {
        locked(&self.0).iter().rev().find(|stored| is_it(stored)).cloned()
    }
}

impl Stored {
    fn bytes(&self) -> usize {
        self.input.len() + self.response.len()
    }

    fn output(&self) -> Option<Vec<Value>> {
        serde_json::from_value(self.response.parse::<Value>().ok()?["output"].take()).ok()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_oldest_make_room() {
        let store = Store::default();
        let insert = |id: usize, bytes: usize| {
            store.insert(vec!["a".repeat(bytes).into()], &json!({"id": id.to_string()}));
        };
        let has = |id: usize| store.response(&id.to_string()).is_some();
        (0..=MAX_RESPONSES).for_each(|id| insert(id, 0));
        assert_eq!([0, 1, MAX_RESPONSES].map(has), [false, true, true]);
        (0..3).for_each(|n| insert(2000 + n, MAX_BYTES / 3));
        insert(3000, MAX_BYTES);
        assert_eq!([1, 2000, 2001, 2002, 3000].map(has), [false, false, true, true, false]);
    }
}
