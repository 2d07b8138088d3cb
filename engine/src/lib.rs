//! Runs quantized language models (GGUF) on one GPU or the CPU.
//!
//! ```no_run
//! use whipcrack_engine::{Message, Model, Options, Sampling, Session};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let model = Model::open("model.gguf".as_ref())?;
//! let tokenizer = model.tokenizer()?;
//! let template = model.chat_template()?.ok_or("not a chat model")?;
//! let prompt = template.encode(&tokenizer, &[Message::user("What is the capital of France?")])?;
//!
//! let mut session = Session::new(&model, &Options::default())?;
//! let sequence = session.admit(prompt.len() + 100, Sampling::GREEDY)?;
//! let mut decoder = tokenizer.decoder();
//! for token in session.generate(&sequence, &prompt)? {
//!     let token = token?;
//!     if tokenizer.ends_generation(token) {
//!         break;
//!     }
//!     print!("{}", decoder.push(token));
//! }
//! println!("{}", decoder.finish());
//! # Ok(())
//! # }
//! ```

#![forbid(unsafe_code)]

pub use whipcrack_core::Error;
pub use whipcrack_core::backend::{Device, Kind};
pub use whipcrack_core::plan::Role;
#[cfg(not(whipcrack_minimal))]
#[doc(inline)]
pub use whipcrack_models::convert;
#[doc(inline)]
pub use whipcrack_runtime::devices::{devices, profiles, switches};
#[doc(inline)]
pub use whipcrack_runtime::{
    BackendChoice, Blueprint, CacheType, DryBreakers, Embedder, Event, Finish, Footprint,
    Generation, LogProbabilities, Model, Offload, Options, Pooling, Projector, Request, Running,
    Sampling, Scheduler, Sequence, Session, SplitPart, Statistics, StepTime, Traffic, Tuned,
    completion, diffusion, tensor, tune,
};
#[doc(hidden)]
pub use whipcrack_runtime::{measure, normalize, tensor_operators};
#[doc(hidden)]
pub use whipcrack_text::read_standard_input;
#[doc(inline)]
pub use whipcrack_text::{
    Call, CallReader, Chat, ChatTemplate, Decoder, Delta, Grammar, Image, Infill, Message, Part,
    Piece, Reply, TextError, Tokenizer, Tool, ToolChoice, ToolFormat, Turn, TurnReader, read_text,
};

pub mod conform {
    //! Checks every operation, format, fusion and family, on every backend and kernel path present,
    //! against the reference; and checks the promises about equal bits.

    pub use whipcrack_conform::{
        Comparison, Deviation, Outcome, Routing, Verdict, compare, run, run_in_use,
    };
    #[doc(hidden)]
    pub use whipcrack_conform::{
        mean_divergence, plans, session_on, tiny_model, tiny_pipeline, tiny_projector,
    };
}

#[cfg(not(whipcrack_minimal))]
pub mod hub {
    //! Models from the Hugging Face Hub, in the cache that other Hub clients use.

    pub use whipcrack_hub::{Error, Progress, fetch};
    #[doc(hidden)]
    pub use whipcrack_hub::{
        Gate, Local, fetch_if, fetch_pipeline, fetch_projector, in_folder, is_model, local,
        projector_beside,
    };
}
