//! Expressions as WGSL statements.
//!
//! A body covers a *run* of neighbouring columns from `col` on, each a *lane*. Equal subexpressions
//! get one `let`, within a lane and across lanes, and accesses that the lanes make side by side
//! become vector accesses.

use std::collections::HashMap;

use whipcrack_core::expr::{BufferId, Expr, Node, Prim, Scalar, Type, Var};
use whipcrack_core::plan::Store;
use whipcrack_lowering::Lanes;

use crate::Binding;
use crate::source::Source;

/// How a skeleton's hooks spell `Acc(n)` in a lane.
pub(crate) type AccName = fn(usize, usize) -> String;

pub(crate) struct Body<'s, 'p> {
    pub source: &'s mut Source<'p>,
    run: usize,
    acc: AccName,
    text: String,
    /// The name of each right-hand side so far.
    names: HashMap<String, String>,
    /// The spelling of each expression in each lane.
    values: HashMap<(Expr, usize), String>,
}

impl<'s, 'p> Body<'s, 'p> {
    /// A body for expressions of single columns, which use no `Acc`.
    pub fn new(source: &'s mut Source<'p>) -> Self {
        Self::with_run(source, 1, |n, _| unreachable!("acc{n} outside an epilogue"))
    }

    /// `col` is a multiple of `run`.
    pub fn with_run(source: &'s mut Source<'p>, run: usize, acc: AccName) -> Self {
        Self {
            source,
            run,
            acc,
            text: String::new(),
            names: HashMap::new(),
            values: HashMap::new(),
        }
    }

    /// The statements, and one that returns `value`.
    pub fn returning(self, value: &str) -> String {
        format!("{}return {value};", self.text)
    }

    pub fn line(&mut self, statement: &str) {
        self.text += statement;
        self.text.push('\n');
    }

    /// Says that an expression's value is at hand already.
    pub fn assume(&mut self, expr: &Expr, lane: usize, spelling: String) {
        self.values.insert((expr.clone(), lane), spelling);
    }

    pub fn value(&mut self, expr: &Expr, lane: usize) -> String {
        if let Some(known) = self.values.get(&(expr.clone(), lane)) {
            return known.clone();
        }
        let ty = type_name(expr.ty());
        let spelling = match expr.node() {
            Node::Const(value) => literal(*value),
            Node::Var(Var::Col) if lane > 0 => self.define(ty, format!("col + {lane}u")),
            Node::Var(Var::Acc(n)) => (self.acc)(*n, lane),
            Node::Var(Var::Word(n)) => format!("words[{n}]"),
            Node::Var(var) => var.to_string(),
            // Drivers do not know that `col` is aligned, and would repeat all that follows from this.
            Node::Apply(Prim::Div, args)
                if lane > 0
                    && args[0] == Var::Col.into()
                    && self.run.is_power_of_two()
                    && Lanes::are_uniform(expr, self.run as u32) =>
            {
                self.value(expr, 0)
            }
            Node::Load(buffer, index) => {
                let stored = self.load(*buffer, index, lane);
                self.define(ty, format!("{ty}({stored})"))
            }
            Node::Apply(Prim::LookUp(table), args) => {
                let (indices, table) = (self.value(&args[0], lane), self.source.levels(table));
                self.define(ty, format!("look_up({indices}, {table}u)"))
            }
            Node::Apply(Prim::Entry(codebook), args) => {
                let (index, name) = (self.value(&args[0], lane), format!("codebook_{codebook:?}"));
                self.source.bind(&name, Binding::Codebook(codebook), "u32");
                self.define(ty, format!("{name}[{index}]"))
            }
            // WGSL would evaluate a function of a literal itself, and refuse an infinite result.
            Node::Apply(prim, args)
                if let [Some(value)] = Vec::from_iter(args.iter().map(Expr::constant))[..] =>
            {
                self.define(ty, apply(*prim, &[format!("float_from_bits({:#x}u)", value.bits())]))
            }
            Node::Apply(prim, args) => {
                let args: Vec<String> = args.iter().map(|arg| self.value(arg, lane)).collect();
                self.define(ty, apply(*prim, &args))
            }
        };
        self.assume(expr, lane, spelling.clone());
        spelling
    }

