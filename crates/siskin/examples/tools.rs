//! Lets a model call a function, and answer with its result:
//!
//! ```text
//! siskin pull granite
//! cargo run --release --example tools -- granite "What is the weather in Boston right now?"
//! ```

use std::ops::ControlFlow::Continue;

use siskin::{GenerateOptions, Message, Model, Prompt, Store, Tool};

const PARAMETERS: &str =
    r#"{"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}"#;
const MAX_ROUNDS: usize = 4;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, name, question] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: tools MODEL QUESTION".into());
    };
    let path = Store::open()?.find(name)?.ok_or("that model is not installed")?;
    let mut model = Model::load(path, &Default::default())?;

    let mut options = GenerateOptions::default();
    options.tools.push(Tool::new("get_weather", "Get the current weather in a city.", PARAMETERS));
    let mut chat = vec![Message::new("user", question)];
    for _ in 0..MAX_ROUNDS {
        let answer = model.generate(Prompt::Chat(&chat), &options, |_| Continue(()))?;
        if answer.calls.is_empty() {
            println!("{}", answer.text);
            return Ok(());
        }
        chat.push(answer.message());
        for call in &answer.calls {
            eprintln!("{}({})", call.name, call.arguments);
            chat.push(Message::new("tool", r#"{"celsius": 17, "sky": "cloudy"}"#));
        }
    }
    Err("the model kept calling tools".into())
}
