//! Tests of the whole product. They share one binary, because each takes seconds to link.

mod accuracy;
mod batches;
mod cards;
mod commands;
mod damage;
mod determinism;
mod devices;
mod drafters;
mod embeddings;
mod faults;
mod forms;
mod generation;
mod hub;
mod images;
mod installs;
mod paging;
mod pull;
mod real;
mod refusals;
mod scheduling;
mod serving;
mod sources;
mod support;