    /// The expression in every lane.
    pub fn lanes(&mut self, expr: &Expr) -> Vec<String> {
        (0..self.run).map(|lane| self.value(expr, lane)).collect()
    }

    pub fn store(&mut self, store: &Store) {
        let values: Vec<String> = self.lanes(&store.value);
        let index = [store.row.clone(), store.col.clone()];
        let whole = Lanes::are_uniform(&store.when, 4) && self.is_vector(store.buffer, &index);
        let step = if whole { 4 } else { 1 };
        for (lane, values) in (0..).step_by(step).zip(values.chunks(step)) {
            let at = self.offset(store.buffer, &index, lane, step);
            let statement = self.source.write(store.buffer, &at, values);
            let statement = match store.when.constant() {
                Some(Scalar::Bool(true)) => statement,
                _ => format!("if {} {{ {statement} }}", self.value(&store.when, lane)),
            };
            self.line(&statement);
        }
    }

    fn load(&mut self, buffer: BufferId, index: &[Expr; 2], lane: usize) -> String {
        let len = if self.is_vector(buffer, index) { 4 } else { 1 };
        let at = self.offset(buffer, index, lane / len * len, len);
        match self.source.read(buffer, &at, len) {
            (_, value) if len == 1 => value,
            (ty, vector) => format!("{}[{}]", self.define(&ty, vector), lane % 4),
        }
    }

    /// Whether each four lanes find their elements in one aligned vector.
    fn is_vector(&self, buffer: BufferId, [row, col]: &[Expr; 2]) -> bool {
        let aligned =
            self.run.is_multiple_of(4) && self.source.plan[buffer].width.is_multiple_of(4);
        aligned
            && Lanes::are_uniform(row, 4)
            && Lanes::of(col, 4).is_some_and(|lanes| lanes.stride == 1 && lanes.multiple >= 4)
    }

    /// Where an index lies in a buffer that is seen as vectors of `len` elements.
    fn offset(
        &mut self,
        buffer: BufferId,
        [row, col]: &[Expr; 2],
        lane: usize,
        len: usize,
    ) -> String {
        let width = self.source.plan[buffer].width;
        self.value(&(row * (width / len) + col / len), lane)
    }

    fn define(&mut self, ty: &str, value: String) -> String {
        let name = format!("v{}", self.names.len());
        let defined = self.names.entry(value).or_insert_with_key(|value| {
            self.text += &format!("let {name}: {ty} = {value};\n");
            name
        });
        defined.clone()
    }
}

fn type_name(ty: Type) -> &'static str {
    match ty {
        Type::F32 => "f32",
        Type::U32 => "u32",
        Type::Bool => "bool",
    }
}

pub(crate) fn literal(value: Scalar) -> String {
    match value {
        Scalar::F32(x) if x.is_finite() => format!("{x:?}f"),
        Scalar::F32(x) => format!("float_from_bits({:#x}u)", x.to_bits()),
        Scalar::U32(x) if x > 0xffff => format!("{x:#x}u"),
        Scalar::U32(x) => format!("{x}u"),
        Scalar::Bool(x) => x.to_string(),
    }
}

fn apply(prim: Prim, args: &[String]) -> String {
    let x = &args[0];
    match prim {
        Prim::Neg => format!("-{x}"),
        Prim::Min | Prim::Max | Prim::Abs | Prim::Exp | Prim::Log => {
            format!("{prim}({})", args.join(", "))
        }
        // Drivers that build tanh from exp give NaN once that overflows.
        Prim::Tanh => format!("tanh(select({x}, sign({x}) * 15.0, abs({x}) > 15.0))"),
        Prim::Rsqrt => format!("inverseSqrt({x})"),
        Prim::Select => format!("select({}, {}, {x})", args[2], args[1]),
        Prim::Cast(ty) => format!("{}({x})", type_name(ty)),
        Prim::FloatFromBits => format!("bitcast<f32>({x})"),
        Prim::HalfFromBits => format!("unpack2x16float({x}).x"),
        _ => format!("{x} {} {}", prim.infix().expect("the rest are operators"), args[1]),
    }
}
