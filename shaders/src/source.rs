//! The text of one shader, as it is put together.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use whipcrack_core::expr::BufferId;
use whipcrack_core::plan::{Plan, Step};
use whipcrack_lowering::{BindingOffsets, Grid, intern};

use crate::{Binding, Launch, Matrices, MatrixTypes, Shape, Target};

/// The text of a skeleton.
macro_rules! skeleton {
    ($name:literal) => {
        include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/skeletons/", $name, ".wgsl"))
    };
}
pub(crate) use skeleton;

/// The values that a format's codes of four bits stand for.
type Levels = [i8; 16];

pub(crate) struct Source<'p> {
    pub plan: &'p Plan,
    pub has_f16: bool,
    /// The most rows that the step can have.
    pub capacity: usize,
    writable: BTreeSet<BufferId>,
    /// Numbered in order of first use, which makes the text the same from layer to layer.
    bindings: Vec<Binding>,
    /// Declarations by name. A binding may be seen as arrays of several types.
    views: BTreeMap<String, String>,
    /// The tables of weight formats, which `levels.wgsl` keeps in shared memory.
    levels: Vec<Levels>,
    /// Whether it keeps them as f16, and not as int8.
    pub f16_levels: bool,
    subgroup: usize,
    directives: String,
    matrices: Option<MatrixTypes>,
    constants: String,
    hooks: String,
    skeletons: Vec<&'static str>,
}

impl<'p> Source<'p> {
    pub fn new(
        plan: &'p Plan,
        step: &Step,
        target: &Target,
        threads: usize,
        subgroup: usize,
    ) -> Self {
        let mut source = Self {
            plan,
            has_f16: target.has_f16,
            capacity: step.rows.len(plan.capacity),
            writable: step.kernel.writes(),
            bindings: Vec::new(),
            views: BTreeMap::new(),
            levels: Vec::new(),
            f16_levels: false,
            subgroup,
            directives: if target.has_f16 { "enable f16;\n" } else { "" }.into(),
            matrices: None,
            constants: String::new(),
            hooks: String::new(),
            skeletons: vec![skeleton!("common")],
        };
        source.constants(&[("THREADS", threads), ("SUBGROUP", subgroup)]);
        source.constant("ONE_ROW", "bool", source.capacity == 1);
        source.constant("FEW_REGISTERS", "bool", target.few_registers);
        source
    }

    pub fn constant(&mut self, name: &str, ty: &str, value: impl Display) {
        self.constants += &format!("const {name}: {ty} = {value};\n");
    }

    pub fn constants(&mut self, values: &[(&str, usize)]) {
        values.iter().for_each(|(name, value)| self.constant(name, "u32", value));
    }

    pub fn alias(&mut self, name: &str, ty: impl Display) {
        self.constants += &format!("alias {name} = {ty};\n");
    }

    /// Adds fragments of f16, and of their sums.
    pub fn fragments(&mut self, matrices: Matrices) {
        self.sums(matrices.side, MatrixTypes { shape: matrices.f16, is_int8: false });
        self.include(skeleton!("fragments"));
    }

    /// Adds fragments of sums, which are made of such matrices.
    pub fn sums(&mut self, side: usize, types: MatrixTypes) {
        let Shape { m, n, k } = types.shape;
        self.directives += "enable wgpu_cooperative_matrix;\n";
        self.constants(&[("SIDE", side), ("M", m), ("N", n), ("K", k)]);
        self.include(skeleton!("f16"));
        self.include(skeleton!("sums"));
        self.matrices = Some(types);
    }

    pub fn include(&mut self, skeleton: &'static str) {
        if !self.skeletons.contains(&skeleton) {
            self.skeletons.push(skeleton);
        }
    }

    /// Keeps loads from these buffers on their side of each barrier. NVIDIA's compiler moves those
    /// from read-only ones to where they are used, and so undoes a prefetch.
    pub fn pin(&mut self, buffers: impl IntoIterator<Item = BufferId>) {
        self.writable.extend(buffers);
    }

