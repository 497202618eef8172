//! One binary, because linking takes longer than these tests.

mod calls;
mod damage;
mod families;
mod formats;
mod grammars;
mod histories;
mod images;
mod makers;
mod models;
mod pipelines;
mod real;
mod replies;
mod support;
mod tagged;
mod templates;
