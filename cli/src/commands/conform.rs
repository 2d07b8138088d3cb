//! `whip conform`: the built-in cases, or a user's model, on every backend present.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use whipcrack_engine::conform::{self, Comparison, Deviation, Outcome, Routing, Verdict};
use whipcrack_engine::{BackendChoice, Model, Role, read_text};

use crate::args::Setup;

#[derive(clap::Args)]
#[command(mut_group("Source", |group| group.required(false)))]
pub struct Conform {
    /// Run only the cases that have one of these in their names, and none that follows a ^
    #[arg(value_name = "FILTER", conflicts_with = "Source")]
    filters: Vec<String>,
    /// The backends to check; a model's logits are compared with the first's [default: all present]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', conflicts_with = "backend")]
    backends: Vec<BackendChoice>,
    /// With a model: tokens in the context before those that are compared
    #[arg(short = 'd', long, value_name = "N", default_value_t = 0, requires = "Source",
        value_parser = clap::value_parser!(u32).range(..1 << 20))]
    n_depth: u32,
    /// With a model: tokens to compare
    #[arg(short = 'n', long, value_name = "N", default_value_t = 32, requires = "Source",
        value_parser = clap::value_parser!(u32).range(1..=1024))]
    n_tokens: u32,
    /// With a model: the text to run, repeated as needed [default: arbitrary tokens]
    #[arg(short, long, requires = "Source")]
    file: Option<PathBuf>,
    /// Print JSON in place of the table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    setup: Setup,
}

/// A line of the table.
trait Row {
    fn failed(&self) -> bool;
    /// What stands above the rows that share it.
    fn heading(&self) -> String;
    fn text(&self) -> String;
    fn json(&self) -> Value;

    fn skipped(&self) -> bool {
        false
    }
}

/// Rows are printed as they come, so that a device that hangs leaves the results before it.
struct Table<'a> {
    out: &'a mut dyn Write,
    json: Option<Vec<Value>>,
    heading: String,
    written: io::Result<()>,
    passed: usize,
    failed: usize,
}

impl Conform {
    pub fn run(self, out: &mut dyn Write) -> Result<()> {
        let mut table = Table::new(out, self.json);
        if self.setup.source.is_given() {
            let model = self.setup.source.open()?;
            let (options, text) = (self.setup.options(&model), self.text(&model)?);
            let choices = match options.backend {
                BackendChoice::Auto => self.backends,
                BackendChoice::Cpu => vec![BackendChoice::Reference, BackendChoice::Cpu],
                other => vec![BackendChoice::Cpu, other],
            };
            let text = text.split_at(self.n_depth as usize);
            conform::compare(&model, &options, &choices, text, |row| table.add(&row))?;
        } else {
            let options = self.setup.hardware.options();
            conform::run(&options, &self.backends, &self.filters, |row| table.add(&row))?;
        }
        table.finish()
    }

    fn text(&self, model: &Model) -> Result<Vec<u32>> {
        let len = (self.n_depth + self.n_tokens) as usize;
        let Some(file) = &self.file else { return Ok(super::bench::filler(model, len)) };
        let tokens = model.tokenizer()?.encode(&read_text(file)?);
        ensure!(!tokens.is_empty(), "{} holds no text", file.display());
        Ok(tokens.into_iter().cycle().take(len).collect())
    }
}

impl<'a> Table<'a> {
    fn new(out: &'a mut dyn Write, json: bool) -> Self {
        let (json, heading) = (json.then(Vec::new), String::new());
        Self { out, json, heading, written: Ok(()), passed: 0, failed: 0 }
    }

    fn add(&mut self, row: &dyn Row) {
        self.failed += usize::from(row.failed());
        self.passed += usize::from(!row.failed() && !row.skipped());
        if self.written.is_ok() {
            self.written = self.write(row);
        }
    }

    fn write(&mut self, row: &dyn Row) -> io::Result<()> {
        let status = match (row.failed(), row.skipped()) {
            (true, _) => "FAIL",
            (_, true) => "skip",
            _ => "ok",
        };
        if let Some(rows) = &mut self.json {
            let mut object = row.json();
            object["status"] = status.to_lowercase().into();
            rows.push(object);
            return Ok(());
        }
        if self.heading != row.heading() {
            self.heading = row.heading();
            writeln!(self.out, "{}", self.heading)?;
        }
        writeln!(self.out, "  {status:<4} {}", row.text())
    }

