//! How the vectors of a text's tokens become one.

use std::str::FromStr;

use whipcrack_core::Error;
use whipcrack_core::expr::Prim;
use whipcrack_core::graph::Value;

use super::{Forward, Keys};

/// The tensor that a reranker has, and other encoders lack.
pub const CLASSIFIER: &str = "cls.output.weight";

/// What is made of the last layer's vectors for a text. It parses from llama.cpp's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pooling {
    /// All of them, one after another: `none`.
    None,
    /// Their mean: `mean`.
    Mean,
    /// The first token's: `cls`.
    First,
    /// The last token's: `last`.
    Last,
    /// The scores that a reranker's classifier gives the first token's: `rank`.
    Rank,
}

impl Pooling {
    /// In the order of their numbers in a file.
    const NAMES: [(&str, Self); 5] = [
        ("none", Self::None),
        ("mean", Self::Mean),
        ("cls", Self::First),
        ("last", Self::Last),
        ("rank", Self::Rank),
    ];

    pub(crate) const KEY: &str = "pooling_type";

    /// The pooling that a file states, if any.
    #[doc(hidden)]
    pub fn stated(keys: Keys) -> Result<Option<Self>, Error> {
        let known = |number: usize| {
            Ok(Self::NAMES.get(number).ok_or_else(|| keys.malformed(Self::KEY, number))?.1)
        };
        keys.optional_size(Self::KEY)?.map(known).transpose()
    }
}

impl FromStr for Pooling {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let found = Self::NAMES.into_iter().find(|(known, _)| *known == name);
        found.map(|(_, pooling)| pooling).ok_or("the poolings are none, mean, cls, last and rank")
    }
}

impl<'g> Forward<'g> {
    /// Each row's score for each of a classifier's labels.
    pub fn classify(&self, mut x: Value<'g>) -> Result<Value<'g>, Error> {
        if self.has("cls.weight") {
            x = self.linear("cls", x, x.width())?.map(Prim::Tanh);
        }
        let scores = x.linear(self.matrix("cls.output", x.width())?);
        Ok(self
            .optional("cls.output.bias", &[scores.width()])?
            .map_or(scores, |bias| scores + bias))
    }
}
