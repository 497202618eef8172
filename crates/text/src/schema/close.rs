//! llama.cpp's reading of a schema, which Ollama's clients count on: an object that lists its
//! properties has no others, unless it says so.

use serde_json::Value;

use super::subschemas;

/// Any of these may ask for a property that is not listed.
const OPENING: [&str; 3] = ["minProperties", "patternProperties", "propertyNames"];

/// A schema that builds an object from several parts stays as it is, since each would rule out the
/// others' properties.
pub fn close_objects(schema: &mut Value) {
    if !combines(schema) {
        close(schema);
    }
}

fn combines(schema: &mut Value) -> bool {
    let Value::Object(fields) = schema else { return false };
    let has_any = |keywords: &[&str]| keywords.iter().any(|it| fields.contains_key(*it));
    let parts = fields.get("allOf").and_then(Value::as_array).map_or(0, Vec::len);
    parts > 1
        || has_any(&["properties", "required"]) && has_any(&["allOf", "anyOf", "oneOf", "$ref"])
        || subschemas(fields).into_iter().any(|(_, inner)| combines(inner))
}

fn close(schema: &mut Value) {
    let mut required =
        schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let lists_all = schema["properties"]
        .as_object()
        .is_some_and(|listed| !listed.is_empty() && required.all(|name| listed.contains_key(name)));
    let Value::Object(fields) = schema else { return };
    if lists_all && !OPENING.iter().any(|it| fields.contains_key(*it)) {
        fields.entry("additionalProperties").or_insert(false.into());
    }
    subschemas(fields).into_iter().for_each(|(_, inner)| close(inner));
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_objects_that_list_all_that_they_need_are_closed() {
        let listed = json!({ "properties": { "a": {} }, "required": ["a"] });
        let mut nested = json!({ "properties": { "list": { "items": listed } } });
        close_objects(&mut nested);
        assert_eq!(nested["additionalProperties"], false);
        assert_eq!(nested["properties"]["list"]["items"]["additionalProperties"], false);

        for open in [
            json!({ "type": "object", "properties": {} }),
            json!({ "properties": { "a": {} }, "additionalProperties": true }),
            json!({ "properties": { "a": {} }, "required": ["b"] }),
            json!({ "allOf": [{ "$ref": "#/$defs/a" }, { "required": ["b"] }], "$defs": { "a": listed } }),
            json!({ "properties": { "b": {} }, "anyOf": [listed] }),
        ] {
            let mut schema = open.clone();
            close_objects(&mut schema);
            assert_eq!(schema, open);
        }
    }
}