    /// Declares a binding as an array of `element`, under the name that a skeleton uses. Counters
    /// come before the workspace that they guard.
    pub fn bind(&mut self, name: &str, binding: Binding, element: &str) {
        let number = intern(&mut self.bindings, binding);
        let access = match binding {
            Binding::Buffer(id) if !self.writable.contains(&id) => "read",
            Binding::Codebook(_) => "read",
            _ => "read_write",
        };
        // Workgroups that count their arrivals read each other's results within the launch.
        let is_shared = binding == Binding::Workspace && self.bindings.contains(&Binding::Counters);
        let coherent = if is_shared { "@coherent " } else { "" };
        let declaration = format!(
            "@group(0) @binding({number}) {coherent}var<storage, {access}> {name}: array<{element}>;\n"
        );
        self.views.insert(name.into(), declaration);
    }

    /// The name of a buffer as an array of `element`.
    pub fn view(&mut self, buffer: BufferId, element: &str) -> String {
        let binding = Binding::Buffer(buffer);
        let name =
            format!("b{}_{}", intern(&mut self.bindings, binding), element.replace(['<', '>'], ""));
        self.bind(&name, binding, element);
        name
    }

    /// Adds a hook with this signature and these lines.
    pub fn function(&mut self, signature: &str, body: &str) {
        self.hooks += &format!("\nfn {signature} {{\n{}}}\n", indented(body));
    }

    /// Adds a hook that runs the case its first parameter, `which`, names. Skeletons pass a
    /// constant, so that the driver keeps only that case. Each case must return.
    pub fn cases(&mut self, signature: &str, cases: impl IntoIterator<Item = (usize, String)>) {
        let mut cases: Vec<(usize, String)> = cases.into_iter().collect();
        let (_, otherwise) = cases.pop().expect("a hook has a case");
        cases.retain(|(_, body)| *body != otherwise);
        let guarded =
            cases.iter().map(|(n, body)| format!("if which == {n}u {{\n{}}}\n", indented(body)));
        self.function(signature, &(guarded.collect::<String>() + &otherwise));
    }

    /// Adds a hook that is a table of constants.
    pub fn table<T: Display>(
        &mut self,
        name: &str,
        ty: &str,
        values: impl IntoIterator<Item = (usize, T)>,
    ) {
        let cases = values.into_iter().map(|(n, value)| (n, format!("return {value};")));
        self.cases(&format!("{name}(which: u32) -> {ty}"), cases);
    }

    /// The number by which `levels.wgsl` knows a table.
    pub fn levels(&mut self, table: &Levels) -> usize {
        intern(&mut self.levels, *table)
    }

    /// Adds the tables, and `load_levels`, with which every kernel starts.
    fn add_levels(&mut self) {
        if self.levels.is_empty() {
            return self.function("load_levels()", "");
        }
        let words = self.levels.as_flattened().as_chunks().0.iter();
        let words = Vec::from_iter(
            words.map(|bytes| format!("{:#x}u", u32::from_le_bytes(bytes.map(i8::cast_unsigned)))),
        );
        self.constants(&[("LEVEL_WORDS", words.len())]);
        self.table("level_word", "u32", words.iter().enumerate());
        self.include(skeleton!("levels"));
        self.include(match self.f16_levels {
            true => skeleton!("levels_f16"),
            false => skeleton!("levels_int8"),
        });
    }

    pub fn launch(mut self, name: &'static str, grid: Grid) -> Launch {
        self.add_levels();
        let views: String = self.views.into_values().collect();
        let parts = [
            &self.directives[..],
            &self.constants,
            &views,
            &self.skeletons.join("\n"),
            &self.hooks,
        ];
        Launch {
            name,
            source: parts.join("\n"),
            matrices: self.matrices,
            subgroup: self.subgroup,
            bindings: self.bindings,
            offsets: BindingOffsets::default(),
            grid,
            workspace: 0,
            counters: 0,
            work: 0,
            bus_bytes: 0,
        }
    }
}

fn indented(lines: &str) -> String {
    lines.lines().map(|line| format!("    {line}\n")).collect()
}
