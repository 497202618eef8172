//! One binary, because linking takes longer than these tests.

mod damage;
mod models;
mod pipelines;
mod real;
mod replies;
mod support;
