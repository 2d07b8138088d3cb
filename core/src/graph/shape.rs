//! Shapes with a symbolic row count.

use std::fmt;
use std::ops::Deref;

/// The length of an axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Dim {
    /// A constant.
    Fixed(usize),
    /// A count that is known only when a plan runs, times a constant factor: a row for each token,
    /// or for each of the eight experts of each token.
    Symbolic(Symbol, usize),
}

/// A count of rows that each run gives anew.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Symbol {
    /// The tokens in the batch.
    Tokens,
    /// Those whose logits somebody reads.
    Outputs,
    /// Those whose next token is sampled. With none, the sampler's steps are skipped.
    Sampled,
    /// Those of them whose filters must look through all their scores.
    Filtered,
    /// Those of them whose log-probabilities are wanted.
    Rated,
}

/// Values for the [symbols](Symbol).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Counts {
    /// [`Symbol::Tokens`].
    pub tokens: usize,
    /// [`Symbol::Outputs`]; may be zero.
    pub outputs: usize,
    /// [`Symbol::Sampled`]; may be zero.
    pub sampled: usize,
    /// [`Symbol::Filtered`]; may be zero.
    pub filtered: usize,
    /// [`Symbol::Rated`]; may be zero.
    pub rated: usize,
}

impl Counts {
    /// The same number of rows in every dimension.
    pub const fn all(rows: usize) -> Self {
        Self { tokens: rows, outputs: rows, sampled: rows, filtered: rows, rated: rows }
    }

    /// A batch in which no row is sampled.
    pub const fn greedy(tokens: usize, outputs: usize) -> Self {
        Self { tokens, outputs, ..Self::all(0) }
    }

    /// Whether no count exceeds that of `capacity`.
    pub fn fits(self, capacity: Self) -> bool {
        self.tokens <= capacity.tokens
            && self.outputs <= capacity.outputs
            && self.sampled <= capacity.sampled
            && self.filtered <= capacity.filtered
            && self.rated <= capacity.rated
    }
}

impl Dim {
    /// A row for each token.
    pub const TOKENS: Self = Self::Symbolic(Symbol::Tokens, 1);
    /// A row for each output.
    pub const OUTPUTS: Self = Self::Symbolic(Symbol::Outputs, 1);
    /// A row for each sampled output.
    pub const SAMPLED: Self = Self::Symbolic(Symbol::Sampled, 1);
    /// A row for each filtered output.
    pub const FILTERED: Self = Self::Symbolic(Symbol::Filtered, 1);
    /// A row for each rated output.
    pub const RATED: Self = Self::Symbolic(Symbol::Rated, 1);

    /// The length in a batch of this size.
    pub fn len(self, counts: Counts) -> usize {
        self.factor()
            * match self.symbol() {
                None => 1,
                Some(Symbol::Tokens) => counts.tokens,
                Some(Symbol::Outputs) => counts.outputs,
                Some(Symbol::Sampled) => counts.sampled,
                Some(Symbol::Filtered) => counts.filtered,
                Some(Symbol::Rated) => counts.rated,
            }
    }

    /// The count that it is a multiple of, unless it is a constant.
    pub fn symbol(self) -> Option<Symbol> {
        if let Dim::Symbolic(symbol, _) = self { Some(symbol) } else { None }
    }

    /// The constant part of the length.
    pub fn factor(self) -> usize {
        let (Dim::Fixed(factor) | Dim::Symbolic(_, factor)) = self;
        factor
    }

    /// A multiple of the length.
    pub fn times(self, n: usize) -> Self {
        let factor = self.factor().saturating_mul(n);
        self.symbol().map_or(Dim::Fixed(factor), |symbol| Dim::Symbolic(symbol, factor))
    }

    /// The length, if it is a constant.
    pub fn fixed(self) -> Option<usize> {
        if let Dim::Fixed(len) = self { Some(len) } else { None }
    }
}

/// Dimensions, outermost first. Only the first may be symbolic.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Shape(pub Vec<Dim>);

impl Shape {
    /// `[rows, inner..]`.
    pub fn new(rows: Dim, inner: &[usize]) -> Self {
        Self([&[rows], &Self::fixed(inner)[..]].concat())
    }

    /// A shape of constants.
    pub fn fixed(dims: &[usize]) -> Self {
        Self(dims.iter().copied().map(Dim::Fixed).collect())
    }

    /// The lengths in a batch of this size.
    pub fn lens(&self, counts: Counts) -> Vec<usize> {
        self.iter().map(|dim| dim.len(counts)).collect()
    }

    /// The length of an axis that is known to be a constant.
    pub fn at(&self, axis: usize) -> usize {
        self[axis].fixed().expect("the axis is not symbolic")
    }

    /// The tensor as the rows and width of a buffer. The first axis gives the rows, except that
    /// a vector of constant length is one row.
    pub fn as_matrix(&self) -> (Dim, usize) {
        match self[..] {
            [] => (Dim::Fixed(1), 1),
            [Dim::Fixed(width)] => (Dim::Fixed(1), width),
            [rows, ..] => (rows, (1..self.len()).map(|axis| self.at(axis)).product()),
        }
    }

    /// The shape that both stretch to under NumPy's rules.
    pub fn broadcast(&self, other: &[Dim]) -> Option<Shape> {
        let rank = self.len().max(other.len());
        let at = |dims: &[Dim], axis: usize| {
            (axis + dims.len()).checked_sub(rank).map_or(Dim::Fixed(1), |axis| dims[axis])
        };
        let dims = (0..rank).map(|axis| match (at(self, axis), at(other, axis)) {
            (Dim::Fixed(1), dim) | (dim, Dim::Fixed(1)) => Some(dim),
            (a, b) => (a == b).then_some(a),
        });
        dims.collect::<Option<_>>().map(Shape)
    }

    /// This shape with one axis changed. The empty one that follows a builder's mistake stays so.
    pub fn with(&self, axis: usize, dim: Dim) -> Shape {
        let mut shape = self.clone();
        if !shape.is_empty() {
            shape.0[axis] = dim;
        }
        shape
    }
}

impl Deref for Shape {
    type Target = [Dim];

    fn deref(&self) -> &[Dim] {
        &self.0
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Dim::Fixed(len) => write!(f, "{len}"),
            Dim::Symbolic(symbol, 1) => write!(f, "{symbol}"),
            Dim::Symbolic(symbol, factor) => write!(f, "{factor} * {symbol}"),
        }
    }
}

impl fmt::Display for Symbol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tokens => "tokens",
            Self::Outputs => "outputs",
            Self::Sampled => "sampled",
            Self::Filtered => "filtered",
            Self::Rated => "rated",
        })
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dims: Vec<String> = self.iter().map(Dim::to_string).collect();
        write!(f, "[{}]", dims.join(", "))
    }
}
