//! The flags that keep weights off the device.

use whipcrack_engine::{BackendChoice, Options};

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Limits on the weights on the GPU, which change no result")]
pub struct Placement {
    /// At most as much as N layers; 0 without --backend selects the CPU. Also spelled -ngl
    #[arg(long, value_name = "N", value_parser = layer_count)]
    pub n_gpu_layers: Option<usize>,
    /// No experts, but for --moe-cache-mib; also spelled -cmoe
    #[arg(long)]
    cpu_moe: bool,
    /// At most as much as the experts of all but N layers; also spelled -ncmoe
    #[arg(long, value_name = "N")]
    pub n_cpu_moe: Option<usize>,
    /// This many experts beyond those limits; alone, it implies --cpu-moe
    #[arg(long, value_name = "MIB")]
    moe_cache_mib: Option<u32>,
    /// The CPU's share of what decoding would take over the bus, from 0 to 1 [default: as measured]
    #[arg(long, value_name = "X")]
    cpu_share: Option<f32>,
    /// Whether more weights move to host memory if the model does not fit
    #[arg(long, value_name = "on|off", default_value = "on", hide_possible_values = true)]
    #[arg(action = clap::ArgAction::Set, value_parser = clap::builder::BoolishValueParser::new())]
    fit: bool,
}

fn layer_count(text: &str) -> Result<usize, &'static str> {
    match text {
        "all" | "auto" | "-1" | "-2" => Ok(usize::MAX),
        _ => text.parse().map_err(|_| "write a number, all or auto"),
    }
}

impl Placement {
    pub fn apply(&self, options: &mut Options) {
        if options.backend == BackendChoice::Auto && self.n_gpu_layers == Some(0) {
            options.backend = BackendChoice::Cpu;
        }
        let offload = &mut options.offload;
        (offload.automatic, offload.device_layers) = (self.fit, self.n_gpu_layers);
        offload.host_expert_layers = match (self.cpu_moe, self.n_cpu_moe, self.moe_cache_mib) {
            (true, ..) | (_, None, Some(_)) => usize::MAX,
            (_, layers, _) => layers.unwrap_or(0),
        };
        offload.cpu_share = self.cpu_share;
        offload.expert_cache = (self.moe_cache_mib.unwrap_or(0) as usize) << 20;
    }
}
