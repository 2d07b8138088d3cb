//! A thin layer over melior that appends operations to the innermost open block.

use std::cell::RefCell;
use std::collections::HashSet;

use melior::Context;
use melior::ir::attribute::StringAttribute;
use melior::ir::operation::OperationBuilder;
use melior::ir::{
    Attribute, Block, BlockLike, Identifier, Location, Module, Region, RegionLike, Type, ValueLike,
};

/// A value, which lives as long as the module that is being built.
pub(super) type Value<'c> = melior::ir::Value<'c, 'c>;

pub(super) const I32: &str = "i32";
pub(super) const F32: &str = "f32";
pub(super) const PTR: &str = "!llvm.ptr";

// Predicates of `arith.cmpi`.
const EQUAL: usize = 0;
const UNSIGNED_LESS: usize = 6;

/// Types and attributes are given as MLIR spells them.
pub(super) struct Builder<'c> {
    context: &'c Context,
    /// The body of the `gpu.module`, then the blocks that are open inside it.
    open: RefCell<Vec<Block<'c>>>,
    declared: RefCell<HashSet<String>>,
}

/// An operation that is not yet appended.
pub(super) struct Op<'b, 'c> {
    ir: &'b Builder<'c>,
    parts: OperationBuilder<'c>,
}

impl<'c> Op<'_, 'c> {
    pub fn with(self, name: &str, value: impl AsRef<str>) -> Self {
        let (context, value) = (self.ir.context, value.as_ref());
        let parsed =
            Attribute::parse(context, value).unwrap_or_else(|| panic!("bad attribute {value}"));
        Self {
            parts: self.parts.add_attributes(&[(Identifier::new(context, name), parsed)]),
            ..self
        }
    }

    pub fn named(self, name: &str) -> Self {
        let context = self.ir.context;
        let symbol =
            (Identifier::new(context, "sym_name"), StringAttribute::new(context, name).into());
        Self { parts: self.parts.add_attributes(&[symbol]), ..self }
    }

    /// Adds a region of one block with these arguments, which `fill` fills.
    pub fn region(self, arguments: &[&str], fill: impl FnOnce(&[Value<'c>])) -> Self {
        let ir = self.ir;
        let typed: Vec<_> = arguments.iter().map(|ty| (ir.ty(ty), ir.unknown_location())).collect();
        let block = Block::new(&typed);
        let values: Vec<Value> =
            (0..typed.len()).flat_map(|n| block.argument(n)).map(Into::into).collect();
        ir.open.borrow_mut().push(block);
        fill(&values);
        let region = Region::new();
        region.append_block(ir.open.borrow_mut().pop().expect("the block is still open"));
        Self { parts: self.parts.add_regions([region]), ..self }
    }

    pub fn empty_region(self) -> Self {
        Self { parts: self.parts.add_regions([Region::new()]), ..self }
    }

    /// Appends the operation, with results of these types.
    pub fn results(self, types: &[&str]) -> Vec<Value<'c>> {
        let depth = self.ir.open.borrow().len() - 1;
        self.append_at(depth, types)
    }

    pub fn result(self, ty: &str) -> Value<'c> {
        self.results(&[ty])[0]
    }

    pub fn effect(self) {
        self.results(&[]);
    }

    fn append_at(self, depth: usize, types: &[&str]) -> Vec<Value<'c>> {
        let types: Vec<Type> = types.iter().map(|ty| self.ir.ty(ty)).collect();
        let op = self.parts.add_results(&types).build().expect("no result type is inferred");
        let op = self.ir.open.borrow()[depth].append_operation(op);
        (0..types.len()).flat_map(|n| op.result(n)).map(Into::into).collect()
    }
}

impl<'c> Builder<'c> {
    pub fn new(context: &'c Context) -> Self {
        Self { context, open: RefCell::default(), declared: RefCell::default() }
    }