    fn finish(self) -> Result<()> {
        let Self { out, json, written, passed, failed, .. } = self;
        let written = written.and_then(|()| match json {
            Some(rows) => {
                writeln!(
                    out,
                    "{:#}",
                    json!({ "passed": passed, "failed": failed, "results": rows })
                )
            }
            None => writeln!(out, "\n{passed} passed, {failed} failed"),
        });
        ensure!(
            failed == 0,
            "{failed} of {} checks failed; do not trust those kernel paths, which --disable can \
             switch off",
            passed + failed
        );
        Ok(written?)
    }
}

impl Row for Outcome {
    fn failed(&self) -> bool {
        self.verdict.is_failure()
    }

    fn skipped(&self) -> bool {
        matches!(self.verdict, Verdict::Skipped)
    }

    fn heading(&self) -> String {
        self.device.to_string()
    }

    fn text(&self) -> String {
        let figures =
            |found: &Deviation| format!("{:.1e} (limit {:.1e})", found.value, found.limit);
        let detail = match &self.verdict {
            Verdict::Measured(own, _) => format!("{} {}", own.measure, figures(own)),
            Verdict::Broken(error) => error.clone(),
            Verdict::Skipped => "not run on this path".into(),
        };
        format!("{:<62} {detail}", self.case)
    }

    fn json(&self) -> Value {
        let mut row = json!({ "device": self.heading(), "case": self.case });
        let figures = |found: Deviation| json!({ "value": found.value, "limit": found.limit });
        match &self.verdict {
            Verdict::Measured(own, _) => {
                row["measure"] = own.measure.into();
                row["deviation"] = figures(*own);
                row["from_first_path"] = serde_json::Value::Null;
            }
            Verdict::Broken(error) => row["error"] = error.as_str().into(),
            Verdict::Skipped => {}
        }
        row
    }
}

impl Row for Comparison {
    fn failed(&self) -> bool {
        !self.passed()
    }

    fn heading(&self) -> String {
        format!("{}\n  against {}", self.device, self.baseline)
    }

    fn text(&self) -> String {
        let mut text = format!(
            "{:<7} mean KL {:.1e} (limit {:.1e}), top-1 agreement {:.1}%",
            by(self.role),
            self.divergence,
            self.limit,
            100.0 * self.top_agreement
        );
        text.extend(
            self.first_position.map(|at| format!(", first over the limit at position {at}")),
        );
        text.extend(
            self.first_cache().map(|(name, error)| {
                format!(", first cache apart {name} (by {:.0}%)", 100.0 * error)
            }),
        );
        if let Some(Routing { picks, differing, widest_gap, limit, first_fault, .. }) =
            &self.routing
        {
            text += &format!(
                "\n       {differing} of {picks} experts differ, by at most {widest_gap:.2} (limit {limit:.2}): "
            );
            text += &first_fault.as_ref().map_or("near-ties".into(), |(layer, position)| {
                format!("a fault, first in {layer} at position {position}")
            });
        }
        text
    }

    fn json(&self) -> Value {
        let routing = self.routing.as_ref().map(|routing| {
            let fault = routing.first_fault.as_ref();
            json!({
                "picks": routing.picks,
                "differing": routing.differing,
                "widest_gap": routing.widest_gap,
                "limit": routing.limit,
                "first_fault": fault.map(|(layer, at)| json!({ "layer": layer, "position": at })),
            })
        });
        json!({
            "routing": routing,
            "device": self.device.to_string(),
            "baseline": self.baseline.to_string(),
            "by": by(self.role),
            "mean_kl": self.divergence,
            "limit": self.limit,
            "top_1_agreement": self.top_agreement,
            "first_position": self.first_position,
            "first_cache": self.first_cache().map(|(name, _)| name),
            "cache_errors": Value::from_iter(self.caches.clone()),
        })
    }
}

fn by(role: Role) -> &'static str {
    if role == Role::Prompt { "prefill" } else { "decode" }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Row for bool {
        fn failed(&self) -> bool {
            !self
        }

        fn heading(&self) -> String {
            "device".into()
        }

        fn text(&self) -> String {
            "case".into()
        }

        fn json(&self) -> Value {
            json!({})
        }
    }

    #[test]
    fn one_failure_fails_the_command() {
        for (json, mark) in [(false, "FAIL case"), (true, r#""status": "fail""#)] {
            let mut out = Vec::new();
            let mut table = Table::new(&mut out, json);
            [true, false, true].iter().for_each(|passed| table.add(passed));
            assert!(table.finish().unwrap_err().to_string().starts_with("1 of 3 checks failed"));
            assert!(String::from_utf8(out).unwrap().contains(mark));
        }
    }
}
