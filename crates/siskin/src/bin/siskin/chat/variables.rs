//! What `/set` shows and changes.

use std::fmt::Display;
use std::str::FromStr;

use siskin::GenerateOptions;

use crate::Result;

trait Variable {
    fn show(&self) -> String;
    /// An empty text, or `default`, leaves it to the model.
    fn set(&mut self, text: &str) -> Option<()>;
}

impl<T: Display + FromStr> Variable for Option<T> {
    fn show(&self) -> String {
        self.as_ref().map_or("default".into(), T::to_string)
    }

    fn set(&mut self, text: &str) -> Option<()> {
        *self = if ["", "default"].contains(&text) { None } else { Some(text.parse().ok()?) };
        Some(())
    }
}

/// Each with its name, and what it takes.
fn all(options: &mut GenerateOptions) -> [(&'static str, &'static str, &mut dyn Variable); 8] {
    [
        ("temperature", "a number", &mut options.temperature),
        ("top_k", "a whole number", &mut options.top_k),
        ("top_p", "a number", &mut options.top_p),
        ("min_p", "a number", &mut options.min_p),
        ("repeat_penalty", "a number", &mut options.repeat_penalty),
        ("max_tokens", "a whole number", &mut options.max_tokens),
        ("seed", "a whole number", &mut options.seed),
        ("think", "true or false", &mut options.think),
    ]
}

pub fn show(options: &GenerateOptions) -> String {
    all(&mut options.clone())
        .map(|(name, _, value)| format!("{name:16}{}", value.show()))
        .join("\n")
}

/// Takes `NAME VALUE`, also with `=` or after Ollama's `parameter`. Returns what it now is.
pub fn set(options: &mut GenerateOptions, line: &str) -> Result<String> {
    let line = line.strip_prefix("parameter ").unwrap_or(line).trim_start();
    let (wanted, text) = line.split_once([' ', '=']).unwrap_or((line, ""));
    let (wanted, mut changed) = (wanted.replace('-', "_"), options.clone());
    let variable = all(&mut changed).into_iter().find(|it| it.0 == wanted);
    let (name, form, value) =
        variable.ok_or(format!("there is no `{wanted}`. /set lists the names."))?;
    value
        .set(text.trim_matches([' ', '=']))
        .ok_or(format!("{name} takes {form}, or `default`."))?;
    let report = format!("{name} is {}.", value.show());
    changed.validate()?;
    *options = changed;
    Ok(report)
}
