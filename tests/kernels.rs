//! The shaders for kinds of device that need not be present.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs;
use std::process::Command;
use std::sync::{Arc, LazyLock};

use libtest_mimic::Trial;
use rspirv::dr::{self, Instruction, Module, Operand};
use rspirv::spirv::{Decoration, GlslStd450Op, Op as Code, StorageClass, Word};
use whipcrack_core::formats::Q4_0;
use whipcrack_core::graph::{Attention, Builder, Counts, Dim, Element, Op, PAGE, Shape};
use whipcrack_core::plan::{Plan, Role};
use whipcrack_core::tensor::{Bytes, Tensor};
use whipcrack_engine::{Model, Options, conform};
use whipcrack_planner::Planner;
use whipcrack_shaders::{Target, compile, launches};

use crate::support::{Outcome, Run, Skipped, always, file_of, tiny_file, trial};

const NVIDIA: Target = Target {
    subgroup: 32,
    threads: 1024,
    shared_bytes: 48 << 10,
    integer_dot: true,
    matrix_side: Some(16),
    unrolls: true,
    subgroup_barriers: true,
    processors: 28,
    buffer_bytes: 1 << 31,
    bindings: 32,
};
const SMALL: Target = Target { shared_bytes: 32 << 10, ..NVIDIA };
const TARGETS: [(&str, Target); 4] = [
    ("nvidia", NVIDIA),
    ("amd", Target { subgroup: 64, ..SMALL }),
    (
        "no_matrices",
        Target { subgroup: 16, matrix_side: None, integer_dot: false, bindings: 12, ..SMALL },
    ),
    (
        "software",
        Target {
            subgroup: 8,
            matrix_side: Some(8),
            unrolls: false,
            subgroup_barriers: false,
            ..SMALL
        },
    ),
];

pub fn trials() -> Vec<Trial> {
    let for_target = |(name, target): (&str, Target)| {
        let limit = target.shared_bytes;
        let kernels = Arc::new(LazyLock::new(move || kernels(&target)));
        let [a, b, c] = [(); 3].map(|()| kernels.clone());
        [
            trial(format!("kernels::{name}::pass_spirv_val"), move || pass_spirv_val(&a)),
            always(format!("kernels::{name}::fit_shared_memory"), move || fit(&b, limit)),
            always(format!("kernels::{name}::forbid_contraction"), move || forbid_contraction(&c)),
        ]
    };
    let snapshot = always("kernels::generated_wgsl", generated_wgsl);
    TARGETS.into_iter().flat_map(for_target).chain([snapshot]).collect()
}

struct Kernel {
    name: &'static str,
    words: Vec<u32>,
}

/// Every distinct kernel of the tiny models, and of attention at each size of head.
fn kernels(target: &Target) -> Vec<Kernel> {
    let mut options = Options::default();
    (options.sequences, options.all_logits) = (8, true);
    let models = ["llama", "qwen2", "gemma4"].into_iter().flat_map(|architecture| {
        let model = Model::open(tiny_file(architecture).path()).unwrap();
        conform::plans(&target.capabilities(), &model, &options).unwrap()
    });
    let heads = [64, 80, 96, 128, 256, 512].into_iter().flat_map(|size| {
        [Role::Prompt, Role::Decode].map(|role| plan(target, role, |g| attention(g, size)))
    });
    let mut sources = BTreeMap::new();
    for plan in models.chain(heads) {
        let all = plan.steps.iter().flat_map(|step| launches(&plan, step, target));
        sources.extend(all.map(|launch| (launch.source, launch.name)));
    }
    assert!(sources.len() > 50, "there are only {} kernels", sources.len());
    let kernel =
        |(source, name): (String, _)| Kernel { name, words: compile(&source, target).unwrap() };
    sources.into_iter().map(kernel).collect()
}

fn plan(target: &Target, role: Role, build: impl Fn(&Builder)) -> Arc<Plan> {
    let g = Builder::default();
    build(&g);
    let mut planner = Planner::new(target.capabilities(), &[]);
    planner.plan(g.finish(None).unwrap(), role, Counts::all(64)).unwrap()
}

/// Sixteen query heads on one KV head: as many as a workgroup ever takes.
fn attention(g: &Builder, size: usize) {
    let floats = |name| g.state(name, Element::F32, Shape::new(Dim::Tokens, &[16, size]));
    let cache = |name| g.state(name, Element::F16, Shape::fixed(&[8 * PAGE, 1, size])).id;
    let ids = |name| g.state(name, Element::U32, Shape::new(Dim::Tokens, &[])).id;
    floats("output").assign(g.push(Op::Attention(Attention {
        queries: floats("queries").id,
        keys: cache("keys"),
        values: cache("values"),
        pages: g.state("pages", Element::U32, Shape::fixed(&[1, 8])).id,
        sequences: ids("sequences"),
        positions: ids("positions"),
        scale: 1.0,
        window: None,
    })));
}

