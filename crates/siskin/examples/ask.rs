//! Streams a model's answer inside 1 GiB:
//!
//! ```text
//! cargo run --release --example ask -- granite "Why is the sky blue?"
//! ```

use std::io::{Write, stdout};
use std::ops::ControlFlow;

use siskin::{Event, GenerateOptions, LoadOptions, Message, Model, Prompt, Store};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, name, question] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: ask MODEL QUESTION".into());
    };
    let store = Store::open()?;
    let path = match store.find(name)? {
        Some(path) => path,
        None => store.pull(name, &Default::default(), |_| ControlFlow::Continue(()))?.path,
    };

    let mut load = LoadOptions::default();
    load.memory = Some(1 << 30);
    let mut model = Model::load(path, &load)?;

    let mut options = GenerateOptions::default();
    options.max_tokens = Some(200);
    let chat = [Message::new("user", question)];
    let answer = model.generate(Prompt::Chat(&chat), &options, |event| {
        match event {
            Event::Reasoning(text) => eprint!("{text}"),
            Event::Text(text) => print!("{text}"),
            _ => {}
        }
        let _ = stdout().flush();
        ControlFlow::Continue(())
    })?;
    println!(
        "\n({} tokens, {:.0}% of experts in memory)",
        answer.generated_tokens,
        100.0 * answer.hit_rate
    );
    Ok(())
}