    /// A module that holds one `gpu.module`, which `fill` fills.
    pub fn module(&self, targets: &str, fill: impl FnOnce()) -> Module<'c> {
        let op = self.op("gpu.module", &[]).named("kernel").with("targets", targets);
        let module = Module::new(self.unknown_location());
        module
            .body()
            .append_operation(op.region(&[], |_| fill()).parts.build().expect("it has no results"));
        module
    }

    fn ty(&self, name: &str) -> Type<'c> {
        Type::parse(self.context, name).unwrap_or_else(|| panic!("bad type {name}"))
    }

    fn unknown_location(&self) -> Location<'c> {
        Location::unknown(self.context)
    }

    pub fn op(&self, name: &str, operands: &[Value<'c>]) -> Op<'_, 'c> {
        Op {
            ir: self,
            parts: OperationBuilder::new(name, self.unknown_location()).add_operands(operands),
        }
    }

    /// An operation of the `arith` dialect whose result has the type of its last operand.
    pub fn arith(&self, name: &str, operands: &[Value<'c>]) -> Value<'c> {
        let ty = operands[operands.len() - 1].r#type().to_string();
        self.op(&format!("arith.{name}"), operands).result(&ty)
    }

    pub fn convert(&self, name: &str, value: Value<'c>, ty: &str) -> Value<'c> {
        self.op(&format!("arith.{name}"), &[value]).result(ty)
    }

    pub fn literal(&self, bits: u32, ty: &str) -> Value<'c> {
        self.op("arith.constant", &[]).with("value", format!("{bits:#x} : {ty}")).result(ty)
    }

    pub fn int(&self, value: usize) -> Value<'c> {
        self.literal(value as u32, I32)
    }

    /// `value * factor + term`.
    pub fn scaled(&self, value: Value<'c>, factor: usize, term: Value<'c>) -> Value<'c> {
        self.arith("addi", &[self.arith("muli", &[value, self.int(factor)]), term])
    }

    pub fn compare(&self, name: &str, predicate: usize, operands: &[Value<'c>]) -> Value<'c> {
        self.op(name, operands).with("predicate", format!("{predicate} : i64")).result("i1")
    }

    pub fn equal(&self, a: Value<'c>, b: Value<'c>) -> Value<'c> {
        self.compare("arith.cmpi", EQUAL, &[a, b])
    }

    pub fn below(&self, a: Value<'c>, b: Value<'c>) -> Value<'c> {
        self.compare("arith.cmpi", UNSIGNED_LESS, &[a, b])
    }

    /// `gpu.thread_id` or `gpu.block_id` along an axis.
    pub fn id(&self, name: &str, axis: char) -> Value<'c> {
        let index =
            self.op(name, &[]).with("dimension", format!("#gpu<dim {axis}>")).result("index");
        self.convert("index_castui", index, I32)
    }

    /// The address of element `index` of an array of `ty`.
    pub fn element(&self, base: Value<'c>, ty: &str, index: Value<'c>) -> Value<'c> {
        let index = self.convert("extui", index, "i64");
        let op = self.op("llvm.getelementptr", &[base, index]).with("elem_type", ty);
        op.with("rawConstantIndices", format!("array<i32: {}>", i32::MIN)).result(PTR)
    }

    pub fn field(&self, base: Value<'c>, ty: &str, index: usize) -> Value<'c> {
        let op = self.op("llvm.getelementptr", &[base]).with("elem_type", ty);
        op.with("rawConstantIndices", format!("array<i32: {index}>")).result(PTR)
    }

    /// Reads element `index` of an array.
    pub fn get(&self, array: Value<'c>, ty: &str, index: usize) -> Value<'c> {
        self.op("llvm.load", &[self.field(array, ty, index)]).result(ty)
    }

    /// Fills an array of 32-bit values, or of pointers.
    pub fn put(&self, array: Value<'c>, values: &[Value<'c>]) {
        for (index, &value) in values.iter().enumerate() {
            let place = self.field(array, &value.r#type().to_string(), index);
            self.op("llvm.store", &[value, place]).effect();
        }
    }

    /// An array that ends up in registers. It must be made before the function's first branch.
    pub fn local(&self, ty: &str, len: usize) -> Value<'c> {
        self.op("llvm.alloca", &[self.int(len)]).with("elem_type", ty).result(PTR)
    }

    pub fn when(&self, condition: Value<'c>, then: impl FnOnce()) {
        let op = self.op("scf.if", &[condition]).region(&[], |_| {
            then();
            self.op("scf.yield", &[]).effect();
        });
        op.empty_region().effect();
    }

    /// Calls a function of the skeleton.
    pub fn call(&self, name: &str, operands: &[Value<'c>], result: &[&str]) -> Vec<Value<'c>> {
        if self.declared.borrow_mut().insert(name.into()) {
            let types: Vec<String> =
                operands.iter().map(|value| value.r#type().to_string()).collect();
            let types: Vec<&str> = types.iter().map(String::as_str).collect();
            self.signature(name, &types, result).empty_region().append_at(0, &[]);
        }
        let op = self.op("llvm.call", operands).with("callee", format!("@{name}"));
        let op = op.with("operandSegmentSizes", format!("array<i32: {}, 0>", operands.len()));
        op.with("op_bundle_sizes", "array<i32>").results(result)
    }

    fn signature(&self, name: &str, parameters: &[&str], result: &[&str]) -> Op<'_, 'c> {
        let ty = format!(
            "!llvm.func<{} ({})>",
            result.first().unwrap_or(&"void"),
            parameters.join(", ")
        );
        self.op("llvm.func", &[]).named(name).with("function_type", ty).with("convergent", "unit")
    }

    /// Defines a function for the skeleton to call, which is inlined and then dropped.
    pub fn hook(
        &self,
        name: &str,
        parameters: &[&str],
        result: &[&str],
        body: impl FnOnce(&[Value<'c>]) -> Option<Value<'c>>,
    ) {
        let op = self.signature(name, parameters, result).with("always_inline", "unit");
        let op = op.with("linkage", "#llvm.linkage<linkonce_odr>").region(parameters, |values| {
            let returned = body(values);
            self.op("llvm.return", returned.as_slice()).effect();
        });
        op.effect();
    }

    /// Defines a hook that has a case for each value of its parameter `which`. Skeletons pass
    /// constants for it, so one case is left.
    pub fn cases<T>(
        &self,
        name: &str,
        (parameters, which): (&[&str], usize),
        cases: impl IntoIterator<Item = (usize, T)>,
        mut body: impl FnMut(&[Value<'c>], T),
    ) {
        self.hook(name, parameters, &[], |values| {
            for (number, case) in cases {
                self.when(self.equal(values[which], self.int(number)), || body(values, case));
            }
            None
        });
    }

    /// Defines a hook that looks a number up.
    pub fn table(&self, name: &str, entries: impl IntoIterator<Item = (usize, usize)>) {
        self.hook(name, &[I32], &[I32], |values| {
            let choose = |other: Value<'c>, (key, value): (usize, usize)| {
                self.arith(
                    "select",
                    &[self.equal(values[0], self.int(key)), self.int(value), other],
                )
            };
            Some(entries.into_iter().fold(self.int(0), choose))
        });
    }

    /// The address of constant words in global memory, which are defined at their first use.
    pub fn array(&self, name: &str, words: &[u32]) -> Value<'c> {
        if self.declared.borrow_mut().insert(name.into()) {
            let len = words.len();
            let op = self.op("llvm.mlir.global", &[]).named(name).with("constant", "unit");
            let op = op.with("global_type", format!("!llvm.array<{len} x i32>"));
            let op = op.with("value", format!("dense<{words:?}> : tensor<{len}xi32>"));
            let op = op.with("linkage", "#llvm.linkage<internal>").with("addr_space", "1 : i32");
            op.with("alignment", "128 : i64").empty_region().append_at(0, &[]);
        }
        let op = self.op("llvm.mlir.addressof", &[]).with("global_name", format!("@{name}"));
        self.op("llvm.addrspacecast", &[op.result("!llvm.ptr<1>")]).result(PTR)
    }

    /// Defines one of the constants that the skeleton declares.
    pub fn constant(&self, name: &str, value: usize) {
        let op = self.op("llvm.mlir.global", &[]).named(name).with("global_type", I32);
        let op = op.with("constant", "unit").with("value", format!("{value:#x} : i32"));
        let op = op.with("linkage", "#llvm.linkage<linkonce_odr>").with("addr_space", "4 : i32");
        op.empty_region().effect();
    }
}
