//! The server, over HTTP: with a scripted model in this process, and as the command.

mod app;
#[cfg(target_os = "linux")]
mod budget;
mod changes;
mod client;
mod commands;
mod connections;
mod editors;
mod embeddings;
mod erasure;
mod evaluations;
mod fields;
mod guards;
mod images;
mod management;
mod models;
mod ollama_answers;
mod owner;
mod process;
mod protocols;
mod scripted;
mod stored;
mod trained;
