//! A graph that calls are being written into.

use std::cell::Cell;
use std::collections::HashMap;

use whipcrack_core::graph::{Builder, Element, Value};
use whipcrack_core::tensor::Tensor as Constant;
use whipcrack_models::forward::{Recurrent, state};

use super::Tensor;
use super::operators::Checked;

/// The operands of attention over a model's tokens.
pub(crate) struct Heads<'g> {
    pub queries: Value<'g>,
    pub keys: Value<'g>,
    pub values: Value<'g>,
    pub positions: Value<'g>,
    pub sinks: Option<Value<'g>>,
    pub scale: f32,
    pub window: Option<usize>,
}

type Attend<'g> = Box<dyn Fn(Heads<'g>) -> Checked<Value<'g>> + 'g>;

pub(crate) struct Scope<'g> {
    pub g: &'g Builder,
    /// Adds to a session's cache, and attends to it.
    pub(super) attend: Attend<'g>,
    /// A session's recurrent state, if the graph is a model's.
    pub(super) recurrent: Option<Recurrent<'g>>,
    /// How many calls have declared state of their own.
    recurrences: Cell<usize>,
    values: HashMap<u64, Value<'g>>,
    /// The address of the data behind each name.
    names: HashMap<String, usize>,
}

impl<'g> Scope<'g> {
    /// Outside a model, what needs a session's state gives only the shape of its result.
    pub fn new(g: &'g Builder) -> Self {
        let (attend, recurrences) = (Box::new(|heads: Heads<'g>| Ok(heads.queries)), Cell::new(0));
        Self {
            g,
            attend,
            recurrent: None,
            recurrences,
            values: HashMap::new(),
            names: HashMap::new(),
        }
    }

    pub fn of_model(g: &'g Builder, attend: Attend<'g>, recurrent: Recurrent<'g>) -> Self {
        Self { attend, recurrent: Some(recurrent), ..Self::new(g) }
    }

    /// How the names of another call's own state begin.
    pub(super) fn next_state_prefix(&self) -> String {
        format!(
            "{}recurrence {}.",
            state::OF_LAYER,
            self.recurrences.replace(self.recurrences.get() + 1)
        )
    }

    pub fn bind(&mut self, tensor: &Tensor, value: Value<'g>) {
        self.values.insert(tensor.serial(), value);
    }

    /// The value of a tensor that has been bound.
    pub fn value(&self, tensor: &Tensor) -> Value<'g> {
        self.values[&tensor.serial()]
    }

    /// State that could hold a tensor.
    pub fn state(&self, name: String, like: &Tensor) -> Value<'g> {
        self.g.state(name, Element::Word(like.data_type().ty()), like.dims())
    }

    /// Backends keep one constant of each name, and two files may use the same.
    pub fn weights(&mut self, weights: &Constant) -> Value<'g> {
        let (mut weights, address) = (weights.clone(), weights.data.as_ptr().addr());
        while *self.names.entry(weights.name.clone()).or_insert(address) != address {
            weights.name.push('\'');
        }
        self.g.constant(&weights)
    }
}
