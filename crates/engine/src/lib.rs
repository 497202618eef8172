//! Runs a model's spec on any back end, inside a memory budget.

mod backend;
mod batch;
mod dense;
mod engine;
mod error;
mod experts;
mod footprint;
mod forward;
mod images;
mod kv;
mod ledger;
mod plan;
mod prefetch;
mod profile;
mod routing;
mod runner;
mod table;
mod weights;

pub use backend::{
    Backend, Compute, ExpertSum, ExpertWork, FeedForward, Head, KvStore, Purpose, Residency,
    Routed, Shortlist,
};
pub use batch::{Batch, Phase, Span};
pub use engine::{Engine, ReadOptions};
pub use error::{DeviceError, Error, Result, check_known};
pub use footprint::{Footprint, LOGIT_ROWS, PREDICTED_ROWS, SMALL_BATCH, ScratchSizes};
pub use images::{image_runs, image_tokens, is_image, splits_image};
pub use kv::{LayerGroup, Sequence, common_prefix};
pub use ledger::{Balance, Demand, Ledger, Reservation, Share, Shortage};
pub use plan::{Breakdown, LEAST_WORKING_BYTES, Plan, PlanRequest, Tier, TierPlan};
pub use profile::{LayerProfile, Profile, Stage};
pub use routing::{Choice, choose};
pub use runner::{
    Encode, Executor, ExpertState, HostMemory, ImageRows, InputSpan, KvCache, Monitor, Runner,
    Statistics,
};
pub use siskin_model::CacheLayout;
pub use siskin_pager::{FileStamps, Presence};
