//! The grammar of calls, in each dialect.

use serde_json::{Value, json};

use super::Demand;
use super::lark::{Lark, literal};
use crate::calls::{GEMMA_QUOTE, types};
use crate::{Dialect, Tool};

/// The keywords that a string can have and still be any text at all.
const ANNOTATIONS: [&str; 6] = ["type", "description", "title", "default", "examples", "$comment"];

impl Lark<'_> {
    pub fn calls(&mut self, dialect: Dialect, demand: Demand) -> String {
        let calls = Vec::from_iter(demand.tools.iter().map(|tool| self.call(dialect, tool)));
        let (call, open) = (self.rule("", calls.join(" | ")), self.marker(dialect.openers()[0]));
        let close = dialect.closers().first().map(|closer| self.marker(closer)).unwrap_or_default();
        let some = |one: String, between: &str| match demand.parallel {
            true => format!("{one} ({between} {one})*"),
            false => one,
        };
        match dialect {
            Dialect::Gemma | Dialect::Mistral => some(format!("{open} {call} {close}"), ""),
            Dialect::Qwen | Dialect::QwenXml => {
                some(format!(r#"{open} "\n" {call} "\n" {close}"#), r#""\n""#)
            }
            Dialect::Granite | Dialect::MistralList => {
                format!(r#"{open} "[" {} "]""#, some(call, "/, ?/"))
            }
            Dialect::Harmony | Dialect::Llama => call,
        }
    }

    fn call(&mut self, dialect: Dialect, tool: &Tool) -> String {
        let name = &tool.name;
        let named = |key| literal(&format!(r#"{{"name": {}, "{key}": "#, literal(name)));
        match dialect {
            Dialect::Gemma => format!("{} {}", literal(&format!("call:{name}")), self.gemma(tool)),
            Dialect::QwenXml => {
                format!(
                    r#"{} {} "</function>""#,
                    literal(&format!("<function={name}>\n")),
                    self.tagged(tool)
                )
            }
            Dialect::Harmony => {
                let [channel, constrain, message] =
                    ["<|channel|>", "<|constrain|>", "<|message|>"].map(|it| self.marker(it));
                let address = literal(&format!("commentary to=functions.{name} "));
                format!(
                    r#"{channel} {address} {constrain}? "json" {message} {}"#,
                    self.arguments(tool)
                )
            }
            Dialect::Mistral => {
                let [id, arguments] = ["[CALL_ID]", "[ARGS]"].map(|it| self.marker(it));
                format!(
                    "{} ({id} /[A-Za-z0-9]{{9}}/)? {arguments} {}",
                    literal(name),
                    self.arguments(tool)
                )
            }
            Dialect::Llama => format!(r#"{} {} "}}""#, named("parameters"), self.arguments(tool)),
            Dialect::Qwen | Dialect::Granite | Dialect::MistralList => {
                format!(r#"{} {} "}}""#, named("arguments"), self.arguments(tool))
            }
        }
    }

    /// An object, with no more than the parameters if any are named.
    fn arguments(&mut self, tool: &Tool) -> String {
        let mut schema = tool.parameters.as_object().cloned().unwrap_or_default();
        schema.insert("type".into(), "object".into());
        if schema.contains_key("properties") {
            schema.entry("additionalProperties").or_insert(false.into());
        }
        self.json(&schema.into(), true)
    }

    /// Gemma's own notation for the names and for plain strings, and JSON within other values.
    fn gemma(&mut self, tool: &Tool) -> String {
        let mut parameters = parameters(tool);
        if parameters.is_empty() {
            return self.arguments(tool);
        }
        parameters.sort_by_key(|parameter| parameter.0.to_lowercase());
        let quote = self.marker(GEMMA_QUOTE);
        let fields = Vec::from_iter(parameters.into_iter().map(|(name, schema, required)| {
            let is_text = |fields: &serde_json::Map<_, _>| {
                fields.keys().all(|key: &String| ANNOTATIONS.contains(&&**key))
            };
            let value = match choices(schema) {
                Some(choices) => format!("{quote} ({choices}) {quote}"),
                None if schema["type"] == "string" && schema.as_object().is_some_and(is_text) => {
                    format!("{quote} {}", self.through(GEMMA_QUOTE))
                }
                None => self.part(tool, schema),
            };
            let is_bare = name.chars().all(|it| it.is_alphanumeric() || "_-".contains(it));
            let key = if is_bare { name.into() } else { literal(name) };
            (format!("{} {value}", literal(&(key + ":"))), required)
        }));
        // From the last field back: the rest after some field, and the rest after none.
        let (mut later, mut first) = (r#""}""#.to_string(), r#""}""#.to_string());
        for (field, required) in fields.into_iter().rev() {
            let or = |rest: &str| if required { String::new() } else { format!("| {rest}") };
            first = self.rule("", format!("{field} {later} {}", or(&first)));
            later = self.rule("", format!(r#""," {field} {later} {}"#, or(&later)));
        }
        format!(r#""{{" {first}"#)
    }

    /// A string has no quotes here, so it can be held to a list of choices and nothing else.
    fn tagged(&mut self, tool: &Tool) -> String {
        const END: &str = "\n</parameter>\n";
        let fields = parameters(tool).into_iter().map(|(name, schema, required)| {
            let value = match choices(schema) {
                Some(choices) => format!("({choices}) {}", literal(END)),
                None if types(schema).contains(&"string") => self.through(END),
                None => format!("{} {}", self.part(tool, schema), literal(END)),
            };
            format!(
                "({} {value}){}",
                literal(&format!("<parameter={name}>\n")),
                if required { "" } else { "?" }
            )
        });
        Vec::from_iter(fields).join(" ")
    }

    /// One parameter's JSON, whose references lead into the whole schema.
    fn part(&mut self, tool: &Tool, schema: &Value) -> String {
        if self.is_too_large() {
            return String::new();
        }
        let mut whole = json!({ "allOf": [schema] });
        for key in ["$defs", "definitions", "properties"] {
            if let Some(definitions) = tool
                .parameters
                .get(key)
                .filter(|_| schema.to_string().contains(&format!("#/{key}/")))
            {
                whole[key] = definitions.clone();
            }
        }
        self.json(&whole, true)
    }
}

/// Each with its schema, and whether it is required.
fn parameters(tool: &Tool) -> Vec<(&str, &Value, bool)> {
    let is_required = |name: &str| {
        tool.parameters["required"].as_array().is_some_and(|all| all.iter().any(|it| it == name))
    };
    let properties = tool.parameters["properties"].as_object().into_iter().flatten();
    properties
        .filter(|it| it.1 != false)
        .map(|(name, schema)| (&**name, schema, is_required(name)))
        .collect()
}

/// The strings of an enumeration that has nothing else.
fn choices(schema: &Value) -> Option<String> {
    let values = schema["enum"]
        .as_array()
        .map(Vec::as_slice)
        .or(schema.get("const").map(std::slice::from_ref))?;
    let literals: Option<Vec<_>> = values.iter().map(|value| value.as_str().map(literal)).collect();
    literals.filter(|literals| !literals.is_empty()).map(|literals| literals.join(" | "))
}
