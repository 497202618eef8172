//! Writes a whole reply's grammar, in llguidance's variant of Lark.

use serde_json::{Value, json};
use siskin_model::Reasoning;

use super::Demand;
use crate::reasoning::Stage;
use crate::{Text, Tokenizer};

const MAX_BYTES: usize = 512 << 10;
const MAX_REFERENCES: usize = 2000;

pub struct Lark<'a> {
    tokenizer: &'a Tokenizer,
    rules: Vec<String>,
    bytes: usize,
}

impl Lark<'_> {
    /// Returns the new rule's name.
    pub fn rule(&mut self, options: &str, body: impl AsRef<str>) -> String {
        let name = format!("r{}", self.rules.len());
        self.rules.push(format!("{name}{options}: {}", body.as_ref()));
        self.bytes += body.as_ref().len();
        name
    }

    /// Whether the grammar will be refused, so that there is no need to write the rest.
    pub fn is_too_large(&self) -> bool {
        self.bytes > MAX_BYTES
    }

    /// A marker: its token if it has one, and else its letters.
    pub fn marker(&self, spelling: &str) -> String {
        self.tokenizer.marker(spelling).map_or_else(|| literal(spelling), |id| format!("<[{id}]>"))
    }

    /// Any text, and then a marker.
    pub fn through(&mut self, spelling: &str) -> String {
        match self.tokenizer.marker(spelling) {
            Some(id) => format!("TEXT <[{id}]>"),
            None => self.rule("[lazy]", format!("TEXT {}", literal(spelling))),
        }
    }

    /// JSON on one line, so that a model cannot lose itself in white space. A `lenient` schema's
    /// keywords that cannot be enforced are passed over.
    pub fn json(&mut self, schema: &Value, lenient: bool) -> String {
        let mut schema = if schema == true { json!({}) } else { schema.clone() };
        if let Some(fields) = schema.as_object_mut() {
            let options = json!({
                "whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?",
                "lenient": lenient, "coerce_one_of": lenient,
            });
            fields.insert("x-guidance".into(), options);
        }
        self.rule("", format!("%json {schema}"))
    }
}

pub fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

pub fn write(text: &Text, demand: Demand, stage: Stage) -> Result<String, String> {
    let mut lark =
        Lark { tokenizer: &text.tokenizer, rules: vec!["TEXT: /(?s:.*)/".into()], bytes: 0 };
    let mut answer = demand.schema.map(|schema| lark.json(schema, false));
    let thought = match (text.reasoning, stage) {
        (Reasoning::Between(_, close), Stage::Reasoning) => {
            format!("{} /\\n{{0,2}}/", lark.through(close))
        }
        (Reasoning::Between(open, close), Stage::Undecided) if demand.reasons => {
            let open = lark.marker(open.split_inclusive('>').next().unwrap_or(open));
            format!("({open} {} /\\n{{0,2}}/)?", lark.through(close))
        }
        (Reasoning::Harmony, Stage::Undecided) => {
            let [start, channel, message] =
                ["<|start|>", "<|channel|>", "<|message|>"].map(|it| lark.marker(it));
            answer = answer.map(|json| format!("{channel} \"final\" {message} {json}"));
            let thought = format!(
                "({channel} \"analysis\" {message} {} {start} \"assistant\")?",
                lark.through("<|end|>")
            );
            if demand.reasons { thought } else { String::new() }
        }
        _ => String::new(),
    };
    let calls = text
        .dialect()
        .filter(|_| !demand.tools.is_empty())
        .map(|dialect| lark.calls(dialect, demand));
    let choices = Vec::from_iter(answer.into_iter().chain(calls)).join(" | ");
    let grammar = format!("start: {thought} ({choices})\n{}\n", lark.rules.join("\n"));
    if lark.is_too_large() || grammar.matches(r#""$ref""#).count() > MAX_REFERENCES {
        return Err(format!("its grammar has more than 512 KiB, or {MAX_REFERENCES} references"));
    }
    Ok(grammar)
}
