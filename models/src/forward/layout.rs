//! What a session and a step's graph agree on: the names of the inputs, and the sizes of the state.

use whipcrack_core::graph::Element;
use whipcrack_core::tensor::Tensor;

use super::{RecurrentLayout, Sight};

/// The names of the state that the host writes and reads.
pub mod state {
    /// Each row's token. A decode step leaves its picks here.
    pub const TOKENS: &str = "tokens";
    /// Each row's position. A decode step advances them.
    pub const POSITIONS: &str = "positions";
    /// Each row's sequence.
    pub const SEQUENCES: &str = "sequences";
    /// The rows of a prompt whose logits are wanted, in order.
    pub const OUTPUTS: &str = "outputs";
    /// For each row of [packed](super::Layout::packs_texts) texts, where its text starts in the cache.
    pub const STARTS: &str = "starts";
    /// Where its text's last token lies there.
    pub const ENDS: &str = "ends";
    /// Its token type: one in the second text of a pair, and else zero.
    pub const TOKEN_TYPES: &str = "token types";
    /// What the last layer makes of each such row.
    pub const HIDDEN: &str = "hidden";
    /// For each row of a prompt, the position of its image's last token, or zero for text.
    pub const IMAGE_ENDS: &str = "image ends";
    /// The vision encoder's result, for those rows that are an image's.
    pub const IMAGE_ROWS: &str = "image rows";
    /// Each such row's [sectioned](super::Sight::sections) position in time, in rows and in columns.
    pub const ROPE_POSITIONS: [&str; 3] = ["rope times", "rope rows", "rope columns"];
    /// How far each sequence's images have left that position behind its place in the cache.
    pub const ROPE_LAGS: &str = "rope lags";
    /// Each sequence's pages.
    pub const PAGES: &str = "pages";
    /// The same for windowed layers. Only the entries of the window are current.
    pub const SLIDING_PAGES: &str = "sliding pages";
    /// The [words](super::RecurrentLayout::scan) of a prompt's recurrent layers.
    pub const SCAN: &str = "scan";
    /// Each decode row's [words](super::RecurrentLayout::steps) for those layers.
    pub const STEPS: &str = "steps";
    /// The logits of the output rows.
    pub const LOGITS: &str = "logits";
    /// How the names end of a layer's [traced](super::Layout::traces_routes) scores and picks, and of
    /// the experts that it is to use in their place, each plus one. All have a row for each position.
    pub const ROUTE: [&str; 3] = ["scores", "picks", "imposed"];
    /// How the name of all state that a layer declares begins.
    pub const OF_LAYER: &str = "blk.";

    /// The layer that a tensor or a state of this name belongs to, if any.
    pub fn layer_of(name: &str) -> Option<usize> {
        name.strip_prefix(OF_LAYER)?.split_once('.')?.0.parse().ok()
    }
}

/// What a session has decided about its memory.
pub struct Layout {
    /// The most sequences that are alive at once.
    pub sequences: usize,
    /// For the layers that see every position.
    pub paged: PageLayout,
    /// For those that see a sliding window.
    pub windowed: Option<PageLayout>,
    /// For recurrent layers.
    pub recurrent: RecurrentLayout,
    /// How a KV cache holds keys.
    pub key_type: Element,
    /// How it holds values.
    pub value_type: Element,
    /// Whether the host serves each [lookup](super::Forward::lookup), through state that is named
    /// as the table.
    pub tables_in_file: bool,
    /// Whether a run holds several texts, which follow each other in one sequence's pages.
    pub packs_texts: bool,
    /// Present if a prompt can have images.
    pub sight: Option<Sight>,
    /// Whether routers record their choices, and let the host overrule them.
    pub traces_routes: bool,
}

/// What the layers that share a page table have in common.
pub struct PageLayout {
    /// The name of the table.
    pub table: &'static str,
    /// Pages in the pool.
    pub pages: usize,
    /// The positions that a token sees, if not all.
    pub window: Option<usize>,
    /// The RoPE table: each position's cosines and sines.
    pub rope: Tensor,
}
