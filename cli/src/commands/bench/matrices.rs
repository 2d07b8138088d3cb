//! `whip bench --matrices`: every format at many widths, to find the cells that fall behind.

use std::io::Write;

use anyhow::{Result, ensure};
use indicatif::ProgressIterator;
use serde::Serialize;
use whipcrack_core::formats::{self, Format};
use whipcrack_core::packing::UNIT;
use whipcrack_engine::measure::{Matrices, Rates};

use crate::args::Setup;

/// The widths of real models, and the extremes.
const WIDTHS: &str = "576,896,1536,2880,4096,5120,11008,14336,32768";
/// How many of the slowest cells are named.
const WORST: usize = 5;

#[derive(clap::Args)]
#[command(next_help_heading = "Without a model")]
pub struct MatrixFlags {
    /// Time a matvec and a matmul on random weights in every format, or in each of those named
    #[arg(long, value_name = "FORMAT,...", value_delimiter = ',', num_args = 0.., value_parser = format)]
    #[arg(group = "Source", conflicts_with_all = ["output", "ablate", "profile", "trace", "report", "peer"])]
    matrices: Option<Vec<&'static Format>>,
    /// Their widths
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = WIDTHS, requires = "matrices")]
    #[arg(value_parser = clap::value_parser!(u32).range(UNIT as i64..=1 << 17))]
    widths: Vec<u32>,
    /// The size of each one's weights, which should be more than the device's cache
    #[arg(long, value_name = "MIB", default_value_t = 128, requires = "matrices")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=4096))]
    matrix_mib: u16,
    /// Time matmul_f16 on two square tensors with this side
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=16384))]
    #[arg(group = "Source", conflicts_with_all = ["output", "ablate", "profile", "trace", "report", "peer"])]
    tensors: Option<u16>,
}

fn format(name: &str) -> Result<&'static Format, String> {
    let found = formats::ALL.iter().find(|format| format.name.eq_ignore_ascii_case(name));
    let names = || Vec::from_iter(formats::ALL.iter().map(|format| format.name)).join(", ");
    found.copied().ok_or_else(|| format!("the formats are {}", names()))
}

#[derive(Serialize)]
struct Cell {
    format: &'static str,
    bits_per_weight: f64,
    width: usize,
    rows: usize,
    gigabytes_per_second: f64,
    teraflops: f64,
}

impl MatrixFlags {
    pub fn are_given(&self) -> bool {
        self.matrices.is_some() || self.tensors.is_some()
    }

    pub fn run(&self, setup: &Setup, json: bool, out: &mut dyn Write) -> Result<()> {
        let named = self.matrices.as_deref().filter(|named| !named.is_empty());
        let widths = Vec::from_iter(self.widths.iter().map(|&width| width as usize));
        let wanted = named.unwrap_or(formats::ALL).iter().flat_map(|&format| {
            let whole = widths.iter().filter(move |it| it.is_multiple_of(format.block.max(UNIT)));
            whole.map(move |&width| (format, width))
        });
        let wanted = Vec::from_iter(wanted);
        ensure!(
            !wanted.is_empty(),
            "no width is a multiple of a format's block; try --widths 4096"
        );
        let mut options = setup.hardware.options();
        options.chunk = setup.ubatch_size.unwrap_or(options.chunk);
        ensure!((1..=8192).contains(&options.chunk), "the chunk (-ub) must be from 1 to 8192");
        let matrices = Matrices::new(&options)?;
        eprintln!("{}", matrices.device());
        if let Some(side) = self.tensors {
            let teraflops = matrices.tensors(side.into())? / 1e12;
            return Ok(match json {
                true => writeln!(out, "{}", serde_json::json!({ "teraflops": teraflops })),
                false => writeln!(out, "{teraflops:.3} TFLOP/s"),
            }?);
        }

        let mut cells = Vec::new();
        for (format, width) in wanted.into_iter().progress() {
            let Rates { rows, bytes, operations } =
                matrices.measure(format, width, usize::from(self.matrix_mib) << 20)?;
            cells.push(Cell {
                format: format.name,
                bits_per_weight: (8 * format.bytes) as f64 / format.block as f64,
                width,
                rows,
                gigabytes_per_second: bytes / 1e9,
                teraflops: operations / 1e12,
            });
        }
        if json {
            return Ok(writeln!(out, "{}", serde_json::to_string_pretty(&cells)?)?);
        }
        table(out, "Matvec, GB/s", &widths, &cells, |cell| cell.gigabytes_per_second)?;
        let title = format!("Matmul of {} rows, TFLOP/s", options.chunk);
        table(out, &title, &widths, &cells, |cell| cell.teraflops)
    }
}

/// A row for each format, and then the worst cells.
fn table(
    out: &mut dyn Write,
    title: &str,
    widths: &[usize],
    cells: &[Cell],
    rate: fn(&Cell) -> f64,
) -> Result<()> {
    let best = cells.iter().map(rate).fold(0.0, f64::max);
    let decimals = (2.0 - best.log10().floor()).clamp(0.0, 6.0) as usize;
    let heading = Vec::from_iter(widths.iter().map(usize::to_string)).join(" | ");
    writeln!(out, "| {title} | {heading} |\n|---|{}", "---:|".repeat(widths.len()))?;
    for row in cells.chunk_by(|a, b| a.format == b.format) {
        let shown = |&width: &usize| {
            let cell = row.iter().find(|cell| cell.width == width);
            cell.map_or_else(String::new, |cell| format!("{:.decimals$}", rate(cell)))
        };
        let rates = Vec::from_iter(widths.iter().map(shown)).join(" | ");
        writeln!(out, "| {} | {rates} |", row[0].format)?;
    }
    // Smaller formats have more weights to decode for each byte.
    let mut wide = Vec::from_iter(cells.iter().filter(|cell| cell.bits_per_weight >= 4.0));
    wide.sort_by(|a, b| rate(a).total_cmp(&rate(b)));
    let share = |cell: &&Cell| {
        format!("{} at {} ({:.0}%)", cell.format, cell.width, 100.0 * rate(cell) / best)
    };
    if !wide.is_empty() {
        let worst = Vec::from_iter(wide.iter().take(WORST).map(share)).join(", ");
        writeln!(out, "\nThe worst of 4 bits or more, against the best: {worst}.")?;
    }
    Ok(writeln!(out)?)
}
