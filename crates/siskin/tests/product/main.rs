//! Tests of the whole product. They share one binary, because each takes seconds to link.

mod accuracy;
mod commands;
mod generation;
mod hub;
mod paging;
mod pull;
mod real;
mod refusals;
mod support;