fn pass_spirv_val(kernels: &[Kernel]) -> Outcome {
    let found = Command::new("spirv-val").arg("--version").output();
    found.map_err(|_| Skipped("there is no spirv-val".into()))?;
    for kernel in kernels {
        let file = file_of(bytemuck::cast_slice(&kernel.words));
        let run =
            Command::new("spirv-val").args(["--target-env", "vulkan1.3"]).arg(file.path()).finish();
        if run.stderr.contains("Invalid capability operand: 6022") {
            return Err(Skipped("spirv-val is too old for cooperative matrices".into()));
        }
        assert_eq!(run.status, Some(0), "{}: {}", kernel.name, run.stderr);
    }
    Ok(())
}

fn fit(kernels: &[Kernel], limit: usize) {
    let sizes = kernels.iter().map(|kernel| (shared_bytes(&module(kernel)), kernel.name));
    let (most, name) = sizes.max().unwrap();
    assert!((16 << 10..=limit).contains(&most), "{name} takes {most} bytes of {limit}");
}

/// Shared memory holds scalars, vectors and arrays of them, each padded here to sixteen bytes.
fn shared_bytes(module: &Module) -> usize {
    // The size of each type, what each pointer points to, and the value of each constant.
    let mut known: HashMap<Word, usize> = HashMap::new();
    let mut total = 0;
    for global in &module.types_global_values {
        let operand = |n: usize| match global.operands[n] {
            Operand::LiteralBit32(value) => Some(value as usize),
            Operand::IdRef(id) => known.get(&id).copied(),
            _ => None,
        };
        let value = match global.class.opcode {
            Code::Constant => operand(0),
            Code::TypeInt | Code::TypeFloat => operand(0).map(|bits| bits / 8),
            Code::TypeVector | Code::TypeArray => operand(0).zip(operand(1)).map(|(a, b)| a * b),
            Code::TypePointer => operand(1),
            Code::Variable if global.operands[0] == StorageClass::Workgroup.into() => {
                total += known[&global.result_type.unwrap()].next_multiple_of(16);
                None
            }
            _ => None,
        };
        known.extend(global.result_id.zip(value));
    }
    total
}

fn forbid_contraction(kernels: &[Kernel]) {
    let fma = Operand::LiteralExtInstInteger(GlslStd450Op::Fma as u32);
    let rounds = |i: &&Instruction| match i.class.opcode {
        Code::FAdd | Code::FSub | Code::FMul | Code::FDiv | Code::VectorTimesScalar | Code::Dot => {
            true
        }
        code => code == Code::ExtInst && i.operands[1] == fma,
    };
    let mut seen = 0;
    for kernel in kernels {
        let module = module(kernel);
        let marks = module
            .annotations
            .iter()
            .filter(|a| a.operands.contains(&Decoration::NoContraction.into()));
        let marked: HashSet<Word> = marks.map(|mark| mark.operands[0].unwrap_id_ref()).collect();
        for operation in module.all_inst_iter().filter(rounds) {
            assert!(
                marked.contains(&operation.result_id.unwrap()),
                "{}: {operation:?}",
                kernel.name
            );
            seen += 1;
        }
    }
    assert!(seen > kernels.len());
}

fn module(kernel: &Kernel) -> Module {
    dr::load_words(&kernel.words).unwrap()
}

/// A lookup in a Q4_0 table has constants, bindings, a decoder and an epilogue.
fn generated_wgsl() {
    let plan = plan(&NVIDIA, Role::Decode, |g| {
        let data = Bytes::new(vec![0; 8 * Q4_0.size_of(64)]);
        let table =
            g.constant(&Tensor { name: "table".into(), format: &Q4_0, shape: vec![8, 64], data });
        let rows = table.gather(g.state("ids", Element::U32, Shape::new(Dim::Tokens, &[])));
        g.state("output", Element::F32, rows.shape()).assign(rows * 2.0);
    });
    let mut source = launches(&plan, &plan.steps[0], &NVIDIA)[0].source.clone();
    for skeleton in fs::read_dir("../shaders/skeletons").unwrap() {
        source = source.replace(&fs::read_to_string(skeleton.unwrap().path()).unwrap(), "");
    }
    insta::assert_snapshot!("gather", source);
}
