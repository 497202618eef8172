//! JSON Schemas, as pydantic, zod and people write them.

mod close;
mod display;
mod enforce;
mod inline;

use serde_json::{Map, Value};

pub use self::close::close_objects;
pub use self::display::{flatten, has_descriptions};
pub use self::enforce::{Enforceable, FORBIDDEN, UNIQUE};
pub use self::inline::Inliner;

/// Keywords that say nothing about which values are valid.
const ANNOTATIONS: [&str; 10] = [
    "title",
    "description",
    "default",
    "examples",
    "$comment",
    "deprecated",
    "discriminator",
    "readOnly",
    "writeOnly",
    "contentSchema",
];

/// What a `$ref` within the same document points to.
pub fn target<'a>(root: &'a Value, schema: &Value) -> Option<&'a Value> {
    root.pointer(schema["$ref"].as_str()?.strip_prefix('#')?)
}

/// The schemas directly inside another, each with its path from there.
fn subschemas(fields: &mut Map<String, Value>) -> Vec<(String, &mut Value)> {
    let mut found = Vec::new();
    for (keyword, value) in fields {
        match (keyword.as_str(), value) {
            ("anyOf" | "oneOf" | "allOf" | "prefixItems" | "items", Value::Array(items)) => {
                let items = items.iter_mut().enumerate();
                found.extend(items.map(|(index, item)| (format!("{keyword}[{index}]"), item)));
            }
            (
                "properties" | "patternProperties" | "$defs" | "definitions",
                Value::Object(named),
            ) => {
                found.extend(named.iter_mut().map(|(name, it)| (format!("{keyword}.{name}"), it)));
            }
            ("items" | "additionalItems" | "additionalProperties" | "propertyNames", value) => {
                found.push((keyword.clone(), value));
            }
            _ => {}
        }
    }
    found
}

/// The branches of a union, or else the schema itself.
pub fn variants(schema: &Value) -> Vec<&Value> {
    match schema["anyOf"].as_array().or(schema["oneOf"].as_array()) {
        Some(branches) if schema.get("properties").is_none() => {
            branches.iter().flat_map(variants).collect()
        }
        _ => vec![schema],
    }
}

/// The only values that `enum` or `const` allows.
pub fn choices(schema: &Value) -> Option<&[Value]> {
    let constant = schema.get("const").map(std::slice::from_ref);
    constant.or(schema["enum"].as_array().map(Vec::as_slice))
}

/// The types that a schema allows or implies, without following references. Empty if it does not
/// tell.
pub fn types(schema: &Value) -> Vec<&str> {
    let list = |keyword: &str| schema[keyword].as_array().into_iter().flatten();
    let mut found = Vec::from_iter(list("type").chain([&schema["type"]]).filter_map(Value::as_str));
    if found.is_empty() {
        found.extend(choices(schema).into_iter().flatten().map(|value| -> &str { type_of(value) }));
    }
    if found.is_empty() {
        found.extend(["anyOf", "oneOf", "allOf"].into_iter().flat_map(list).flat_map(types));
    }
    if found.is_empty() {
        let implied = [("properties", "object"), ("items", "array")].into_iter();
        found.extend(implied.filter(|it| schema.get(it.0).is_some()).map(|it| it.1));
    }
    let mut seen = std::collections::HashSet::new();
    found.retain(|&kind| seen.insert(kind));
    found
}

pub fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

/// Whether a schema holds its strings to a pattern or a format. A grammar can enforce those only
/// on a JSON string, so such an argument has JSON's quotes in every dialect.
pub fn shapes_strings(schema: &Value) -> bool {
    let shapes =
        |it: &Value| ["pattern", "format", "allOf"].iter().any(|key| it.get(key).is_some());
    let mut strings = variants(schema).into_iter().filter(|it| types(it).contains(&"string"));
    strings.clone().next().is_some() && (shapes(schema) || strings.all(shapes))
}
